"""What a request's `model` takes from the weights that it is to be served from."""

from collections.abc import Mapping

from torch import nn

from shardplan._schema import Model, Module
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._steps.steps import state_bytes
from shardplan_torch._store.checkpoint import Checkpoint
from shardplan_torch._torchrec.collections import is_float
from shardplan_torch._torchrec.describe import with_fields


def with_stored_types(
    spec: Model, modules: Mapping[str, nn.Module], typed: set[int], source: WeightSource
) -> Model:
    """Float tables take their types from our own checkpoint, but for those that are `typed`."""
    if not isinstance(source, Checkpoint):
        return spec
    stored = {(m.path, t.name): t.data_type for m, t in source.file.model().tables()}
    fields = (
        {"data_type": stored.get((module.path, table.name), table.data_type)}
        if is_float(modules[module.path]) and index not in typed
        else {}
        for index, (module, table) in enumerate(spec.tables())
    )
    return with_fields(spec, fields)


def as_stored(module: Module, source: WeightSource) -> Module:
    """The same module, with the curves of its orders, and the bytes of their maps and its state."""
    orders, state = source.orders(module), source.step_state(module.path)
    size = state_bytes({name: tensor.size_bytes for name, tensor in state.items()})
    size += sum(order.size_bytes for order in orders.values())
    if not (size or module.state_bytes):
        return module
    tables = [
        table.model_copy(update={"access_cdf": orders[table.name].curve or None})
        if table.name in orders
        else table
        for table in module.tables
    ]
    return module.model_copy(update={"state_bytes": f"{size}B", "tables": tables})
