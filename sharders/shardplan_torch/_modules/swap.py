"""Finds the modules that a plan names, and puts their sharded forms in their places."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from shardplan import ModelError, Plan
from shardplan._documents.messages import format_bytes
from shardplan._schema import Module
from shardplan_torch._modules.collections import (
    ShardedCollection,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
)
from shardplan_torch._modules.collision import (
    ShardedManagedCollisionEmbeddingBagCollection,
    ShardedManagedCollisionEmbeddingCollection,
)
from shardplan_torch._modules.host import Host
from shardplan_torch._modules.padding import padding_rows
from shardplan_torch._modules.plain import ShardedEmbedding, ShardedEmbeddingBag
from shardplan_torch._modules.ties import keep_ties, storage_of
from shardplan_torch._steps.steps import AnyStep
from shardplan_torch._torchrec.alterations import refuse_alterations
from shardplan_torch._torchrec.collections import (
    collection_at,
    is_float,
    module_spec,
    table_order,
    table_weights,
)
from shardplan_torch._torchrec.internals import collisions_of, lookup_of
from shardplan_torch._torchrec.mismatch import refuse_mismatch
from shardplan_torch._torchrec.plain import PLAIN
from shardplan_torch._torchrec.stand_ins import TAKES_ROWS
from shardplan_torch._torchrec.steps import steps_of
from shardplan_torch._torchrec.subclasses import settings_of

_REGISTRIES = vars(nn.Module()).keys()


class ModuleForm(NamedTuple):
    """What a sharded module keeps of its source, under any plan and with any weights."""

    table_order: list[str]
    need_indices: bool
    steps: Sequence[AnyStep]
    padding_rows: dict[str, int]
    takes_rows: bool  # see `rows_only`


class Swap:
    """A model's planned modules, checked against the plan. Only `finish` changes the model."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model = model
        self._specs = plan.request.model.modules
        #: The modules to replace, by path.
        self.sources = {spec.path: _matching_collection(model, spec) for spec in self._specs}
        self.forms = {spec.path: _form_of(spec, self.sources[spec.path]) for spec in self._specs}

    def finish(self, host: Host) -> nn.Module:
        """Gives the model, or the sharded module if the model is itself the one to replace."""
        sharded: dict[str, ShardedCollection] = {}
        for spec in self._specs:
            path, source = spec.path, self.sources[spec.path]
            sharded[path] = _sharded_class(spec, source)(host, path, source)
        keep_ties(self._model, self.sources, sharded)
        _warn_of_kept_tables(self._model, self.sources)
        return _swap(self._model, self.sources, sharded)


def _form_of(spec: Module, source: nn.Module) -> ModuleForm:
    lookup = lookup_of(source)
    need_indices = not (spec.pooled or isinstance(lookup, PLAIN)) and bool(lookup.need_indices())
    steps, padding = steps_of(spec.path, source), padding_rows(spec, source)
    return ModuleForm(
        table_order(spec.path, source), need_indices, steps, padding, TAKES_ROWS in vars(source)
    )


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


def _warn_of_kept_tables(model: nn.Module, sources: dict[str, nn.Module]) -> None:
    """Warns of layers that keep a table in a plain attribute too, such as a list for a
    regularizer."""
    inside = {inner for source in sources.values() for inner in source.modules()}
    tables = {
        storage_of(x): x for path, m in sources.items() for x in table_weights(path, m).values()
    }
    others = [(path, layer) for path, layer in model.named_modules() if layer not in inside]
    for _, layer in others:  # a tied one stays in any case
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            tables.pop(storage_of(tensor), None)
    for path, layer in others:
        for name in vars(layer).keys() - _REGISTRIES:
            held = {storage_of(tensor) for tensor in _tensors_in(vars(layer)[name], 3)}
            if size := sum(tables[x].nbytes for x in held & tables.keys() if not tables[x].is_meta):
                attribute = f"{path}.{name}".lstrip(".")
                warnings.warn(
                    f"The model's attribute {attribute!r} keeps {format_bytes(size)} of the "
                    "unsharded tables in memory, and those get no updates. Delete it if only "
                    "training needs it",
                    RuntimeWarning,
                    stacklevel=4,
                )


def _tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, Optimizer):
        yield from _tensors_in(value.param_groups, 3)
    elif depth and (isinstance(value, SimpleNamespace) or is_dataclass(value)):
        yield from _tensors_in(getattr(value, "__dict__", None), depth)
    elif depth and isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)


def _swap(
    model: nn.Module, sources: dict[str, nn.Module], sharded: dict[str, ShardedCollection]
) -> nn.Module:
    for path, module in sharded.items():
        settings = settings_of(sources[path]).items()
        vars(module).update({name: x for name, x in settings if not hasattr(module, name)})
    if "" in sharded:
        return sharded[""]
    # A collection may be registered under several paths, and each would keep it alive.
    replacements = {source: sharded[path] for path, source in sources.items()}
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(path, sharded.get(path, replacements[module]))
    return model
