"""Table-wise sharding: the whole table on one rank.

The search places everything else that lives on one rank through this class too: colocated tables,
and the single shard of a table whose type leaves it no second one.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from shardplan._cost import Bools, Floats, GlobalShard, Ints, Option, Split
from shardplan._schema import DeviceGroup, Module, ShardingType, Table, format_bytes
from shardplan._sharding.base import Permits, RelaxedWork, Sharding, Way, columns_fault, rows_fault
from shardplan._sharding.obstacles import (
    Obstacle,
    full_output_too_large,
    full_width_refused,
    too_many_rows,
)
from shardplan._space.milp import Formulation
from shardplan._space.space import Space


class TableWise(Sharding):
    """The sharding type of a unit on one rank, with each unit's costs in each rank class."""

    sharding_type = ShardingType.TABLE_WISE
    layout = "single"

    @staticmethod
    def cover_fault(table: Table, shards: Sequence[GlobalShard]) -> str | None:
        if len(shards) > 1:
            return f"it must be one shard, and is {len(shards)}"
        return rows_fault(table, shards) or columns_fault(table, shards)

    @classmethod
    def stock_table_fault(cls, module: Module, table: Table, group: DeviceGroup) -> str | None:
        return None

    def find_obstacles(self) -> list[Obstacle]:
        space = self.space
        return [full_width_refused(space), too_many_rows(space), full_output_too_large(space)]

    def __init__(self, space: Space, permits: Permits, cuttable: Bools) -> None:
        """Prices each unit in each rank class. `cuttable[unit]` says whether another type can give
        the unit two or more shards."""
        super().__init__(space, permits)
        #: [table, group]: colocated tables that must be cut by columns, on their one rank.
        self._cut = permits[ShardingType.COLUMN_WISE] & (space.most_steps > 0) & ~self.possible
        self._cut &= space.colocated[space.unit][:, None] & ~too_many_rows(space).applies
        permitted = np.array([permits[sharding_type] for sharding_type in ShardingType])
        # A table that no type can cut gets one shard, named for the first type that it may have.
        lone = permitted.any(axis=0) & ~self.blocked & ~cuttable[space.unit][:, None]
        self._first_permitted = np.array([*ShardingType], dtype=object)[permitted.argmax(axis=0)]
        self._shapes = list(zip(space.cost.rows.tolist(), space.cost.dim.tolist(), strict=True))
        self.allowed, on_one_rank = space.reaches.copy(), self.possible | self._cut | lone
        np.logical_and.at(self.allowed, space.unit, on_one_rank[:, space.class_group])
        self._options: dict[tuple[int, int], Option] = {}
        self._price()
        #: [unit]: its bytes in the rank class that pads it least.
        self.least_bytes: Ints = self.bytes.min(axis=1)

    def _price(self) -> None:
        space = self.space
        costs = space.cost.price_whole(space.table, space.class_first)
        #: [unit, class]
        self.time_us, self.gather_us = costs.time_us, costs.gather_us
        self.bytes = costs.weight_bytes + costs.buffer_bytes
        places = np.argwhere(self.allowed & space.colocated[:, None]).tolist()
        placed = [
            (unit, self._splits(unit, int(space.class_first[rank_class])))
            for unit, rank_class in places
        ]
        for (unit, rank_class), option in zip(places, space.options_of(placed), strict=True):
            _, times, sizes = zip(*option.loads, strict=True)
            self.time_us[unit, rank_class], self.bytes[unit, rank_class] = sum(times), sum(sizes)
            self.gather_us[unit, rank_class] = option.gather_us

    def ranks(self, unit: int) -> Bools:
        """[rank]: where the whole unit may be."""
        return np.asarray(self.allowed[unit, self.space.rank_class] & self.space.eligible(unit))

    def option(self, unit: int, rank: int) -> Option:
        if (unit, rank) not in self._options:
            self._options[unit, rank] = self._option(unit, rank)
        return self._options[unit, rank]

    def _option(self, unit: int, rank: int) -> Option:
        space, splits = self.space, self._splits(unit, rank)
        if space.colocated[unit] or space.large_outputs:
            return space.options_of([(unit, splits)])[0]
        at = unit, space.rank_class.item(rank)
        load = rank, self.time_us.item(at), self.bytes.item(at)
        return Option(splits, (load,), ((rank, space.calls[unit]),), self.gather_us.item(at))

    def _splits(self, unit: int, rank: int) -> tuple[Split, ...]:
        group = self.space.cost.ranks.group.item(rank)
        splits = []
        for table in self.space.members[unit]:
            rows, dim = self._shapes[table]
            sharding_type, shards = (
                self._first_permitted[table, group],
                [GlobalShard(rank, 0, rows, 0, dim)],
            )
            if self._cut[table, group]:
                sharding_type, widths = ShardingType.COLUMN_WISE, self._widths(table, group)
                spans = zip(accumulate(widths, initial=0), widths, strict=False)
                shards = [GlobalShard(rank, 0, rows, *span) for span in spans]
            splits.append(Split(sharding_type, tuple(shards)))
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
        fits = (self.time_us <= limit_us) & (self.bytes <= self.space.class_most_room)
        units, size, possible = np.arange(len(fits)), self.bytes.astype(float), self.allowed & fits
        part = RelaxedWork(units, self.time_us, size, self.gather_us, possible, granules=(size, 1))
        return [[part._replace(full_outputs=1)]]

    def formulate(self, program: Formulation, unit: int) -> None:
        for rank in np.flatnonzero(self.ranks(unit)).tolist():
            program.offer(unit, self.option(unit, rank))

    def no_room_reason(self, unit: int, needed: int, free: Ints) -> str:
        most = format_bytes(int(free.max()))
        return f"it needs {format_bytes(needed)}, and the emptiest rank has {most} free"
