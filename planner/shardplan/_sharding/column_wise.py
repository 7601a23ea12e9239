"""Ranges of columns on the ranks of one group. Every shard reads all the ids."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from shardplan._cost import COLUMNS, Floats, GlobalShard, Ints, Split
from shardplan._schema import ShardingType, Table
from shardplan._sharding.base import Cutting, rows_fault, tiling_fault
from shardplan._space.milp import Choice, Formulation
from shardplan._space.space import Option, Part, Room, Space, Way

#: (rank, width in steps) of each shard
_Cuts = list[tuple[int, int]]
#: A rank, its time and bytes left, and the time there of a shard and of a step.
_Offer = tuple[int, float, int, float, float]
#: The integer program's variable for each (rank, width in steps). Where widths are not told apart,
#: width 1 counts a rank's steps and width 0 its shards.
_Counts = dict[tuple[int, int], int]
# The integer program has a variable for each width of a table that has at most this many.
_MOST_LISTED = 8
# Beyond this many groups they share one looser way, or the relaxation would grow as their square.
_MOST_GROUPS = 4


class ColumnWise(Cutting):
    """Widths are counted in steps, the least that the kernels let a shard have."""

    kind = ShardingType.COLUMN_WISE
    layout = "shard_columns"

    @staticmethod
    def cover_fault(table: Table, pieces: Sequence[GlobalShard]) -> str | None:
        spans = ((piece.column, piece.columns) for piece in pieces)
        return rows_fault(table, pieces) or tiling_fault(spans, table.embedding_dim, "columns")

    @staticmethod
    def stock_fault(pieces: Sequence[GlobalShard]) -> str | None:
        if len({piece.columns for piece in pieces}) > 1:
            return "TorchRec needs column-wise shards of one width"
        return None

    def __init__(self, space: Space) -> None:
        self.space = space
        cost, table = space.cost, space.table
        self._most = np.where(space.may_cut(self.kind), space.most_steps[table], 0)
        self.allowed = (self._most > 0)[:, space.pool_group] & space.reaches
        self._step = space.step[table]
        self._steps = cost.dim[table] // self._step
        fixed, per_shard, per_column = cost.whole_terms(table, space.pool_site, COLUMNS)
        #: [TIME or GATHER, unit, pool]
        self._shard, self._per_step = fixed + per_shard, per_column * self._step[:, None]
        #: [unit]: buffers, for each shard and for each step.
        self._buffer = cost.buffer_bytes(table, 0 * table, cost.batch_size)
        self._step_buffer = cost.buffer_bytes(table, self._step, cost.batch_size)
        self._step_buffer -= self._buffer
        word = np.maximum(
            cost.alignment[space.pool_site], (self._step * cost.bits[table] // 8)[:, None]
        )
        self._packed_bytes = cost.rows[table] * (cost.dim[table] * cost.bits[table] // 8)
        #: [unit, pool]: every shard's weights are a multiple of this.
        self.lump_bytes = cost.rows[table, None] * word.astype(np.float64)

    def relax(self, limit_us: Floats) -> list[Way]:
        """A fractional number of the widest possible shards, in one pool.

        What a whole number of shards adds to that, and what padding adds, goes to whichever of
        the group's pools is cheapest for it.
        """
        space, cost, table = self.space, self.space.cost, self.space.table
        rows = cost.rows[table].astype(np.float64)[:, None]
        shard_bytes = rows * cost.scale_bias[table, None] + self._buffer[:, None]
        packed_step = (self._step * cost.bits[table] // 8)[:, None]
        step_bytes = rows * packed_step + self._step_buffer[:, None]
        by_time = (limit_us - self._shard[0]) / np.maximum(self._per_step[0], 1e-30)
        widest = np.floor(np.minimum(by_time, self._widest_by_bytes) + 1e-9)
        widest = np.minimum(widest, self._most[:, space.pool_group]) * self.allowed
        group_room = np.bincount(space.pool_group, space.pool_room)[space.pool_group]
        widest *= self._steps[:, None] * step_bytes <= group_room
        ways = []
        groups = np.flatnonzero(self._most.any(axis=0))
        if len(groups) > _MOST_GROUPS:
            count = self._steps[:, None] / np.maximum(widest, 1)
            time_us, gather_us = count * self._shard + self._steps[:, None] * self._per_step
            size = count * shard_bytes + self._steps[:, None] * step_bytes
            return [[Part(np.arange(len(table)), time_us, size, gather_us, widest >= 1)]]
        for group in groups:
            units = np.flatnonzero(self._most[:, group])
            inside = space.pool_group == group
            possible = (widest[units] >= 1) & inside
            steps = self._steps[units, None]
            count = steps / np.maximum(1, widest[units][:, inside].max(axis=1, keepdims=True))
            whole_count = np.ceil(count - 1e-9)
            shard, zero = self._shard[:, units], np.zeros(possible.shape)
            time_us, gather_us = count * shard + steps * self._per_step[:, units]
            size = zero + count * shard_bytes[units] + steps * step_bytes[units]
            more = np.maximum(whole_count - count, 0)
            extra_time, extra_gather = more * shard
            padding = zero + rows[units] * self._padding(units, whole_count, inside.argmax())
            extra = zero + more * shard_bytes[units]
            # Lumps are counted in the weights alone.
            lump, scale_bias = (
                self.lump_bytes[units],
                rows[units] * cost.scale_bias[table[units], None],
            )
            packed = count * scale_bias + steps * rows[units] * packed_step[units]
            ways.append(
                [
                    Part(units, time_us, size, gather_us, possible, lumps=(lump, packed / lump)),
                    Part(
                        units,
                        extra_time,
                        extra,
                        extra_gather,
                        possible,
                        lumps=(lump, more * scale_bias / lump),
                    ),
                    Part(units, zero, padding, zero, possible, lumps=(lump, padding / lump)),
                ]
            )
        return ways

    @cached_property
    def _widest_by_bytes(self) -> Floats:
        """[unit, pool]: no shard of more steps fits on any of the pool's ranks."""
        space, cost, table = self.space, self.space.cost, self.space.table
        rows, alignment = cost.rows[table, None].astype(np.float64), cost.alignment[space.pool_site]
        word, scale_bias = (
            (self._step * cost.bits[table] // 8)[:, None],
            cost.scale_bias[table, None],
        )
        room, step_buffer = space.pool_most_room - self._buffer[:, None], self._step_buffer[:, None]
        unpadded = np.floor((room - rows * scale_bias) / (rows * word + step_buffer) + 1e-9)
        # With padding, such a row is this long. It fits with fewer buffers, or is a lump shorter.
        length = np.ceil((unpadded * word + scale_bias) / alignment) * alignment
        as_long = (room - rows * length) / np.maximum(step_buffer, 1e-9)
        shorter = (length - alignment - scale_bias) / word
        return np.asarray(np.minimum(unpadded, np.maximum(as_long, shorter)))

    def _padding(self, units: Ints, count: Floats, pool: np.intp) -> Floats:
        """The least padding in one row of `count` shards. More shards only make the row longer."""
        cost, table = self.space.cost, self.space.table[units, None]
        packed = cost.dim[table] * cost.bits[table] // 8 + count * cost.scale_bias[table]
        return np.asarray(-packed % cost.alignment[self.space.pool_site[pool]])

    def propose(self, unit: int, room: Room) -> list[Split]:
        space, steps = self.space, self._steps.item(unit)
        pooled = space.cost.pooled[space.table[unit]]
        time_us = room.time_us if pooled else room.time_after_call_us
        found: list[_Cuts | None] = []
        free = np.bincount(space.cost.ranks.group, room.bytes.clip(min=0))
        for group in np.flatnonzero(self._most[unit] * (free >= self._packed_bytes[unit])).tolist():
            ranks = np.flatnonzero((space.cost.ranks.group == group) & (time_us >= 0))
            if not len(ranks):
                continue
            sizes = self._sizes(unit, group, space.pool[ranks[0]])
            offers = self._by_price(unit, ranks, time_us, room, sizes)
            deal = partial(_deal, steps, offers, sizes.tolist())
            widest = deal(range(1, len(sizes) + 1), even=False)
            if widest is None:
                continue
            # Even shards read better, and so win a tie. Wide ones may need less padding.
            for count in range(len(widest), steps + 1 if space.stock else len(widest) + 1):
                if space.stock and steps % count:
                    continue
                found.append(deal([-(-steps // count)], even=True))
                if found[-1]:
                    break
            if not space.stock:
                snug = self._snug_widths(unit, group, space.pool[ranks[0]])
                found += [deal(snug, even=False) if snug else None, widest]
        return [self._split(unit, cuts) for cuts in found if cuts]

    def _snug_widths(self, unit: int, group: int, pool: int) -> range:
        """The widths whose rows need no padding, where others do."""
        cost, table = self.space.cost, self.space.table[unit]
        step_bytes = self._step.item(unit) * cost.bits.item(table) // 8
        period = cost.alignment.item(self.space.pool_site[pool]) // step_bytes
        first = period - cost.scale_bias.item(table) // step_bytes
        return range(first, self._most[unit, group] + 1, period) if period > 1 else range(0)

    def _sizes(self, unit: int, group: int, pool: int) -> Ints:
        """The bytes of a shard of 1, 2, 3... steps."""
        cost, table = self.space.cost, self.space.table[unit]
        steps = np.arange(1, self._most[unit, group] + 1)
        alignment = cost.alignment[self.space.pool_site[pool]]
        weights = cost.weight_bytes(table, cost.rows[table], steps * self._step[unit], alignment)
        return np.asarray(weights + self._buffer[unit] + steps * self._step_buffer[unit])

    def _by_price(
        self, unit: int, ranks: Ints, time_us: Floats, room: Room, sizes: Ints
    ) -> list[_Offer]:
        """The ranks that can take a shard, by the price of a step in their widest one."""
        pools = self.space.pool[ranks]
        shard, per_step = self._shard[:, unit, pools], self._per_step[:, unit, pools]
        widest = np.minimum(
            np.floor((time_us[ranks] - shard[0]) / np.maximum(per_step[0], 1e-30)),
            np.searchsorted(sizes, room.bytes[ranks], side="right"),
        )
        steps = np.maximum(widest, 1).astype(np.int64)
        time, gather = shard + steps * per_step
        price = gather + time * room.time_price[pools] + sizes[steps - 1] * room.byte_price[pools]
        order = np.lexsort((-time_us[ranks], price / steps))
        order = order[widest[order] >= 1]
        columns = ranks, time_us[ranks], room.bytes[ranks], shard[0], np.maximum(per_step[0], 1e-30)
        return list(zip(*(column[order].tolist() for column in columns), strict=True))

    def formulate(self, program: Formulation, unit: int) -> None:
        space = self.space
        for group in np.flatnonzero(self._most[unit]):
            chosen = program.variable(integer=True)
            counts: _Counts = {}
            # A sequence shard's width also decides its kernel call.
            listed = _MOST_LISTED * (1 if space.cost.pooled[space.table[unit]] else 2)
            on_rank = self._by_width if self._most[unit, group] <= listed else self._in_all
            for rank in np.flatnonzero((space.cost.ranks.group == group) & space.eligible(unit)):
                counts |= on_rank(program, unit, int(rank))
            steps = {count: width for (_, width), count in counts.items() if width}
            program.row({chosen: -self._steps.item(unit), **steps}, 0, 0)
            program.choices[unit].append(Choice(chosen, partial(self._read, unit, counts)))

    def _by_width(self, program: Formulation, unit: int, rank: int) -> _Counts:
        """How many shards of each width a rank has."""
        space, pool, counts = self.space, self.space.pool[rank], {}
        sizes = self._sizes(unit, space.pool_group[pool], pool)
        widths = np.arange(1, len(sizes) + 1)
        calls = space.cost.calls(space.table[unit] + 0 * widths, widths * self._step[unit])
        at = slice(None), unit, pool, None
        time_us, gather_us = self._shard[at] + widths * self._per_step[at]
        quick = time_us + space.call_us[unit, pool] <= program.level_us
        for i in np.flatnonzero(quick & (sizes <= space.room[rank])).tolist():
            most = self._steps.item(unit) // (i + 1)
            count = counts[rank, i + 1] = program.variable(0, most, integer=True)
            program.use(count, rank, time_us[i], sizes[i], gather_us[i])
            program.needs_call(count, rank, calls[i], most)
        return counts

    def _in_all(self, program: Formulation, unit: int, rank: int) -> _Counts:
        """Only how many shards and steps a rank has, which may leave out padding and calls."""
        space, cost, pool = self.space, self.space.cost, self.space.pool[rank]
        table, total = space.table[[unit]], self._steps.item(unit)
        widest = int(
            min(self._most[unit, space.pool_group[pool]], self._widest_by_bytes[unit, pool] + 1e-9)
        )
        shard, per_step = self._shard[:, unit, pool], self._per_step[:, unit, pool]
        if widest < 1 or shard[0] + space.call_us[unit, pool] > program.level_us:
            return {}
        shards, steps = (program.variable(0, total, integer=True) for _ in range(2))
        lumps, used = program.variable(0, 2 * total, integer=True), program.variable(integer=True)
        program.use(shards, rank, shard[0], self._buffer[unit], shard[1])
        program.use(steps, rank, per_step[0], self._step_buffer[unit], per_step[1])
        program.use(lumps, rank, 0, self.lump_bytes[unit, pool], 0)
        program.row({steps: 1, shards: -widest}, high=0)
        program.row({steps: 1, used: -total}, high=0)
        program.row({used: 1, shards: -1}, high=0)
        word, scale_bias = (
            self._step.item(unit) * cost.bits[table[0]] // 8,
            cost.scale_bias[table[0]],
        )
        lump = self.lump_bytes[unit, pool] / cost.rows[table[0]]
        program.row({steps: word, shards: scale_bias, lumps: -lump}, high=0)
        if cost.pooled[table[0]]:
            program.needs_call(used, rank, space.calls[unit])
        else:
            program.needs_any_call(used, rank, int(cost.module[table[0]]))
        return {(rank, 0): shards, (rank, 1): steps}

    def _read(self, unit: int, counts: _Counts, values: Floats) -> Option | None:
        cuts: _Cuts = []
        for (rank, width), variable in counts.items():
            count = round(values[variable])
            if (rank, 0) not in counts:
                cuts += [(rank, width)] * count
            elif width and count:
                shards = min(max(round(values[counts[rank, 0]]), 1), count)
                cuts += [(rank, (count + index) // shards) for index in range(shards)]
        split = self._split(unit, cuts)
        if self.space.stock and self.stock_fault(split.shards):
            return None
        return self.space.options(unit, [split])[0]

    def _split(self, unit: int, cuts: _Cuts) -> Split:
        rows, step = self.space.cost.rows.item(self.space.table[unit]), self._step.item(unit)
        pieces, column = [], 0
        for rank, steps in sorted(cuts, key=lambda cut: cut[0]):
            pieces.append(GlobalShard(rank, 0, rows, column, steps * step))
            column += steps * step
        return Split(self.kind, tuple(pieces))


def _deal(
    left: int, offers: list[_Offer], sizes: list[int], widths: Sequence[int], *, even: bool
) -> _Cuts | None:
    """Shards of these widths, but for the last: each rank is filled in turn, or dealt to."""
    cuts, queue = [], deque(offers)
    while left and queue:
        rank, time, free, shard, per_step = queue.popleft()
        steps = int(min(left, bisect_right(sizes, free), max(time - shard, 0) / per_step))
        if steps < left or (even and steps > widths[0]):
            fitting = bisect_right(widths, steps)
            steps = widths[fitting - 1] if fitting else 0
        if steps:
            cuts.append((rank, steps))
            left -= steps
            rest = rank, time - shard - steps * per_step, free - sizes[steps - 1], shard, per_step
            (queue.append if even else queue.appendleft)(rest)
    return None if left else cuts
