"""Row-wise sharding: ranges of rows on several ranks, in any groups."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from shardplan._cost import Bools, Floats, GlobalShard, Ints, Option, RunningCost, Split
from shardplan._schema import SHARD_ALIGNMENT, DeviceGroup, Module, ShardingType, Table
from shardplan._sharding import base, obstacles
from shardplan._sharding.base import Cutting, Headroom, Overload, Permits, Recut, RelaxedWork, Way
from shardplan._sharding.row_curve import Ends, RowCurve
from shardplan._sharding.row_recut import CutTable, move_boundaries
from shardplan._space.milp import Formulation, Selector
from shardplan._space.space import Space

# The integer program counts single rows, and a shard's rounding, in tables up to this size.
_MOST_COUNTED_ROWS = 512
# One `recut` takes no more tables once it has this many shards.
_MOST_RECUT_SHARDS = 2000
# A shift moves this many bytes more than the excess, as rounding and buffers may grow with a cut,
_SPARE_BYTES = 256
# and this many times the excess time, as rows are not all equally busy.
_SPARE_TIME = 1.1


class RowWise(Cutting):
    """The sharding type that cuts a table's rows. Ids are routed, and outputs are partial."""

    sharding_type = ShardingType.ROW_WISE
    layout = "partial"
    spans_groups = True
    fills_gaps = True

    @staticmethod
    def cover_fault(table: Table, shards: Sequence[GlobalShard]) -> str | None:
        spans = ((shard.row, shard.rows) for shard in shards)
        fault = base.columns_fault(table, shards)
        return fault or base.tiling_fault(spans, table.num_embeddings, "rows")

    @classmethod
    def stock_table_fault(cls, module: Module, table: Table, group: DeviceGroup) -> str | None:
        if module.pooled and table.pooling == "MEAN":
            return "TorchRec adds up the means of row-wise shards"
        return None

    @staticmethod
    def stock_shards_fault(shards: Sequence[GlobalShard]) -> str | None:
        if any(a.rank >= b.rank for a, b in pairwise(shards)):
            return "TorchRec needs row-wise shards on rising ranks, one on each"
        return None

    def find_obstacles(self) -> list[obstacles.Obstacle]:
        space = self.space
        one_row = obstacles.in_every_group(space, space.cost.rows == 1)
        held = space.group_reach[space.unit] @ space.max_count.astype(np.float64)
        return [
            obstacles.full_width_refused(space),
            obstacles.full_output_too_large(space),
            obstacles.colocated(space),
            obstacles.Obstacle(one_row, lambda *_: "the table has one row"),
            obstacles.one_rank(space, in_all_groups=not space.stock),
            obstacles.Obstacle(
                obstacles.in_every_group(space, space.cost.rows > held),
                obstacles.too_many_rows(space).reason,
            ),
        ]

    def __init__(self, space: Space, permits: Permits) -> None:
        super().__init__(space, permits)
        cost, table, segments = space.cost, space.table, space.cost.segments
        # The second rank must also be in a group where the type is possible.
        groups = self.possible[table]
        reach = np.where(groups, space.group_reach, 0)
        groups &= (reach if space.stock else reach.sum(axis=1, keepdims=True)) > 1
        self.allowed = groups[:, space.class_group] & space.reaches
        #: [unit]: whether it may not be table-wise, so that one shard is not enough.
        self._forced = np.asarray(~permits[ShardingType.TABLE_WISE][table].all(1, where=groups))
        #: [TIME or GATHER, table or segment, class]
        self._shard, self._segment = cost.partial_terms(space.class_site)
        alignment = cost.alignment[space.class_site]
        self._row_bytes = cost.row_bytes(table[:, None], cost.dim[table, None], alignment)
        self._buffer = cost.buffer_bytes(table, cost.dim[table], cost.batch_size)
        self._segments = np.flatnonzero(groups.any(axis=1)[space.unit[segments.table]])
        self._curves: dict[int, RowCurve] = {}

    def curve(self, unit: int) -> RowCurve:
        if unit not in self._curves:
            table, segments = self.space.table[unit], self.space.cost.segments
            span = slice(*segments.first[table : table + 2])
            self._curves[unit] = RowCurve(segments.rows[span], self._segment[:, span])
        return self._curves[unit]

    def split(self, unit: int, ends: Ends) -> Split:
        dim = self.space.cost.dim.item(self.space.table[unit])
        starts = [0, *(end for _, end in ends)]
        shards = (
            GlobalShard(r, at, end - at, 0, dim) for (r, end), at in zip(ends, starts, strict=False)
        )
        return Split(self.sharding_type, tuple(shard for shard in shards if shard.rows))

    def relax(self, limit_us: Floats) -> list[Way]:
        """The relaxed way in which each segment goes to any class, and pays for the part of a full
        shard that it fills."""
        space, cost, segments = self.space, self.space.cost, self.space.cost.segments
        shard = self._shard[:, space.table]
        time_left = limit_us - shard[0]
        bytes_left = space.class_most_room - self._buffer[:, None]
        possible = self.allowed & (time_left >= 0) & (bytes_left >= self._row_bytes)
        time_left, rows = np.maximum(time_left, 1e-9), cost.rows[space.table, None]
        by_load = np.add.reduceat(self._segment[0], segments.first[:-1])[space.table] / time_left
        by_rows = np.maximum(1, rows * self._row_bytes / np.maximum(bytes_left, 1))
        by_rows = np.maximum(by_rows, rows / space.class_max_count)
        fewest = np.where(possible, np.maximum(by_load, by_rows), np.inf).min(axis=1)
        # Either measure of a shard's fullness is valid. Rows are the tighter for a cold tail.
        even = (np.diff(segments.first) == 1)[space.table]
        use_load = (by_load > by_rows) & (even | (fewest > 1))[:, None]
        # A table that would fit in one shard, and must have two, pays for the second apart.
        second = self._forced & (fewest < 2)
        use_load[second], by_rows[second] = False, 1

        at = self._segments
        unit, count = space.unit[segments.table[at]], segments.rows[at, None]
        work = self._segment[:, at]
        fills = np.where(
            use_load[unit], work[0] / time_left[unit], by_rows[unit] * count / rows[unit]
        )
        time_us, gather_us = work + fills * shard[:, unit]
        size = count * self._row_bytes[unit] + fills * self._buffer[unit, None]
        forced = np.flatnonzero(self._forced & self.allowed.any(axis=1))
        extra = second[forced, None] * np.ones(len(space.class_size))
        extra_time, extra_gather = extra * shard[:, forced]
        extra_size = extra * self._buffer[forced, None]
        return [
            [
                RelaxedWork(unit, time_us, size, gather_us, possible[unit], full_outputs=fills),
                RelaxedWork(forced, extra_time, extra_size, extra_gather, possible[forced]),
            ]
        ]

    def propose(self, unit: int, room: Headroom) -> list[Split]:
        space, curve = self.space, self.curve(unit)
        shard = self._shard[:, space.table[unit]]
        time_us = room.time_us - shard[0, space.rank_class]
        most_rows = self._most_rows(unit, room.bytes)
        usable = self.allowed[unit, space.rank_class] & (time_us >= 0) & (most_rows > 0)
        usable &= room.elements(space.calls[unit]) >= space.elements[unit]
        time_price, byte_price = room.prices
        shard_price = shard[1] + shard[0] * time_price + self._buffer[unit] * byte_price
        prices = curve.prices(time_price, byte_price * self._row_bytes[unit])
        group_of = space.cost.ranks.group
        sets = [usable & (group_of == g) for g in np.unique(group_of)] if space.stock else [usable]
        found = []
        for members in sets:
            ranks = np.flatnonzero(members)
            if len(ranks) < 2 or most_rows[ranks].sum() < curve.rows:
                continue
            classes = space.rank_class[ranks]
            fill = partial(curve.fill, ranks, classes, time_us[ranks], most_rows[ranks])
            routes = [[curve.rows]]
            if len(curve.edges) > 2 and not space.stock:
                routes += curve.routes(prices, np.unique(classes), space.class_group)
            for stops in routes:
                ends = fill(prices, shard_price, stops)
                if ends and len(ends) == 1 and (room.insist or self._forced[unit]):
                    ends = fill(prices, shard_price, [curve.middle(), curve.rows])
                    ends = ends or fill(prices, shard_price, [curve.rows - 1, curve.rows])
                if ends and space.stock:
                    ends = curve.fill_in_order(
                        ends, ranks, classes, time_us[ranks], most_rows[ranks]
                    )
                if ends and len(ends) > 1:
                    found.append(self.split(unit, ends))
        return found

    def _most_rows(self, unit: int, free: Ints) -> Ints:
        """[rank]: the longest shard that its kernel takes, and that fits in its free bytes."""
        free = (free - self._buffer[unit]) // SHARD_ALIGNMENT * SHARD_ALIGNMENT
        rows = free // self._row_bytes[unit, self.space.rank_class]
        return np.asarray(np.minimum(rows, self.space.cost.ranks.max_count))

    def even(self, unit: int, ranks: Sequence[int], free: Ints) -> Split | None:
        """A cut into shards of equal load, which have equal rows unless the table has an
        `access_cdf`."""
        curve = self.curve(unit)
        most = self._most_rows(unit, free).clip(0, curve.rows).tolist()
        ranks = list(dict.fromkeys(ranks))
        if not self.space.stock:
            ranks.sort(key=most.__getitem__)
        ends = curve.fill_evenly([(rank, most[rank]) for rank in ranks if most[rank]])
        return self.split(unit, ends) if ends and len(ends) > 1 else None

    def recut(
        self, splits: Mapping[int, Split], tally: RunningCost, may_be_whole: Bools, attempt: int
    ) -> Recut:
        """Moves the boundaries between shards, by an LP. A boundary stays in one segment: that
        after it, or on odd attempts that before it."""
        tables, count = {}, 0
        for unit, split in splits.items():
            if count < _MOST_RECUT_SHARDS:
                ends = [(shard.rank, shard.row + shard.rows) for shard in split.shards]
                tables[unit] = CutTable(ends, self.curve(unit), self._row_bytes[unit].tolist())
                count += len(ends)
        moved = {}
        for unit, ends in move_boundaries(self.space, tally, tables, attempt % 2 == 0).items():
            if not self._kernels_take(split := self.split(unit, ends)):
                continue
            moved[unit] = split
            rank, (first_rank, _), (_, rows) = split.shards[0].rank, ends[0], ends[-1]
            if len(split.shards) == 1 and not may_be_whole[unit, self.space.rank_class[rank]]:
                # It must keep a second shard, so one row stays behind.
                if rank == first_rank:
                    moved[unit] = self.split(unit, [(rank, rows - 1), ends[-1]])
                else:
                    moved[unit] = self.split(unit, [(first_rank, 1), (rank, rows)])
        return Recut(moved, any(len(table.curve.counts) > 1 for table in tables.values()))

    def no_room_reason(self, unit: int, needed: int, free: Ints) -> str:
        if len(free) == 1:
            return "the group has one rank for it, so its rows would have to span groups"
        return super().no_room_reason(unit, needed, free)

    def shifts(self, overload: Overload) -> list[Split]:
        """Splits in which half of the shard's rows, or just the excess, go to another rank or to a
        neighbour."""
        unit, (sharding_type, shards), at, time_us, excess_us, excess_bytes, targets = overload
        if sharding_type not in (ShardingType.TABLE_WISE, self.sharding_type):
            return []
        shard = shards[at]
        counts = [shard.rows // 2, int(shard.rows * _SPARE_TIME * excess_us / (time_us + 1e-30))]
        if excess_bytes > 0:
            row_bytes = self._row_bytes.item(unit, self.space.rank_class[shard.rank])
            counts.insert(1, (excess_bytes + _SPARE_BYTES) // row_bytes)
        counts = [count for count in counts if 0 < count < shard.rows]
        beside = [p.rank for p in shards[max(at - 1, 0) : at + 2] if p.rank != shard.rank]
        changes = [[shard._replace(rank=rank)] for rank in beside] if counts else []
        for count in counts:
            for rank in (*targets(count), *beside):
                if at and shards[at - 1].rank == rank:  # It takes the first rows, to join them.
                    changes.append(_cut(shard._replace(rank=rank), shard.rows - count, shard.rank))
                else:
                    changes.append(_cut(shard, count, rank))
        return [self.joined([*shards[:at], *new, *shards[at + 1 :]]) for new in changes]

    def halves(self, shard: GlobalShard) -> list[GlobalShard]:
        return _cut(shard, shard.rows // 2, shard.rank) if shard.rows > 1 else []

    def joined(self, shards: Iterable[GlobalShard]) -> Split:
        """The split of these shards, in which ranges of rows that meet on one rank become one
        shard."""
        merged: list[GlobalShard] = []
        for shard in base.by_offset(shards):
            if merged and merged[-1].rank == shard.rank:
                merged[-1] = merged[-1]._replace(rows=merged[-1].rows + shard.rows)
            else:
                merged.append(shard)
        return super().joined(merged)

    def formulate(self, program: Formulation, unit: int) -> None:
        """Adds the unit's row-wise cuts to the integer program. Each rank takes any part of each
        segment, which is more than ranges of rows can."""
        space, curve = self.space, self.curve(unit)
        shard = self._shard[:, space.table[unit]]
        quick = shard[0] + space.call_us[unit] <= program.max_makespan_us
        usable: Bools = (self.allowed[unit] & quick)[space.rank_class] & space.eligible(unit)
        usable &= space.room >= self._buffer[unit] + self._row_bytes[unit, space.rank_class]
        if usable.sum() < 2:
            return
        chosen, used, taken = program.variable(integer=True), [], {}
        for rank in np.flatnonzero(usable).tolist():
            rank_class, holds = space.rank_class[rank], program.variable(integer=True)
            program.use(holds, rank, shard[0, rank_class], self._buffer[unit], shard[1, rank_class])
            program.needs_call(holds, rank, space.calls[unit])
            program.fills_call(holds, rank, space.calls[unit], space.elements[unit])
            used.append(holds)
            taken[rank] = self._take(program, unit, rank, holds)
        program.row({chosen: -2, **dict.fromkeys(used, 1)}, low=0)
        for parts in zip(*taken.values(), strict=True):
            program.row({chosen: -1, **dict.fromkeys(parts, 1)}, 0, 0)
        program.selectors[unit].append(Selector(chosen, partial(self._read, unit, curve, taken)))

    def _take(self, program: Formulation, unit: int, rank: int, holds: int) -> list[int]:
        """A variable for the part of each segment that a rank has."""
        curve, rank_class = self.curve(unit), self.space.rank_class[rank]
        counted, row_bytes = (
            curve.rows <= _MOST_COUNTED_ROWS,
            self._row_bytes.item(unit, rank_class),
        )
        rows = {}
        for count, (time_us, gather_us) in zip(
            curve.counts, curve.work[:, :, rank_class].T, strict=True
        ):
            part = program.variable()
            program.use(part, rank, time_us, 0 if counted else count * row_bytes, gather_us)
            program.row({part: 1, holds: -1}, high=0)
            rows[part] = float(count)
        if curve.rows > (most := self.space.class_max_count[rank_class]):
            program.row(
                {part: count / curve.rows for part, count in rows.items()}, high=most / curve.rows
            )
        if counted:
            whole = program.variable(0, curve.rows, integer=True)
            most = -(-curve.rows * row_bytes // SHARD_ALIGNMENT)
            aligned = program.variable(0, most, integer=True)
            program.row({whole: -1, **rows}, 0, 0)
            program.row({whole: 1, holds: -1}, low=0)
            program.row({whole: row_bytes, aligned: -SHARD_ALIGNMENT}, high=0)
            program.use(aligned, rank, 0, SHARD_ALIGNMENT, 0)
        return list(rows)

    def _read(
        self, unit: int, curve: RowCurve, taken: dict[int, list[int]], values: Floats
    ) -> Option | None:
        """One range for each rank, ordered by where in the table its parts were."""
        ranks = np.array(list(taken))
        rows = values[np.array(list(taken.values()))] * curve.counts
        totals = rows.sum(axis=1)
        centres = (rows * np.arange(rows.shape[1])).sum(axis=1) / np.maximum(totals, 1e-9)
        order: Ints = np.argsort(0 * ranks if self.space.stock else centres, kind="stable")
        stops = np.minimum(np.rint(np.cumsum(totals[order])), curve.rows).astype(np.int64)
        stops[totals[order].nonzero()[0][-1] :] = curve.rows
        split = self.split(unit, list(zip(ranks[order].tolist(), stops.tolist(), strict=True)))
        groups = {self.space.cost.ranks.group[shard.rank] for shard in split.shards}
        if len(split.shards) < 2 or (self.space.stock and len(groups) > 1):
            return None
        return self.space.options(unit, [split])[0] if self._kernels_take(split) else None

    def _kernels_take(self, split: Split) -> bool:
        """Whether the shards stay within their kernels' rows, which a solver's rounding may not."""
        most, rows = self.space.cost.ranks.max_count, Counter[int]()
        for shard in split.shards:
            rows[shard.rank] += shard.rows
        return all(count <= most.item(rank) for rank, count in rows.items())


def _cut(shard: GlobalShard, rows: int, target: int) -> list[GlobalShard]:
    """The shard in two, with its last `rows` rows on the rank `target`."""
    stay = shard.rows - rows
    return [shard._replace(rows=stay), shard._replace(rank=target, row=shard.row + stay, rows=rows)]
