"""The whole table on one rank.

The search places everything else that lives on one rank through this class too: colocated tables,
and the single shard of a table whose type leaves it no second one.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from shardplan._cost import Bools, Floats, GlobalShard, ShardArrays, Split
from shardplan._schema import ShardingType, Table
from shardplan._sharding.base import Sharding, columns_fault, rows_fault
from shardplan._space.milp import Formulation
from shardplan._space.space import KINDS, Option, Part, Space, Way

_BY_COLUMNS = KINDS.index(ShardingType.COLUMN_WISE)


class TableWise(Sharding):
    kind = ShardingType.TABLE_WISE
    layout = "single"

    @staticmethod
    def cover_fault(table: Table, pieces: Sequence[GlobalShard]) -> str | None:
        if len(pieces) > 1:
            return f"it must be one shard, and is {len(pieces)}"
        return rows_fault(table, pieces) or columns_fault(table, pieces)

    def __init__(self, space: Space, cuttable: Bools) -> None:
        """`cuttable[unit]`: whether another type can give the unit two or more shards."""
        self.space = space
        cost = space.cost
        own = space.permits[:, :, 0] & space.full_width
        #: [table, group]: colocated tables that must be cut by columns, on their one rank.
        self._cut = space.permits[:, :, _BY_COLUMNS] & (space.most_steps > 0) & ~own
        self._cut &= space.colocated[space.unit][:, None]
        lone = space.permits.any(axis=2) & space.full_width & ~cuttable[space.unit][:, None]
        #: [table, group]
        self._kind = np.where(self._cut, _BY_COLUMNS, space.permits.argmax(axis=2))
        self._shapes = list(zip(cost.rows.tolist(), cost.dim.tolist(), strict=True))
        self.allowed = space.reaches.copy()
        np.logical_and.at(self.allowed, space.unit, (own | self._cut | lone)[:, space.pool_group])
        self._price()

    def _price(self) -> None:
        space, cost = self.space, self.space.cost
        pools = len(space.pool_first)
        table, rank = np.repeat(space.table, pools), np.tile(space.pool_first, len(space.table))
        zeros = np.zeros_like(table)
        prices = cost.price(
            ShardArrays(table, rank, zeros, cost.rows[table], cost.dim[table], zeros + 1, zeros > 0)
        )
        #: [unit, pool]
        self.time_us = prices.time_us.reshape(-1, pools)
        self.gather_us = prices.gather_us.reshape(-1, pools)
        self.bytes = (prices.weight_bytes + prices.buffer_bytes).reshape(-1, pools)
        places = np.argwhere(self.allowed & space.colocated[:, None]).tolist()
        placed = [(unit, self._splits(unit, int(space.pool_first[pool]))) for unit, pool in places]
        for (unit, pool), option in zip(places, space.options_of(placed), strict=True):
            _, times, sizes = zip(*option.loads, strict=True)
            self.time_us[unit, pool], self.bytes[unit, pool] = sum(times), sum(sizes)
            self.gather_us[unit, pool] = option.gather_us

    def option(self, unit: int, rank: int) -> Option:
        space, splits = self.space, self._splits(unit, rank)
        if space.colocated[unit]:
            return space.options_of([(unit, splits)])[0]
        at = unit, space.pool.item(rank)
        load = rank, self.time_us.item(at), self.bytes.item(at)
        return Option(splits, (load,), ((rank, space.calls[unit]),), self.gather_us.item(at))

    def _splits(self, unit: int, rank: int) -> tuple[Split, ...]:
        group = self.space.cost.ranks.group.item(rank)
        splits = []
        for table in self.space.members[unit]:
            rows, dim = self._shapes[table]
            pieces: tuple[GlobalShard, ...] = (GlobalShard(rank, 0, rows, 0, dim),)
            if self._cut[table, group]:
                widths = self._widths(table, group)
                starts = accumulate(widths, initial=0)
                pieces = tuple(
                    GlobalShard(rank, 0, rows, *s) for s in zip(starts, widths, strict=False)
                )
            splits.append(Split(KINDS[self._kind.item(table, group)], pieces))
        return tuple(splits)

    def _widths(self, table: int, group: int) -> list[int]:
        """The fewest column-wise shards, as even as can be."""
        step = self.space.step.item(table)
        steps = self._shapes[table][1] // step
        count = -(-steps // self.space.most_steps.item(table, group))
        while self.space.stock and steps % count:
            count += 1
        return [(steps + index) // count * step for index in range(count)]

    def relax(self, limit_us: Floats) -> list[Way]:
        fits = (self.time_us <= limit_us) & (self.bytes <= self.space.pool_most_room)
        units = np.arange(len(fits))
        size = self.bytes.astype(np.float64)
        return [
            [Part(units, self.time_us, size, self.gather_us, self.allowed & fits, lumps=(size, 1))]
        ]

    def formulate(self, program: Formulation, unit: int) -> None:
        ranks = np.flatnonzero(self.allowed[unit, self.space.pool] & self.space.eligible(unit))
        for rank in ranks.tolist():
            program.offer(unit, self.option(unit, rank))
