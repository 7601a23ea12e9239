"""Rules of thumb that a careful engineer would script, as placements that `evaluate` can price.

A rule ranks the tables, and the GPUs take them in that order, skipping any for which the room is
gone. Each side is then packed for balance: every table goes to the least busy rank that has room,
and is cut by rows only if none has. The rule is tried at several fills of the GPUs, with two
packing orders and two ways to cut, and the quickest result is the baseline.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from shardplan._cost import CostModel, Floats, GlobalShard, Ints, Split, add_up
from shardplan._schema import SHARD_ALIGNMENT, ShardingType
from shardplan._schema.storage import padded_shard_bytes
from shardplan._sharding.check import output_faults

Splits = dict[int, Split]
#: From each table's bytes and ids a batch, a key: the GPUs take the lowest first.
RuleOfThumb = Callable[[Ints, Floats], Any]

RULES: dict[str, RuleOfThumb] = {
    "largest to CPU": lambda size, ids: size,
    "coldest per byte to CPU": lambda size, ids: -ids / size,
}
_FILLS = (1.0, 0.97, 0.9)


class Side:
    """One device group, and what each whole table costs on each of its ranks."""

    def __init__(self, cost: CostModel, group: int) -> None:
        self.cost = cost
        self.ranks = np.flatnonzero(cost.ranks.group == group)
        self.room, self.most_rows = cost.room[self.ranks], cost.ranks.max_count[self.ranks]
        tables = np.arange(len(cost.tables))
        costs = cost.price_whole(tables, self.ranks)
        self.time_us, self.buffers = costs.time_us, costs.buffer_bytes[:, 0]
        self.bytes = costs.weight_bytes[:, 0] + self.buffers
        alignment = cost.alignment[cost.ranks.site[self.ranks[0]]]
        self.row_bytes = cost.row_bytes(tables, cost.dim, alignment)

    def packings(self, tables: list[int]) -> list[Splits]:
        keys = (self.time_us[:, 0], self.bytes)
        orders = [sorted(tables, key=(-key).__getitem__) for key in keys]
        packed = (self._pack(order, wide) for order, wide in product(orders, (False, True)))
        return [splits for splits in packed if splits is not None]

    def _pack(self, tables: list[int], wide: bool) -> Splits | None:
        busy, free, splits = np.zeros(len(self.ranks)), self.room.copy(), {}
        for table in tables:
            total, dim = int(self.cost.rows[table]), int(self.cost.dim[table])
            fits = (free >= self.bytes[table]) & (total <= self.most_rows)
            if fits.any():
                rows = np.zeros_like(free)
                rows[np.where(fits, busy + self.time_us[table], np.inf).argmin()] = total
            elif (cut := self._cut(table, free, wide)) is not None:
                rows = cut
            else:
                return None
            used = np.flatnonzero(rows)
            busy += self.time_us[table] * rows / total
            free[used] -= (
                padded_shard_bytes(rows[used], self.row_bytes[table]) + self.buffers[table]
            )
            starts = np.cumsum(rows) - rows
            splits[table] = Split(
                ShardingType.ROW_WISE if len(used) > 1 else ShardingType.TABLE_WISE,
                tuple(
                    GlobalShard(int(self.ranks[r]), int(starts[r]), int(rows[r]), 0, dim)
                    for r in used
                ),
            )
        return splits

    def _cut(self, table: int, free: Ints, wide: bool) -> Ints | None:
        """Rows for each rank, in proportion to its room: on all ranks, or on the fewest."""
        total = int(self.cost.rows[table])
        most = np.maximum(free - self.buffers[table] - SHARD_ALIGNMENT, 0) // self.row_bytes[table]
        most = np.minimum(most, self.most_rows)
        if most.sum() < total:
            return None
        order = np.argsort(-most, kind="stable")
        if not wide:
            most[order[np.searchsorted(np.cumsum(most[order]), total) + 1 :]] = 0
        edges = np.cumsum(most).astype(object) * total // int(most.sum())
        return np.diff(edges, prepend=0).astype(np.int64)


class Baselines:
    """The rules of thumb on one request, whose first device group is its GPUs."""

    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._gpus, *self._cpus = (Side(cost, group) for group in range(len(cost.ranks.groups)))

    def place(self, rule: RuleOfThumb) -> Splits | None:
        """None where at no fill the rule fits memory and the kernels' limits."""
        found = []
        for fill in _FILLS if self._cpus else (np.inf,):
            taken, left = self._divide(rule, fill)
            cpus = self._cpus[0].packings(left) if left else [{}]
            found += [a | b for a, b in product(self._gpus.packings(taken), cpus)]
        found = [splits for splits in found if not any(output_faults(self._cost, splits))]
        return min(found, key=lambda splits: add_up(self._cost, splits).latency_us, default=None)

    def _divide(self, rule: RuleOfThumb, fill: float) -> tuple[list[int], list[int]]:
        sizes, room = self._gpus.bytes, self._gpus.room.sum() * fill
        taken: list[int] = []
        left: list[int] = []
        for table in np.argsort(rule(sizes, self._cost.ids), kind="stable").tolist():
            if sizes[table] <= room:
                taken.append(table)
                room -= sizes[table]
            else:
                left.append(table)
        return taken, left


def as_groups(cost: CostModel, splits: Splits) -> list[dict[str, Any]]:
    """The `groups` of a plan, for these tables only."""
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for index, (sharding_type, shards) in splits.items():
        module, table = cost.tables[index]
        for shard in shards:
            group, rank = cost.ranks.ids[shard.rank]
            groups.setdefault((sharding_type, group), []).append(
                {"module": module.path, "table": table.name, "rank": rank}
                | {"offsets": [shard.row, shard.column], "sizes": [shard.rows, shard.columns]}
            )
    return [
        {"sharding_type": sharding_type, "device_group": group, "shards": listed}
        for (sharding_type, group), listed in groups.items()
    ]
