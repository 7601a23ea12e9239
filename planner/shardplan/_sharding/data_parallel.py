"""Data-parallel sharding: a whole copy on several ranks of one group."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shardplan._cost import COPY, Bools, Floats, GlobalShard, Ints, Option, Split
from shardplan._schema import ShardingType, Table, format_bytes
from shardplan._sharding import obstacles
from shardplan._sharding.base import (
    Cutting,
    Headroom,
    Overload,
    Permits,
    RelaxedWork,
    Way,
    columns_fault,
    rows_fault,
)
from shardplan._space.milp import Formulation, Selector
from shardplan._space.space import Space

# Every count of copies is tried up to 16, and then about five to each doubling.
_COUNTS = np.array(sorted({*range(2, 17), *(n << s for n in (9, 11, 13, 16) for s in range(9))}))


class DataParallel(Cutting):
    """The sharding type of copies, each of which serves an equal part of the batch."""

    sharding_type = ShardingType.DATA_PARALLEL
    layout = "shard_batch"
    replicates = True

    @staticmethod
    def cover_fault(table: Table, shards: Sequence[GlobalShard]) -> str | None:
        if len({shard.rank for shard in shards}) < len(shards):
            return "two of its copies are on one rank"
        return rows_fault(table, shards) or columns_fault(table, shards)

    def find_obstacles(self) -> list[obstacles.Obstacle]:
        space, cost = self.space, self.space.cost
        samples = -(-cost.batch_size // np.maximum(space.group_reach[space.unit], 1))
        rows = cost.output_rows(np.arange(len(cost.tables))[:, None], samples)
        return [
            obstacles.full_width_refused(space),
            obstacles.too_many_rows(space),
            obstacles.colocated(space),
            obstacles.one_rank(space),
            obstacles.output_too_large(space, rows * cost.dim[:, None]),
        ]

    def __init__(self, space: Space, permits: Permits) -> None:
        super().__init__(space, permits)
        cost, table = space.cost, space.table
        self._groups = self.possible[table]
        self.allowed = self._groups[:, space.class_group] & space.reaches
        fixed, per_shard, per_column = cost.whole_terms(table, space.class_site, COPY)
        dim = cost.dim[table][:, None]
        #: [TIME or GATHER, unit, class]: for each copy, and for the whole batch.
        self._copy, self._batch = fixed, per_shard + per_column * dim
        rows, alignment = cost.rows[table][:, None], cost.alignment[space.class_site]
        self._weights = cost.weight_bytes(table[:, None], rows, dim, alignment)
        self._buffers = cost.buffer_bytes(table[:, None], dim, cost.batch_size)

    def relax(self, limit_us: Floats) -> list[Way]:
        """Two relaxed ways to copy each unit, since copies have a kernel call of their own.

        In the first, they share a rank with other shards, and pay for the second call in proportion
        to the rank's time that they fill. In the second they have ranks to themselves, and claim
        that part of the memory.
        """
        space = self.space
        launch_us = space.cost.launch_us[space.cost.module[space.table]][:, space.class_site]
        shared, alone = self._copies(limit_us - launch_us), self._copies(limit_us)
        second_call = shared.time_us / np.maximum(limit_us - launch_us, 1e-9) * launch_us
        claim = alone.time_us / np.maximum(limit_us, 1e-9) * space.class_most_room
        return [
            [shared._replace(time_us=shared.time_us + second_call)],
            [alone._replace(claim=claim)],
        ]

    def _copies(self, limit_us: Floats) -> RelaxedWork:
        """The fewest copies that keep to the limit, all in one rank class.

        Copies in several classes cost at least a weighted mean of these, so the bound holds.
        """
        space = self.space
        left = limit_us - self._copy[0]
        copies = np.maximum(2, np.ceil(self._batch[0] / np.maximum(left, 1e-30) * (1 - 1e-12)))
        most = space.group_reach[:, space.class_group]
        one_sample = self._batch[0] / space.cost.batch_size * (1 - 1e-12)
        possible = self.allowed & (copies <= most) & (one_sample <= left)
        possible &= self._weights <= space.class_most_room
        copies = np.minimum(copies, most)
        time_us, gather_us = copies * self._copy + self._batch
        size = copies * self._weights + self._buffers
        units, granules = np.arange(len(size)), (self._weights, copies)
        return RelaxedWork(units, time_us, size, gather_us, possible, granules=granules)

    def propose(self, unit: int, room: Headroom) -> list[Split]:
        space, time_left = self.space, room.time_after_call_us
        splits = [
            self._split(unit, ranks)
            for ranks in room.copy_sets
            if self.allowed[unit, space.rank_class[ranks[0]]]
            and time_left[list(ranks)].min() > -np.inf
        ]
        for group in np.flatnonzero(self._groups[unit]):
            ranks = np.flatnonzero(
                (space.cost.ranks.group == group)
                & (time_left >= 0)
                & (room.bytes >= self._weights[unit, space.rank_class])
            )
            if len(ranks) < 2:
                continue
            counts = np.append(_COUNTS[len(ranks) > _COUNTS], len(ranks))
            classes = space.rank_class[ranks]
            time_us, gather_us, size = self._price(unit, counts, classes)
            fits = (time_us <= time_left[ranks]) & (size <= room.bytes[ranks])
            fits &= self._taken(unit, counts, group)
            for at in np.flatnonzero(fits.sum(axis=1) >= counts)[:1]:
                price = (
                    time_us[at] * room.prices.time[classes] + size[at] * room.prices.bytes[classes]
                )
                order = np.lexsort((-time_left[ranks], gather_us[at] + price, ~fits[at]))
                splits.append(self._split(unit, ranks[order[: counts[at]]].tolist()))
        return splits

    def formulate(self, program: Formulation, unit: int) -> None:
        """Adds the unit's copies to the integer program. Copies on as many ranks are taken to share
        a call, even where the ranks differ."""
        space = self.space
        call = space.calls[unit]
        for group in np.flatnonzero(self._groups[unit]):
            ranks = np.flatnonzero((space.cost.ranks.group == group) & space.eligible(unit))
            classes, counts = space.rank_class[ranks], np.arange(2, len(ranks) + 1)
            time_us, gather_us, size = self._price(unit, counts, classes)
            quick = time_us + space.call_us[unit, classes] <= program.max_makespan_us
            fits = quick & (size <= space.room[ranks]) & self._taken(unit, counts, group)
            for at in np.flatnonzero(fits.sum(axis=1) >= counts):
                chosen, copies = program.variable(integer=True), {}
                for i in np.flatnonzero(fits[at]):
                    rank = int(ranks[i])
                    copy = copies[rank] = program.variable(integer=True)
                    program.use(copy, rank, time_us[at, i], size[at, i], gather_us[at, i])
                    program.needs_call(copy, rank, (*call[:2], (-1,) * counts[at]))
                    program.row({copy: 1, chosen: -1}, high=0)
                program.row({chosen: -counts[at], **dict.fromkeys(copies.values(), 1)}, 0, 0)
                program.selectors[unit].append(Selector(chosen, partial(self._read, unit, copies)))

    def no_room_reason(self, unit: int, needed: int, free: Ints) -> str:
        return f"a copy needs {format_bytes(needed)}, and no two ranks have that free"

    def shifts(self, overload: Overload) -> list[Split]:
        """One more copy, or one fewer."""
        if overload.split.sharding_type not in (ShardingType.TABLE_WISE, self.sharding_type):
            return []
        shards, shard = overload.split.shards, overload.split.shards[overload.at]
        more = ([*shards, shard._replace(rank=rank)] for rank in overload.targets(shard.rows))
        fewer = [other for other in shards if other is not shard]
        return [self.joined(copies) for copies in (*more, fewer) if copies]

    def _price(self, unit: int, counts: Ints, classes: Ints) -> tuple[Floats, Floats, Ints]:
        """[count, class]: the time, gather and bytes of one copy."""
        cost, table = self.space.cost, self.space.table[unit]
        samples = -(-cost.batch_size // counts[:, None])
        part = samples / cost.batch_size
        copy, batch = self._copy[:, unit, classes], self._batch[:, unit, classes]
        time_us, gather_us = copy[:, None] + part * batch[:, None]
        buffers = cost.buffer_bytes(table, cost.dim[table], samples)
        return time_us, gather_us, self._weights[unit, classes] + buffers

    def _taken(self, unit: int, counts: Ints, group: np.intp) -> Bools:
        """[count, 1]: whether the group's kernels take the output of one copy."""
        cost, table = self.space.cost, self.space.table[unit]
        rows = cost.output_rows(table, -(-cost.batch_size // counts[:, None]))
        return np.asarray(rows * cost.dim[table] <= self.space.max_count[group])

    def _read(self, unit: int, copies: dict[int, int], values: Floats) -> Option:
        ranks = [rank for rank, variable in copies.items() if values[variable] > 0.5]
        return self.space.options(unit, [self._split(unit, ranks)])[0]

    def _split(self, unit: int, ranks: Sequence[int]) -> Split:
        cost, table = self.space.cost, self.space.table[unit]
        rows, dim = cost.rows.item(table), cost.dim.item(table)
        return Split(
            self.sharding_type, tuple(GlobalShard(rank, 0, rows, 0, dim) for rank in sorted(ranks))
        )
