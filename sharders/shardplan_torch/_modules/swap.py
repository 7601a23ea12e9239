"""Finds the modules that a plan names, and puts their sharded forms in their places."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from shardplan import ModelError, Plan
from shardplan._documents.messages import format_bytes
from shardplan._schema import Module
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._modules.collections import (
    ShardedCollection,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
)
from shardplan_torch._modules.collision import (
    ShardedManagedCollisionEmbeddingBagCollection,
    ShardedManagedCollisionEmbeddingCollection,
)
from shardplan_torch._modules.padding import check_padding, padding_rows
from shardplan_torch._modules.plain import ShardedEmbedding, ShardedEmbeddingBag
from shardplan_torch._modules.ties import keep_ties
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._sources.step_state import load_steps
from shardplan_torch._steps.steps import Steps
from shardplan_torch._torchrec.alterations import refuse_alterations
from shardplan_torch._torchrec.collections import collection_at, is_float, module_spec, table_order
from shardplan_torch._torchrec.internals import collisions_of, lookup_of
from shardplan_torch._torchrec.mismatch import refuse_mismatch
from shardplan_torch._torchrec.plain import PLAIN
from shardplan_torch._torchrec.steps import steps_of


class Swap:
    """A model's planned modules, checked against the plan. Only `finish` changes the model."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model = model
        self._specs = plan.request.model.modules
        #: The modules to replace, by path.
        self.sources = {spec.path: _matching_collection(model, spec) for spec in self._specs}
        self._steps: dict[str, Steps] = {}

    def check(self, weights: WeightSource) -> None:
        """Raises if the sharded modules would not answer as their sources do with these weights.
        It takes the state of their steps from them."""
        for spec in self._specs:
            source = self.sources[spec.path]
            check_padding(spec, padding_rows(spec, source), weights)
            self._steps[spec.path] = load_steps(spec.path, steps_of(spec.path, source), weights)

    def table_order(self, spec: Module) -> list[str]:
        return table_order(spec.path, self.sources[spec.path])

    def need_indices(self, spec: Module) -> bool:
        source = lookup_of(self.sources[spec.path])
        return not (spec.pooled or isinstance(source, PLAIN)) and bool(source.need_indices())

    def finish(self, engines: Mapping[str, Engine]) -> nn.Module:
        """Gives the model, or the sharded module if the model is itself the one to replace."""
        sharded: dict[str, ShardedCollection] = {}
        for spec in self._specs:
            path, source = spec.path, self.sources[spec.path]
            sharded[path] = _sharded_class(spec, source)(engines[path], self._steps[path], source)
        keep_ties(self._model, self.sources, sharded)
        return _swap(self._model, self.sources, sharded)


def _sharded_class(spec: Module, source: nn.Module) -> type[ShardedCollection]:
    if isinstance(source, PLAIN):
        return ShardedEmbeddingBag if spec.pooled else ShardedEmbedding
    if collisions_of(source) is None:
        return ShardedEmbeddingBagCollection if spec.pooled else ShardedEmbeddingCollection
    if spec.pooled:
        return ShardedManagedCollisionEmbeddingBagCollection
    return ShardedManagedCollisionEmbeddingCollection


def _matching_collection(model: nn.Module, spec: Module) -> Any:
    source = collection_at(model, spec.path)
    if isinstance(source, ShardedCollection):
        raise ModelError(
            f"module {spec.path!r} is already sharded. For another plan, use save_weights() "
            "and shard a new model with weights=folder"
        )
    found = module_spec(spec.path, source)
    if isinstance(source, PLAIN) and not spec.is_weighted:
        found = found.with_default("is_weighted", False)  # a plan may do without per_sample_weights
    refuse_mismatch(spec, found, is_float(source))
    refuse_alterations(spec.path, source)
    if found.state_bytes > spec.state_bytes:
        warnings.warn(
            f"Module {spec.path!r} holds {format_bytes(found.state_bytes)} beside its tables, and "
            f"the plan counts {format_bytes(spec.state_bytes)}. Give it `state_bytes: "
            f"{found.state_bytes}B`, or plan again from describe(model)",
            RuntimeWarning,
            stacklevel=4,
        )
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
