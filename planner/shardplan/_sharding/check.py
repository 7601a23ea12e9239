"""Checks that a placement is one that the request allows and the runtime can run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from shardplan._cost import Call, CostModel, Split, add_up, call_outputs, price_splits, read_split
from shardplan._documents.limits import MAX_PROBLEMS
from shardplan._errors import InvalidRequestError, Problem
from shardplan._schema import (
    DeviceGroup,
    Located,
    Rule,
    Shard,
    ShardGroup,
    ShardingType,
    TablePlacement,
    format_bytes,
    shard_bytes,
    width_fault,
)
from shardplan._sharding import SHARDINGS
from shardplan._sharding.obstacles import output_limit_fault, rows_limit_fault
from shardplan._sharding.permits import rule_fault


def checked_splits(cost: CostModel, groups: Sequence[ShardGroup]) -> dict[int, Split]:
    """Each table's split. Raises `InvalidRequestError` with what is wrong."""
    splits = _read(cost, groups)
    rules, labels = cost.request.rules(), cost.request.model.labels()
    faults = []
    for table, label in enumerate(labels):
        split = splits.get(table)
        if fault := split_fault(cost, table, rules[table], split) if split else "it has no shard":
            faults.append(f"table {label!r}: {fault}")
    faults = faults or [
        *_colocation_faults(cost, rules, splits),
        *output_faults(cost, splits),
        *_memory_faults(cost, splits),
    ]
    _refuse([Problem("groups", fault) for fault in faults])
    return splits


def split_fault(cost: CostModel, index: int, rule: Rule, split: Split) -> str | None:
    """Why one table may not be placed so, memory and colocation aside."""
    module, table = cost.tables[index]
    sharding = SHARDINGS[split.sharding_type]
    if fault := sharding.cover_fault(table, split.shards):
        return f"as {split.sharding_type}, {fault}"
    stock = cost.request.target == "torchrec"
    names = sorted({cost.ranks.ids[shard.rank][0] for shard in split.shards})
    if len(names) > 1 and (stock or not sharding.spans_groups):
        whose = "TorchRec's " if stock else ""
        return (
            f"{whose}{split.sharding_type} shards must be in one device group, and are in {names}"
        )
    if table.num_embeddings > cost.ranks.max_count.min() and (
        fault := _rows_fault(cost, index, split)
    ):
        return fault
    for shard in split.shards:
        group = cost.ranks.group_of(shard.rank)
        fault = (
            width_fault(table.data_type, table.embedding_dim, shard.columns, group.compute_device)
            or rule_fault(rule, split.sharding_type, *cost.ranks.ids[shard.rank])
            or (sharding.stock_fault(module, table, group) if stock else None)
        )
        if fault:
            return fault
    return sharding.stock_shards_fault(split.shards) if stock else None


def _rows_fault(cost: CostModel, index: int, split: Split) -> str | None:
    """Why a rank has too many of a table's rows for its kernel, if one has. A kernel reads a rank's
    ranges of one table's rows as one table."""
    rows = Counter[tuple[int, int]]()
    for shard in split.shards:
        rows[shard.rank, shard.column] += shard.rows
    for (rank, _), count in rows.items():
        if count > cost.ranks.max_count[rank]:
            return f"on {cost.ranks.label(rank)}, {rows_limit_fault(cost.tables[index], count)}"
    return None


def output_faults(cost: CostModel, splits: Mapping[int, Split]) -> Iterator[str]:
    """One fault for each kernel call whose output is too large, with its largest table."""
    ranks, _, calls = price_splits(cost, splits.items())
    tables = (table for table, split in splits.items() for _ in split.shards)
    outputs: dict[tuple[int, Call], Counter[int]] = defaultdict(Counter)
    for rank, call, table, elements in zip(
        ranks.tolist(), calls, tables, call_outputs(cost, splits.items()), strict=True
    ):
        outputs[rank, call][table] += elements
    for (rank, _), sizes in outputs.items():
        if sizes.total() > cost.ranks.max_count[rank]:
            modules, specs = zip(*(cost.tables[t] for t, _ in sizes.most_common()), strict=True)
            fault = output_limit_fault(cost.batch_size, modules[0], specs, sizes.total())
            yield f"on {cost.ranks.label(rank)}, {fault}"


def _read(cost: CostModel, groups: Sequence[ShardGroup]) -> dict[int, Split]:
    indices = {(module.path, table.name): i for i, (module, table) in enumerate(cost.tables)}
    known = {group.name: group for group in cost.ranks.groups}
    found: dict[int, tuple[ShardingType, list[Located]]] = {}
    problems = []
    for g, group in enumerate(groups):
        if group.device_group not in known:
            message = f"{group.device_group!r} is not one of the topology's groups, {list(known)}"
            problems.append(Problem(f"groups[{g}].device_group", message))
            continue
        for s, shard in enumerate(group.shards):
            path = f"groups[{g}].shards[{s}]"
            try:
                index = indices.get((shard.module, shard.table))
                index = _find(cost, shard) if index is None else index
            except InvalidRequestError as error:
                problems.append(Problem(f"{path}.table", str(error)))
                continue
            sharding_type, shards = found.setdefault(index, (group.sharding_type, []))
            if sharding_type is not group.sharding_type:
                message = f"table {shard.table!r} is both {sharding_type} and {group.sharding_type}"
                problems.append(Problem(path, message))
            elif fault := _shard_fault(cost, index, known[group.device_group], shard):
                problems.append(Problem(path, f"table {shard.table!r}: {fault}"))
            # TorchRec pads row-wise tables with shards of no rows.
            elif shard.sizes[0] or sharding_type is not ShardingType.ROW_WISE:
                shards.append(Located(group.device_group, shard))
    _refuse(problems)
    splits = {}
    for index, (sharding_type, shards) in found.items():
        if ordered := tuple(sorted(shards, key=lambda located: located.shard.offsets)):
            splits[index] = read_split(cost.ranks, TablePlacement(sharding_type, ordered))
    return splits


def _find(cost: CostModel, shard: Shard) -> int:
    """The index of a shard's table. A shard may leave out its module where the table's name is
    enough."""
    named = "module" in shard.model_fields_set
    return cost.request.model.find(f"{shard.module}:{shard.table}" if named else shard.table)


def _shard_fault(cost: CostModel, index: int, group: DeviceGroup, shard: Shard) -> str | None:
    if shard.rank >= group.world_size:
        return f"{group.name!r} has a world_size of {group.world_size}, so no rank {shard.rank}"
    if not shard.sizes[1]:
        return "the shard has no columns"
    size = shard_bytes(cost.tables[index][1].data_type, *shard.sizes, group.compute_device)
    if shard.bytes not in (None, size):
        return f"the shard takes {size} bytes, not {shard.bytes}; `bytes` may be left out"
    return None


def _colocation_faults(
    cost: CostModel, rules: Sequence[Rule], splits: Mapping[int, Split]
) -> Iterator[str]:
    ranks: dict[str, set[int]] = {}
    for table, rule in enumerate(rules):
        if rule.colocate is not None:
            ranks.setdefault(rule.colocate, set()).update(p.rank for p in splits[table].shards)
    for label, used in ranks.items():
        if len(used) > 1:
            places = ", ".join(map(cost.ranks.label, sorted(used)))
            yield f"the tables with colocate {label!r} must share one rank, and are on {places}"


def _memory_faults(cost: CostModel, splits: Mapping[int, Split]) -> Iterator[str]:
    totals = add_up(cost, splits)
    for rank, capacity in enumerate(cost.ranks.capacity.tolist()):
        weights, buffers = int(totals.weight_bytes[rank]), int(totals.buffer_bytes[rank])
        if weights + buffers > capacity:
            yield (
                f"{cost.ranks.label(rank)} is over its capacity of {format_bytes(capacity)} by "
                f"{weights + buffers - capacity} bytes of memory: it would hold "
                f"{format_bytes(weights)} of weights and {format_bytes(buffers)} of buffers"
            )


def _refuse(problems: Sequence[Problem]) -> None:
    if problems:
        more = len(problems) - MAX_PROBLEMS
        rest = [Problem("groups", f"and {more} more")] if more > 0 else []
        raise InvalidRequestError([*problems[:MAX_PROBLEMS], *rest])
