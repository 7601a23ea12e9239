"""What a request's `model` takes from the weights that it is to be served from."""

from collections.abc import Container

from shardplan._schema import Model, Module
from shardplan_torch._rows.quantize import FLOAT_DTYPES
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._steps.steps import planned_steps, state_bytes
from shardplan_torch._store.file_weights import FileWeights
from shardplan_torch._torchrec.describe import with_fields


def with_stored_types(spec: Model, settled: Container[int], folder: Model | None) -> Model:
    """The model with its float tables in the types that they have in a folder, but for those that
    are `settled`."""
    if folder is None:
        return spec
    stored = {
        (module.path, table.name, table.embedding_dim): table.data_type
        for module, table in folder.tables()
    }
    fields = (
        {"data_type": stored.get((module.path, table.name, table.embedding_dim), table.data_type)}
        if table.data_type in FLOAT_DTYPES and index not in settled
        else {}
        for index, (module, table) in enumerate(spec.tables())
    )
    return with_fields(spec, fields)


def model_in(source: WeightSource) -> Model | None:
    """The tables of a source that is our own folder."""
    return source.file.model if isinstance(source, FileWeights) else None


def as_stored(module: Module, source: WeightSource) -> Module:
    """The same module, with its steps, its orders' curves, and the bytes of their maps and
    state."""
    orders, state = source.orders(module), source.step_state(module.path)
    size = state_bytes({name: tensor.size_bytes for name, tensor in state.items()})
    size += sum(order.size_bytes for order in orders.values())
    if not (size or module.state_bytes):
        return module
    tables = []
    for table in module.tables:
        fields: dict[str, object] = {"steps": (steps := planned_steps(table.name, state))}
        if order := orders.get(table.name):
            fields = {"steps": [*steps, "order"], "access_cdf": order.curve or None}
        tables.append(table.model_copy(update=fields))
    return module.model_copy(update={"state_bytes": f"{size}B", "tables": tables})
