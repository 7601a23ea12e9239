"""Finds the modules that a plan names, and puts their sharded forms in their places."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardplan import ModelError, Plan
from shardplan._schema import Module
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._modules.collections import (
    ShardedCollection,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
)
from shardplan_torch._modules.padding import check_padding
from shardplan_torch._modules.ties import keep_ties
from shardplan_torch._torchrec.alterations import refuse_alterations
from shardplan_torch._torchrec.collections import collection_at, is_float, module_spec, table_order
from shardplan_torch._torchrec.mismatch import refuse_mismatch
from shardplan_torch._weights.source import WeightSource


class Swap:
    """A model's planned modules, checked against the plan. Only `finish` changes the model."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model = model
        self._specs = plan.request.model.modules
        #: The modules to replace, by path.
        self.sources = {spec.path: _matching_collection(model, spec) for spec in self._specs}

    def check(self, weights: WeightSource) -> None:
        """Raises if the sharded modules would not answer as their sources do with these weights."""
        for spec in self._specs:
            check_padding(spec, self.sources[spec.path], weights)

    def table_order(self, spec: Module) -> list[str]:
        return table_order(self.sources[spec.path])

    def need_indices(self, spec: Module) -> bool:
        return not spec.pooled and bool(self.sources[spec.path].need_indices())

    def finish(self, engines: Mapping[str, Engine]) -> nn.Module:
        """Gives the model, or the sharded module if the model is itself the one to replace."""
        sharded: dict[str, ShardedCollection] = {}
        for spec in self._specs:
            kind = ShardedEmbeddingBagCollection if spec.pooled else ShardedEmbeddingCollection
            sharded[spec.path] = kind(engines[spec.path], self.sources[spec.path])
        keep_ties(self._model, self.sources, sharded)
        return _swap(self._model, self.sources, sharded)


def _matching_collection(model: nn.Module, spec: Module) -> Any:
    source = collection_at(model, spec.path)
    if isinstance(source, ShardedCollection):
        raise ModelError(
            f"module {spec.path!r} is already sharded. For another plan, use save_weights() "
            "and shard a new model with weights=folder"
        )
    refuse_mismatch(spec, module_spec(spec.path, source), is_float(source))
    refuse_alterations(spec.path, source)
    return source


def _swap(
    model: nn.Module, sources: dict[str, nn.Module], sharded: dict[str, ShardedCollection]
) -> nn.Module:
    if "" in sharded:
        return sharded[""]
    # A collection may be registered under several paths, and each would keep it alive.
    replacements = {source: sharded[path] for path, source in sources.items()}
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(path, sharded.get(path, replacements[module]))
    return model
