"""Plans to and from stock TorchRec."""

from collections.abc import Iterator, Mapping
from typing import Any

from torchrec.distributed import types as stock

from shardplan import InvalidRequestError, Plan, Request, Topology
from shardplan._planner import checked_placement
from shardplan._schema import (
    BITS,
    MIXED_TYPES,
    ROW_ALIGNMENT,
    DeviceGroup,
    ShardingType,
    Table,
    TablePlacement,
    row_bytes,
    scale_bias_bytes,
)
from shardplan_torch._arguments import check_plan

_SHARDING_TYPES = {member.value: member for member in ShardingType} | MIXED_TYPES
# The others keep rows in host memory or on disk, behind a cache that a plan cannot express.
_RESIDENT_KERNELS = ("quant", "fused", "dense")

#: A shard's rank, offsets and sizes.
_RankShard = tuple[int, tuple[int, int], tuple[int, int]]


def to_torchrec(plan: Plan) -> tuple[stock.ShardingPlan, dict[str, stock.ShardingEnv]]:
    """The plan as TorchRec's ShardingPlan, and an environment for each device type.

    A plan that stock would crash on, or run wrongly, is refused with the reason. Plans made with
    `target: torchrec` never are.
    """
    check_plan(plan)
    request = plan.request.model_copy(update={"target": "torchrec"})
    checked_placement(request, plan.groups)
    topology = request.topology
    placements = plan.placements()
    modules = {module.path: stock.EmbeddingModuleShardingPlan() for module in request.model.modules}
    for module, table in request.model.tables():
        placement = placements[module.path, table.name]
        modules[module.path][table.name] = _parameter_sharding(table, placement, topology)
    environments: dict[str, stock.ShardingEnv] = {
        group.compute_device: stock.ShardingEnv.from_local(group.world_size, 0)
        for group in topology.device_groups
    }
    return stock.ShardingPlan(modules), environments


def from_torchrec(
    plan: stock.ShardingPlan, request: Request, device_groups: Mapping[str, str] | None = None
) -> list[dict[str, Any]]:
    """TorchRec's plan as the `groups` that `evaluate(request, groups)` checks and prices.

    A shard goes to the topology's group of its device type. Where there are several,
    `device_groups` chooses, as in `{"cpu": "host"}`.
    """
    _check_type(plan, stock.ShardingPlan)
    _check_type(request, Request)
    tables = {(module.path, table.name): table for module, table in request.model.tables()}
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for path, module in plan.plan.items():
        for name, sharding in module.items():
            where = f"table {name!r} of module {path!r}"
            if (path, name) not in tables:
                raise InvalidRequestError.at("", f"TorchRec's plan has {where}, the request not")
            sharding_type = _sharding_type(where, sharding)
            for device, (rank, offsets, sizes) in _shards_of(sharding, tables[path, name], request):
                group = (device_groups or {}).get(device) or _group_of(device, where, request)
                position = {"rank": rank, "offsets": list(offsets), "sizes": list(sizes)}
                shard = {"module": path, "table": name, **position}
                groups.setdefault((sharding_type.value, group), []).append(shard)
    return [
        {"sharding_type": sharding_type, "device_group": group, "shards": shards}
        for (sharding_type, group), shards in groups.items()
    ]


def _check_type(value: object, expected: type) -> None:
    if not isinstance(value, expected):
        message = f"from_torchrec needs a {expected.__name__}, not a {type(value).__name__}"
        raise InvalidRequestError.at("", message)


def _parameter_sharding(
    table: Table, placement: TablePlacement, topology: Topology
) -> stock.ParameterSharding:
    group = topology.group(placement.shards[0].device_group)
    shards = [(shard.rank, shard.offsets, shard.sizes) for _, shard in placement.shards]
    sharding_type = placement.sharding_type
    if len(shards) == 1 and BITS[table.data_type] < 8:
        # Stock cannot load a row-wise INT4 or INT2 shard that is the whole table.
        sharding_type = ShardingType.TABLE_WISE
    if sharding_type is ShardingType.ROW_WISE:
        shards = _on_every_rank(shards, group.world_size)
    return stock.ParameterSharding(
        sharding_type=sharding_type.value,
        compute_kernel="quant",
        ranks=[rank for rank, _, _ in shards],
        sharding_spec=stock.EnumerableShardingSpec(
            [
                stock.ShardMetadata(list(offsets), list(sizes), _placement_of(group, rank))
                for rank, offsets, sizes in shards
            ]
        ),
    )


def _on_every_rank(shards: list[_RankShard], world_size: int) -> list[_RankShard]:
    """A row-wise table's shards, with one on every rank. Stock gives row-wise shard N to rank N, so
    the ranks left out get shards of no rows."""
    rows = {rank: sizes[0] for rank, _, sizes in shards}
    columns = shards[0][2][1]
    padded, start = [], 0
    for rank in range(world_size):
        padded.append((rank, (start, 0), (rows.get(rank, 0), columns)))
        start += rows.get(rank, 0)
    return padded


def _placement_of(group: DeviceGroup, rank: int) -> str:
    return f"rank:{rank}/cpu" if group.compute_device == "cpu" else f"rank:{rank}/cuda:{rank}"


def _sharding_type(where: str, sharding: stock.ParameterSharding) -> ShardingType:
    if sharding.compute_kernel not in _RESIDENT_KERNELS:
        raise InvalidRequestError.at(
            "", f"{where} has compute_kernel {sharding.compute_kernel!r}, which cannot be priced"
        )
    if sharding.sharding_type not in _SHARDING_TYPES:
        raise InvalidRequestError.at(
            "", f"{where} is {sharding.sharding_type!r}, which a shardplan plan cannot express"
        )
    return _SHARDING_TYPES[sharding.sharding_type]


def _shards_of(
    sharding: stock.ParameterSharding, table: Table, request: Request
) -> Iterator[tuple[str, _RankShard]]:
    """Each shard that has rows, with its device type."""
    if sharding.sharding_spec is None:
        # Copies have ranks and no placement. They go where TorchRec's compute device would be.
        on_cuda = any(group.compute_device == "cuda" for group in request.topology.device_groups)
        device = "cuda" if on_cuda else "cpu"
        for rank in sharding.ranks:
            yield device, (rank, (0, 0), (table.num_embeddings, table.embedding_dim))
        return
    shards = sharding.sharding_spec.shards
    ranks = sharding.ranks or [shard.placement.rank() for shard in shards]
    width = max(shard.shard_offsets[1] + shard.shard_sizes[1] for shard in shards)
    for rank, shard in zip(ranks, shards, strict=True):
        (row, column), (rows, columns) = shard.shard_offsets, shard.shard_sizes
        if width != table.embedding_dim and width in _stored_widths(table):
            if columns < width and scale_bias_bytes(table.data_type):
                raise InvalidRequestError.at(
                    "",
                    f"TorchRec's plan cuts table {table.name!r} into {width} columns, counting its "
                    f"scale, bias and padding, and would answer with {width} for "
                    f"{table.embedding_dim}. Plan it with quant_state_dict_split_scale_bias",
                )
            column, columns = (n * table.embedding_dim // width for n in (column, columns))
        if rows:
            yield shard.placement.device().type, (rank, (row, column), (rows, columns))


def _stored_widths(table: Table) -> set[int]:
    """The widths that TorchRec's plan may give a table. TorchRec plans the tensor in the state
    dict, in which a quantized row may have its scale, bias and padding, and a float row is bytes:
    144 columns for an INT8 table of 128."""
    per_byte = max(1, 8 // BITS[table.data_type])
    return {per_byte * row_bytes(table.data_type, table.embedding_dim, d) for d in ROW_ALIGNMENT}


def _group_of(device: str, where: str, request: Request) -> str:
    names = [g.name for g in request.topology.device_groups if g.compute_device == device]
    if len(names) == 1:
        return names[0]
    if not names:
        raise InvalidRequestError.at("", f"{where} is on {device}; the topology has no such group")
    raise InvalidRequestError.at(
        "",
        f"{where} is on {device}, which may be any of {names}: "
        f"pass device_groups={ {device: names[0]} }",
    )
