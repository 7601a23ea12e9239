"""Column-wise sharding: ranges of columns on the ranks of one group."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from shardplan._cost import COLUMNS, Call, Floats, GlobalShard, Ints, Option, Split
from shardplan._schema import DeviceGroup, Module, ShardingType, Table, kernel_call
from shardplan._schema.storage import WORD_BYTES
from shardplan._sharding.base import (
    Cutting,
    Headroom,
    Permits,
    RelaxedWork,
    Way,
    rows_fault,
    tiling_fault,
)
from shardplan._sharding.obstacles import Obstacle, output_too_large, too_many_rows
from shardplan._space.milp import Formulation, Selector
from shardplan._space.space import Space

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
    """The sharding type that cuts a table's columns. Every shard reads all the ids.

    Widths are counted in steps. A step is the columns in one word, the least that a shard may have.
    """

    sharding_type = ShardingType.COLUMN_WISE
    layout = "shard_columns"
    granule_bytes: Floats

    @staticmethod
    def cover_fault(table: Table, shards: Sequence[GlobalShard]) -> str | None:
        spans = ((shard.column, shard.columns) for shard in shards)
        return rows_fault(table, shards) or tiling_fault(spans, table.embedding_dim, "columns")

    @classmethod
    def stock_table_fault(cls, module: Module, table: Table, group: DeviceGroup) -> str | None:
        if module.pooled:
            return None
        if group.compute_device == "cpu":
            return "TorchRec has no column-wise sequence collection on a CPU"
        return "TorchRec crashes on column-wise sequence shards when two on a rank differ in width"

    @staticmethod
    def stock_shards_fault(shards: Sequence[GlobalShard]) -> str | None:
        if len({shard.columns for shard in shards}) > 1:
            return "TorchRec needs column-wise shards of one width"
        return None

    def find_obstacles(self) -> list[Obstacle]:
        dim, step = self.space.cost.dim, self.space.step

        def reason(table: int, _: int) -> str:
            return f"a width of {dim[table]} cannot be cut into multiples of {step[table]}"

        return [
            too_many_rows(self.space),
            output_too_large(self.space, (self.space.output_rows * step)[:, None]),
            Obstacle(self.space.most_steps <= 0, reason),
        ]

    def __init__(self, space: Space, permits: Permits) -> None:
        super().__init__(space, permits)
        cost, table = space.cost, space.table
        # `TableWise` cuts a colocated table, where one must be cut.
        spread = self.possible[table] & ~space.colocated[:, None]
        #: [unit, group]: the widest shard, or 0 where there may be none.
        self._most = np.where(spread, space.most_steps[table], 0)
        self.allowed = (self._most > 0)[:, space.class_group] & space.reaches
        self._step = space.step[table]
        self._steps = cost.dim[table] // self._step
        fixed, per_shard, per_column = cost.whole_terms(table, space.class_site, COLUMNS)
        #: [TIME or GATHER, unit, class]
        self._shard, self._per_step = fixed + per_shard, per_column * self._step[:, None]
        #: [unit]: buffers, for each shard and for each step.
        self._buffer = cost.buffer_bytes(table, 0 * table, cost.batch_size)
        self._step_buffer = cost.buffer_bytes(table, self._step, cost.batch_size)
        self._step_buffer -= self._buffer
        self._step_elements = space.output_rows[table] * self._step
        #: [unit, 1]
        self._rows = cost.rows[table, None].astype(np.float64)
        self._scale_bias = cost.scale_bias[table, None]
        #: [class]
        self._alignment = cost.alignment[space.class_site]
        self._packed_bytes = cost.rows[table] * self._steps * WORD_BYTES
        self.granule_bytes = self._rows * np.maximum(self._alignment, WORD_BYTES)
        self._known_sizes: dict[tuple[int, int], Ints] = {}

    def relax(self, limit_us: Floats) -> list[Way]:
        """For each group, a fractional number of the widest possible shards, in one rank class.

        What a whole number of shards adds to that, and what padding adds, goes to whichever of
        the group's classes is cheapest for it.
        """
        space, steps = self.space, self._steps[:, None]
        shard_bytes = self._rows * self._scale_bias + self._buffer[:, None]
        all_steps_bytes = steps * (self._rows * WORD_BYTES + self._step_buffer[:, None])
        by_time = (limit_us - self._shard[0]) / np.maximum(self._per_step[0], 1e-30)
        widest = np.floor(np.minimum(by_time, self._widest_by_bytes) + 1e-9)
        group_room = np.bincount(space.class_group, space.class_room)[space.class_group]
        fits = self.allowed & (all_steps_bytes <= group_room)
        widest = np.where(fits, np.minimum(widest, self._most[:, space.class_group]), 0)
        groups = np.flatnonzero(self._most.any(axis=0))
        if len(groups) <= _MOST_GROUPS:
            return [self._way_in(group, widest, shard_bytes, all_steps_bytes) for group in groups]
        count = steps / np.maximum(widest, 1)
        time_us, gather_us = count * self._shard + steps * self._per_step
        size = count * shard_bytes + all_steps_bytes
        return [[RelaxedWork(np.arange(len(steps)), time_us, size, gather_us, widest >= 1)]]

    def _way_in(self, group: np.intp, widest: Floats, shard_bytes: Floats, rest: Floats) -> Way:
        """The relaxed way to cut each unit in one group. A unit takes `shard_bytes` for each shard,
        and `rest` however it is cut."""
        units, inside = np.flatnonzero(self._most[:, group]), self.space.class_group == group
        rows, steps, scale_bias = (
            self._rows[units],
            self._steps[units, None],
            self._scale_bias[units],
        )
        possible, granule = (widest[units] >= 1) & inside, self.granule_bytes[units]
        shard, zero = self._shard[:, units], np.zeros(possible.shape)

        def part(work: Floats, size: Floats, weights: Floats) -> RelaxedWork:
            return RelaxedWork(
                units, work[0], zero + size, work[1], possible, None, (granule, weights / granule)
            )

        count = steps / np.maximum(1, widest[units][:, inside].max(axis=1, keepdims=True))
        whole_count = np.ceil(count - 1e-9)
        more = np.maximum(whole_count - count, 0)
        # The least padding of that many shards. More shards only make the row longer.
        row_bytes = steps * WORD_BYTES + whole_count * scale_bias
        padding = rows * (-row_bytes % self._alignment[inside.argmax()])
        return [
            part(
                count * shard + steps * self._per_step[:, units],
                count * shard_bytes[units] + rest[units],
                count * (rows * scale_bias) + steps * rows * WORD_BYTES,
            ),
            part(more * shard, more * shard_bytes[units], more * (rows * scale_bias)),
            part(np.zeros_like(shard), padding, padding),
        ]

    @cached_property
    def _widest_by_bytes(self) -> Floats:
        """[unit, class]: no shard of more steps fits on any of the class's ranks."""
        rows, alignment, scale_bias = self._rows, self._alignment, self._scale_bias
        room = self.space.class_most_room - self._buffer[:, None]
        step_buffer = self._step_buffer[:, None]
        unpadded = np.floor((room - rows * scale_bias) / (rows * WORD_BYTES + step_buffer) + 1e-9)
        # With padding, such a row is this long. It fits with fewer buffers, or must be shorter.
        length = np.ceil((unpadded * WORD_BYTES + scale_bias) / alignment) * alignment
        as_long = (room - rows * length) / np.maximum(step_buffer, 1e-9)
        shorter = (length - alignment - scale_bias) / WORD_BYTES
        return np.asarray(np.minimum(unpadded, np.maximum(as_long, shorter)))

    def propose(self, unit: int, room: Headroom) -> list[Split]:
        space, steps = self.space, self._steps.item(unit)
        pooled = space.cost.pooled[space.table[unit]]
        time_us = room.time_us if pooled else room.time_after_call_us
        found: list[_Cuts | None] = []
        free = np.bincount(space.cost.ranks.group, room.bytes.clip(min=0))
        roomy = (self._most[unit] > 0) & (free >= self._packed_bytes[unit])
        for group in np.flatnonzero(roomy).tolist():
            ranks = np.flatnonzero((space.cost.ranks.group == group) & (time_us >= 0))
            if not len(ranks):
                continue
            sizes = self._sizes(unit, group, space.rank_class[ranks[0]])
            offers = self._by_price(unit, ranks, time_us, room, sizes)
            deal = partial(_deal, steps, offers, sizes.tolist(), partial(self._taken, unit, room))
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
                snug = self._snug_widths(unit, group, space.rank_class[ranks[0]])
                found += [deal(snug, even=False) if snug else None, widest]
        return [self._split(unit, cuts) for cuts in found if cuts]

    def even(self, unit: int, ranks: Sequence[int], free: Ints) -> Split | None:
        rank_class = self.space.rank_class[ranks[0]]
        sizes = self._sizes(unit, self.space.class_group[rank_class], rank_class)
        widest = np.searchsorted(sizes, free[list(ranks)], side="right").tolist()
        cuts, steps = [], self._steps.item(unit)
        for at, (most, rank) in enumerate(sorted(zip(widest, ranks, strict=True))):
            if width := min(most, -(-steps // (len(ranks) - at))):
                cuts.append((rank, width))
                steps -= width
        return None if steps else self._split(unit, cuts)

    def _snug_widths(self, unit: int, group: int, rank_class: int) -> range:
        """The widths whose rows need no padding, where others do."""
        period = self._alignment.item(rank_class) // WORD_BYTES
        first = period - self._scale_bias.item(unit) // WORD_BYTES
        return range(first, self._most[unit, group] + 1, period) if period > 1 else range(0)

    def _sizes(self, unit: int, group: int, rank_class: int) -> Ints:
        """The bytes of a shard of 1, 2, 3... steps."""
        if (unit, group) not in self._known_sizes:
            cost, table = self.space.cost, self.space.table[unit]
            steps = np.arange(1, self._most[unit, group] + 1)
            columns, alignment = steps * self._step[unit], self._alignment[rank_class]
            weights = cost.weight_bytes(table, cost.rows[table], columns, alignment)
            buffers = self._buffer[unit] + steps * self._step_buffer[unit]
            self._known_sizes[unit, group] = weights + buffers
        return self._known_sizes[unit, group]

    def _by_price(
        self, unit: int, ranks: Ints, time_us: Floats, room: Headroom, sizes: Ints
    ) -> list[_Offer]:
        """The ranks that can take a shard, by the price of a step in their widest one."""
        classes = self.space.rank_class[ranks]
        shard, per_step = self._shard[:, unit, classes], self._per_step[:, unit, classes]
        widest = np.minimum(
            np.floor((time_us[ranks] - shard[0]) / np.maximum(per_step[0], 1e-30)),
            np.searchsorted(sizes, room.bytes[ranks], side="right"),
        )
        if self.space.cost.pooled[self.space.table[unit]]:
            elements = room.elements(self.space.calls[unit])[ranks]
            widest = np.minimum(widest, elements // max(self._step_elements[unit], 1))
        steps = np.maximum(widest, 1).astype(np.int64)
        time, gather = shard + steps * per_step
        size, prices = sizes[steps - 1], room.prices
        price = gather + time * prices.time[classes] + size * prices.bytes[classes]
        order = np.lexsort((-time_us[ranks], price / steps))
        order = order[widest[order] >= 1]
        left = time_us[ranks], room.bytes[ranks]
        columns = ranks, *left, shard[0], np.maximum(per_step[0], 1e-30)
        return list(zip(*(column[order].tolist() for column in columns), strict=True))

    def _taken(self, unit: int, room: Headroom, cuts: _Cuts, rank: int, steps: int) -> int:
        """The widest shard, of at most `steps`, whose kernel call has room for its output beside
        those of `cuts`. Sequences have a call for each width, so a narrower one starts afresh."""
        space, module = self.space, self.space.calls[unit][0]
        pooled = bool(space.cost.pooled[space.table[unit]])
        while steps and space.large_outputs:
            call: Call = (module, *kernel_call(pooled, steps * self._step.item(unit), ()))
            left = room.elements(call).item(rank) // max(self._step_elements.item(unit), 1)
            left -= sum(width for at, width in cuts if at == rank and (pooled or width == steps))
            if steps <= left:
                break
            steps = max(left, 0) if pooled else steps - 1
        return steps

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
            program.selectors[unit].append(Selector(chosen, partial(self._read, unit, counts)))

    def no_room_reason(self, unit: int, needed: int, free: Ints) -> str:
        if self.space.colocated[unit]:
            return "a colocated table is cut only where it cannot be whole"
        return super().no_room_reason(unit, needed, free)

    def _by_width(self, program: Formulation, unit: int, rank: int) -> _Counts:
        """Variables for how many shards of each width a rank has."""
        space, rank_class, counts = self.space, self.space.rank_class[rank], {}
        sizes = self._sizes(unit, space.class_group[rank_class], rank_class)
        widths = np.arange(1, len(sizes) + 1)
        calls = space.cost.calls(space.table[unit] + 0 * widths, widths * self._step[unit])
        at = slice(None), unit, rank_class, None
        time_us, gather_us = self._shard[at] + widths * self._per_step[at]
        quick = time_us + space.call_us[unit, rank_class] <= program.max_makespan_us
        for i in np.flatnonzero(quick & (sizes <= space.room[rank])).tolist():
            most = self._steps.item(unit) // (i + 1)
            count = counts[rank, i + 1] = program.variable(0, most, integer=True)
            program.use(count, rank, time_us[i], sizes[i], gather_us[i])
            program.needs_call(count, rank, calls[i], most)
            program.fills_call(count, rank, calls[i], (i + 1) * self._step_elements[unit])
        return counts

    def _in_all(self, program: Formulation, unit: int, rank: int) -> _Counts:
        """Variables for a rank's shards and steps in all. They may leave out padding and calls."""
        space, cost, rank_class = self.space, self.space.cost, self.space.rank_class[rank]
        table, total = space.table.item(unit), self._steps.item(unit)
        most = self._most[unit, space.class_group[rank_class]]
        widest = int(min(most, self._widest_by_bytes[unit, rank_class] + 1e-9))
        shard, per_step = self._shard[:, unit, rank_class], self._per_step[:, unit, rank_class]
        if widest < 1 or shard[0] + space.call_us[unit, rank_class] > program.max_makespan_us:
            return {}
        shards, steps = (program.variable(0, total, integer=True) for _ in range(2))
        granules, used = (
            program.variable(0, 2 * total, integer=True),
            program.variable(integer=True),
        )
        program.use(shards, rank, shard[0], self._buffer[unit], shard[1])
        program.use(steps, rank, per_step[0], self._step_buffer[unit], per_step[1])
        program.use(granules, rank, 0, self.granule_bytes[unit, rank_class], 0)
        program.row({steps: 1, shards: -widest}, high=0)
        program.row({steps: 1, used: -total}, high=0)
        program.row({used: 1, shards: -1}, high=0)
        granule = self.granule_bytes[unit, rank_class] / cost.rows[table]
        program.row({steps: WORD_BYTES, shards: cost.scale_bias[table], granules: -granule}, high=0)
        if cost.pooled[table]:
            program.needs_call(used, rank, space.calls[unit])
            program.fills_call(steps, rank, space.calls[unit], self._step_elements[unit])
        else:
            program.needs_any_call(used, rank, cost.module.item(table))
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
        if self.space.stock and self.stock_shards_fault(split.shards):
            return None
        return self.space.options(unit, [split])[0]

    def _split(self, unit: int, cuts: _Cuts) -> Split:
        rows, step = self.space.cost.rows.item(self.space.table[unit]), self._step.item(unit)
        shards, column = [], 0
        for rank, steps in sorted(cuts, key=lambda cut: cut[0]):
            shards.append(GlobalShard(rank, 0, rows, column, steps * step))
            column += steps * step
        return Split(self.sharding_type, tuple(shards))


def _deal(
    left: int,
    offers: list[_Offer],
    sizes: list[int],
    taken: Callable[[_Cuts, int, int], int],
    widths: Sequence[int],
    *,
    even: bool,
) -> _Cuts | None:
    """Cut `left` steps into shards of these widths and one remainder. None if they do not fit.

    With `even`, the ranks take one shard each in turn. Otherwise each is filled before the next.
    """
    cuts, queue = _Cuts(), deque(offers)
    while left and queue:
        rank, time, free, shard, per_step = queue.popleft()
        steps = int(min(left, bisect_right(sizes, free), max(time - shard, 0) / per_step))
        steps = taken(cuts, rank, steps)
        if steps < left or (even and steps > widths[0]):
            fitting = bisect_right(widths, steps)
            steps = widths[fitting - 1] if fitting else 0
        if steps:
            cuts.append((rank, steps))
            left -= steps
            time, free = time - shard - steps * per_step, free - sizes[steps - 1]
            rest = rank, time, free, shard, per_step
            (queue.append if even else queue.appendleft)(rest)
    return None if left else cuts
