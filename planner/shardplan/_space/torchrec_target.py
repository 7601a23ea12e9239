"""What stock TorchRec runs correctly, for requests with `target: torchrec`.

Each rule was found by running TorchRec's sharded quantized modules, built with split scale and
bias, which they need for anything but table-wise shards. The rules of one sharding type are
its `stock_table_fault` and `stock_shards_fault`, in `_sharding/`.
"""

from collections.abc import Iterator

from shardplan._documents.limits import MAX_PROBLEMS
from shardplan._errors import InvalidRequestError, Problem
from shardplan._schema import (
    BITS,
    DataType,
    DeviceGroup,
    Model,
    Module,
    OutputType,
    Request,
    Table,
    Topology,
    scale_bias_bytes,
)


def check_request(request: Request) -> None:
    """Refuse a request that stock cannot express under any placement."""
    problems = [*_topology_problems(request.topology), *_model_problems(request.model)]
    if problems:
        raise InvalidRequestError(problems[:MAX_PROBLEMS])


def kernel_fault(module: Module, table: Table, group: DeviceGroup) -> str | None:
    """Why stock would answer wrongly for this table in this group, however it is sharded."""
    pair = table.data_type, module.output_dtype
    if group.compute_device == "cuda" and pair == (DataType.INT2, OutputType.FP32):
        return (
            f"FBGEMM's cuda kernel leaves 12 of each 16 columns unwritten for INT2 rows with an "
            f"FP32 output, as {table.name!r} in module {module.path!r} has: use an output_dtype of "
            "FP16 or BF16, INT4, a cpu group, or `target: shardplan`"
        )
    return None


def _topology_problems(topology: Topology) -> Iterator[Problem]:
    first: dict[str, str] = {}
    for index, group in enumerate(topology.device_groups):
        path = f"topology.device_groups[{index}]"
        if group.on_disk:
            yield Problem(f"{path}.storage", f"TorchRec cannot serve {group.name!r} from a disk")
        elif (other := first.setdefault(group.compute_device, group.name)) != group.name:
            yield Problem(
                path,
                f"TorchRec has one group for each device type, and {other!r} and {group.name!r} "
                f"are both {group.compute_device}",
            )
        elif group.remote:
            yield Problem(f"{path}.remote", f"TorchRec cannot serve {group.name!r} remotely")
        elif (group.local_world_size or group.world_size) < group.world_size:
            yield Problem(
                f"{path}.local_world_size",
                f"TorchRec serves from one process, and {group.name!r} spans several hosts",
            )
        elif group.devices and group.devices != tuple(range(group.world_size)):
            yield Problem(
                f"{path}.devices",
                f"TorchRec runs rank N on cuda:N, and {group.name!r} has {list(group.devices)}; "
                "choose the GPUs with CUDA_VISIBLE_DEVICES",
            )


def _model_problems(model: Model) -> Iterator[Problem]:
    for m, module in enumerate(model.modules):
        path = f"model.modules[{m}]"
        if module.output == "sharded":
            yield Problem(f"{path}.output", "TorchRec always gathers a module's outputs")
        if module.state_bytes:
            yield Problem(
                f"{path}.state_bytes",
                "TorchRec is not known to run these plans with managed collision or feature "
                "processors; use `target: shardplan`",
            )
        for t, table in enumerate(module.tables):
            if fault := _table_fault(table):
                yield Problem(f"{path}.tables[{t}]", f"table {table.name!r}: {fault}")


def _table_fault(table: Table) -> str | None:
    if not scale_bias_bytes(table.data_type):
        return (
            f"TorchRec's sharded modules crash on {table.data_type} tables with split scale and "
            "bias; quantize it, or use `target: shardplan`"
        )
    if table.embedding_dim * BITS[table.data_type] % 16:
        return (
            f"TorchRec cannot quantize {table.embedding_dim} columns to {table.data_type}, "
            "which is an odd number of bytes"
        )
    return None
