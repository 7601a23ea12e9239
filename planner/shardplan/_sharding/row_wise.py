"""Ranges of rows on several ranks, in any groups. Ids are routed, and results are partial."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from shardplan._cost import Bools, Floats, GlobalShard, Ints, Split
from shardplan._schema import SHARD_ALIGNMENT, ShardingType, Table
from shardplan._sharding.base import Cutting, columns_fault, tiling_fault
from shardplan._sharding.row_curve import Curve
from shardplan._space.milp import Choice, Formulation
from shardplan._space.space import Option, Part, Room, Space, Way

# The integer program counts single rows, and a shard's rounding, in tables up to this size.
_MOST_COUNTED_ROWS = 512

#: (rank, the row after its last) of each shard
Ends = list[tuple[int, int]]


class RowWise(Cutting):
    kind = ShardingType.ROW_WISE
    layout = "partial"
    spans_groups = True

    @staticmethod
    def cover_fault(table: Table, pieces: Sequence[GlobalShard]) -> str | None:
        spans = ((piece.row, piece.rows) for piece in pieces)
        return columns_fault(table, pieces) or tiling_fault(spans, table.num_embeddings, "rows")

    @staticmethod
    def stock_fault(pieces: Sequence[GlobalShard]) -> str | None:
        if any(a.rank >= b.rank for a, b in pairwise(pieces)):
            return "TorchRec needs row-wise shards on rising ranks, one on each"
        return None

    def __init__(self, space: Space) -> None:
        self.space = space
        cost, table, segments = space.cost, space.table, space.cost.segments
        groups = space.may_cut(self.kind) & space.full_width[table] & (cost.rows[table, None] > 1)
        reach = space.group_reach * groups
        groups &= (reach if space.stock else reach.sum(axis=1, keepdims=True)) > 1
        self.allowed = groups[:, space.pool_group] & space.reaches
        #: [unit]: whether it has no table-wise form, so that one shard is not enough.
        self._forced = np.asarray(~space.permits[table, :, 0].all(axis=1, where=groups))
        #: [TIME or GATHER, table or segment, pool]
        self._shard, self._segment = cost.partial_terms(space.pool_site)
        alignment = cost.alignment[space.pool_site]
        self._row_bytes = cost.row_bytes(table[:, None], cost.dim[table, None], alignment)
        self._buffer = cost.buffer_bytes(table, cost.dim[table], cost.batch_size)
        self._segments = np.flatnonzero(groups.any(axis=1)[space.unit[segments.table]])
        self._curves: dict[int, Curve] = {}

    def curve(self, unit: int) -> Curve:
        if unit not in self._curves:
            table, segments = self.space.table[unit], self.space.cost.segments
            span = slice(*segments.first[table : table + 2])
            self._curves[unit] = Curve(segments.rows[span], self._segment[:, span])
        return self._curves[unit]

    def row_bytes(self, unit: int, rank: int) -> int:
        return int(self._row_bytes[unit, self.space.pool[rank]])

    def split(self, unit: int, ends: Ends) -> Split:
        dim = self.space.cost.dim.item(self.space.table[unit])
        starts = [0, *(end for _, end in ends)]
        pieces = (
            GlobalShard(r, at, end - at, 0, dim) for (r, end), at in zip(ends, starts, strict=False)
        )
        return Split(self.kind, tuple(piece for piece in pieces if piece.rows))

    def relax(self, limit_us: Floats) -> list[Way]:
        """Each segment goes to any pool, and pays for the part of a full shard that it fills."""
        space, cost, segments = self.space, self.space.cost, self.space.cost.segments
        shard = self._shard[:, space.table]
        time_left = limit_us - shard[0]
        bytes_left = space.pool_most_room - self._buffer[:, None]
        possible = self.allowed & (time_left >= 0) & (bytes_left >= self._row_bytes)
        time_left, rows = np.maximum(time_left, 1e-9), cost.rows[space.table, None]
        by_load = np.add.reduceat(self._segment[0], segments.first[:-1])[space.table] / time_left
        by_rows = np.maximum(1, rows * self._row_bytes / np.maximum(bytes_left, 1))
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
        extra = second[forced, None] * np.ones(len(space.pool_size))
        extra_time, extra_gather = extra * shard[:, forced]
        extra_size = extra * self._buffer[forced, None]
        return [
            [
                Part(unit, time_us, size, gather_us, possible[unit]),
                Part(forced, extra_time, extra_size, extra_gather, possible[forced]),
            ]
        ]

    def propose(self, unit: int, room: Room) -> list[Split]:
        space, curve = self.space, self.curve(unit)
        shard = self._shard[:, space.table[unit]]
        time_us = room.time_us - shard[0, space.pool]
        free = (room.bytes - self._buffer[unit]) // SHARD_ALIGNMENT * SHARD_ALIGNMENT
        most_rows = free // self._row_bytes[unit, space.pool]
        usable = self.allowed[unit, space.pool] & (time_us >= 0) & (most_rows > 0)
        shard_price = shard[1] + shard[0] * room.time_price + self._buffer[unit] * room.byte_price
        prices = curve.prices(room.time_price, room.byte_price * self._row_bytes[unit])
        group_of = space.cost.ranks.group
        sets = [usable & (group_of == g) for g in np.unique(group_of)] if space.stock else [usable]
        found = []
        for members in sets:
            ranks = np.flatnonzero(members)
            if len(ranks) < 2 or most_rows[ranks].sum() < curve.rows:
                continue
            pools = space.pool[ranks]
            fill = partial(curve.fill, ranks, pools, time_us[ranks], most_rows[ranks])
            routes = [[curve.rows]]
            if len(curve.edges) > 2 and not space.stock:
                routes += curve.routes(prices, np.unique(pools), space.pool_group)
            for stops in routes:
                ends = fill(prices, shard_price, stops)
                if ends and len(ends) == 1 and (room.insist or self._forced[unit]):
                    ends = fill(prices, shard_price, [curve.middle(), curve.rows])
                    ends = ends or fill(prices, shard_price, [curve.rows - 1, curve.rows])
                if ends and space.stock:
                    ends = curve.fill_in_order(ends, ranks, pools, time_us[ranks], most_rows[ranks])
                if ends and len(ends) > 1:
                    found.append(self.split(unit, ends))
        return found

    def formulate(self, program: Formulation, unit: int) -> None:
        """Each rank takes any part of each segment, which is more than ranges of rows can."""
        space, curve = self.space, self.curve(unit)
        shard = self._shard[:, space.table[unit]]
        quick = shard[0] + space.call_us[unit] <= program.level_us
        usable: Bools = (self.allowed[unit] & quick)[space.pool] & space.eligible(unit)
        usable &= space.room >= self._buffer[unit] + self._row_bytes[unit, space.pool]
        if usable.sum() < 2:
            return
        chosen, used, taken = program.variable(integer=True), [], {}
        for rank in np.flatnonzero(usable).tolist():
            pool, holds = space.pool[rank], program.variable(integer=True)
            program.use(holds, rank, shard[0, pool], self._buffer[unit], shard[1, pool])
            program.needs_call(holds, rank, space.calls[unit])
            used.append(holds)
            taken[rank] = self._take(program, unit, rank, holds)
        program.row({chosen: -2, **dict.fromkeys(used, 1)}, low=0)
        for parts in zip(*taken.values(), strict=True):
            program.row({chosen: -1, **dict.fromkeys(parts, 1)}, 0, 0)
        program.choices[unit].append(Choice(chosen, partial(self._read, unit, curve, taken)))

    def _take(self, program: Formulation, unit: int, rank: int, holds: int) -> list[int]:
        """A variable for the part of each segment that a rank has."""
        curve, pool = self.curve(unit), self.space.pool[rank]
        counted, row_bytes = curve.rows <= _MOST_COUNTED_ROWS, self.row_bytes(unit, rank)
        rows = {}
        for count, (time_us, gather_us) in zip(curve.counts, curve.work[:, :, pool].T, strict=True):
            part = program.variable()
            program.use(part, rank, time_us, 0 if counted else count * row_bytes, gather_us)
            program.row({part: 1, holds: -1}, high=0)
            rows[part] = float(count)
        if counted:
            whole = program.variable(0, curve.rows, integer=True)
            blocks = program.variable(
                0, -(-curve.rows * row_bytes // SHARD_ALIGNMENT), integer=True
            )
            program.row({whole: -1, **rows}, 0, 0)
            program.row({whole: 1, holds: -1}, low=0)
            program.row({whole: row_bytes, blocks: -SHARD_ALIGNMENT}, high=0)
            program.use(blocks, rank, 0, SHARD_ALIGNMENT, 0)
        return list(rows)

    def _read(
        self, unit: int, curve: Curve, taken: dict[int, list[int]], values: Floats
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
        groups = {self.space.cost.ranks.group[piece.rank] for piece in split.shards}
        if len(split.shards) < 2 or (self.space.stock and len(groups) > 1):
            return None
        return self.space.options(unit, [split])[0]
