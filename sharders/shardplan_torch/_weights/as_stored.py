"""What a request's `model` takes from the weights that it is to be served from."""

from shardplan._schema import Module
from shardplan_torch._steps.steps import state_bytes
from shardplan_torch._weights.source import WeightSource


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
