"""The fused lookup's loop, which checks a batch's bags, cuts it into parts and looks the parts up.

It takes only integers, most of them addresses. A call that follows other work finds no code in the
processor's cache, and then each array that Numba unpacks costs as much as a small lookup.

An item is what gives one row of the output: a bag, or one id of a sequence. A run is some of one
slot's items, and a part is some runs. Every thread makes the same cut, and then takes parts in
turn until none is left.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from numpy import uint64

from shardplan._schema import OVERHEAD_COLUMNS, DataType
from shardplan_torch._fused import jit, paging
from shardplan_torch._fused.jit import INT
from shardplan_torch._fused.locate import Either, item, locate
from shardplan_torch._fused.slots import RANGE, SLOT, Array
from shardplan_torch._fused.vectors import LOOKAHEAD, pointer_to, pool_bag, prefetch, take_next

# The work of one part, in columns: some 30 µs, whose addresses stay in the nearest cache.
_PART_WORK = 256 << 10
# All slots of this many samples are done before the next. A table's rows and the samples' output
# then lie on few enough pages for the TLB.
_TILE_SAMPLES = 1024
# An output this large would not stay in the cache, and would push the rows out of it.
_STREAMED_BYTES = 8 << 20

_RUN = np.dtype([(name, np.int64) for name in ("slot", "first", "last", "start", "stop", "at")])

#: What the plan fixes for one loop: the addresses and lengths of its `SLOT`s and `RANGE`s, and so
#: on.
PLAN = np.dtype(
    [
        (name, np.int64)
        for name in ("slots", "slot_count", "ranges", "range_count", "zero_row", "clamp")
    ]
)
#: How a batch gives its bags: by their lengths; by where each starts; by that, and where the last
#: ends; or not at all, since they are equally long.
LENGTHS, STARTS, OFFSETS, EVEN = range(4)
#: In place of the number of ids, if the bags do not add up to the batch's ids.
MALFORMED = -1


@jit.allocating
def numbers_at(address: int, count: int) -> Array:
    return numba.carray(pointer_to(address), count, np.int64)  # type: ignore[no-any-return]


@jit.allocating
def integers_at(address: int, count: int, size_bytes: int) -> Either:
    narrow, wide = count * (size_bytes == 4), count * (size_bytes != 4)
    start = pointer_to(address)
    return numba.carray(start, narrow, np.int32), numba.carray(start, wide, np.int64)


@jit.allocating
def _read_bags(address: int, size_bytes: int, form: int, ids: int, offsets: Array) -> bool:
    """Fills `offsets`, and says whether they rise from 0 to `ids`. Each number is read once."""
    bags, total, longest = len(offsets) - 1, 0, uint64(0)
    given = integers_at(address, bags + (form == OFFSETS), size_bytes)
    offsets[0] = 0
    if form == EVEN:
        for bag in range(bags):
            offsets[uint64(bag + 1)] = total = (bag + 1) * (ids // bags)
    elif form == LENGTHS:
        for bag in range(bags):
            length = item(given, bag)
            longest, total = max(longest, uint64(length)), total + length
            offsets[uint64(bag + 1)] = total
    elif bags and item(given, 0) == 0:
        for bag in range(1, bags + 1):
            end = item(given, bag) if bag < bags or form == OFFSETS else ids
            longest = max(longest, uint64(end - total))
            offsets[uint64(bag)] = total = end
    elif bags:
        return False
    return bool(total == ids and longest <= uint64(ids))


@jit.allocating
def _cut(
    slots: Array, spans: Array, offsets: Array, size: int, firsts: Array, stride: int, pooled: bool
) -> tuple[Array, Array, int, int]:
    """Cuts a batch into parts. Gives the runs; where each part's runs start and the last one's end;
    a part's most ids; and the work.

    A run has items `first` to `last`, ids `start` to `stop`, and output from element `at` on.
    `spans` has each output's first bag and the end of its bags, of which it has at most `size`.
    """
    tile = _TILE_SAMPLES if pooled else max(size, 1)
    most_runs = all_work = 0
    for slot in slots:
        bag, end = spans[slot.output, 0], spans[slot.output, 1]
        ids = offsets[end] - offsets[bag]
        work = (ids + (end - bag if pooled else ids)) * (slot.columns + OVERHEAD_COLUMNS)
        most_runs += size // tile + 2 + work // _PART_WORK
        all_work += work
    runs, parts = np.empty(most_runs, _RUN), np.empty(most_runs + 2, np.int64)
    parts[0] = run_count = part_count = part_work = part_ids = most_ids = 0
    for sample in range(0, size, tile):
        for index in range(len(slots)):
            slot = slots[index]
            end = min(spans[slot.output, 0] + sample + tile, spans[slot.output, 1])
            bag = min(spans[slot.output, 0] + sample, end)
            start, stop = offsets[bag], offsets[end]
            first, items = (bag, end - bag) if pooled else (start, stop - start)
            cost = slot.columns + OVERHEAD_COLUMNS
            cuts = min(items, (stop - start + items) * cost // _PART_WORK + 1)
            for cut in range(cuts):
                run, before = runs[run_count], items * cut // cuts
                run.slot, run.first = index, first + before
                run.last = first + items * (cut + 1) // cuts
                run.start = offsets[run.first] if pooled else run.first
                run.stop = offsets[run.last] if pooled else run.last
                run.at = firsts[slot.output] + slot.first_column + (sample + before) * stride
                run_count += 1
                part_ids += run.stop - run.start
                part_work += (run.stop - run.start + run.last - run.first) * cost
                most_ids = max(most_ids, part_ids)
                parts[part_count + 1] = run_count
                if part_work >= _PART_WORK // 2:
                    part_count, part_work, part_ids = part_count + 1, 0, 0
    return runs, parts[: part_count + 1 + (part_work > 0)], most_ids, all_work


@jit.allocating
def _ask_for_pages(
    runs: Array,
    slots: Array,
    ranges: Array,
    ids: Either,
    maps: bool | None,
    clamp: bool,
    zero_row: int,
    pieces: Array,
) -> None:
    """Starts reading all the cold rows of these runs, so that the disk works on many at once."""
    rows = np.empty(len(pieces), np.int64)
    for index in range(len(runs)):
        run = runs[index]
        slot, found = slots[run.slot], rows[: run.stop - run.start]
        note = paging.note_of(slot, ranges)
        if note:
            locate(ids, run.start, slot, ranges, maps, clamp, zero_row, found, pieces)
            paging.ask_for(note, found, ranges[slot.first_range].step)


@cache
def lookup_loop(
    data_type: DataType, pooled: bool, weighted: bool, on_disk: bool, ordered: bool
) -> Any:
    """The loop for one type of row and one kind of module. `FusedPass.run` has its arguments.

    It gives the number of ids that the outputs read, that of bad ones, and 0. It does nothing if
    there is more work than `most_work`, and then gives that work last. Nor does it if it is to
    place sequences itself and `out` has another height, and then it gives -1 last.

    The steps for disk shards are compiled into it only if some are `on_disk`, and that for orders
    only if some tables are `ordered`.
    """
    stored, maps = str(data_type), ordered or None

    def look_up(
        plan_at: int,
        next_part_at: int,
        most_work: int,
        keys_at: int,
        outputs: int,
        size: int,
        edges_at: int,
        ids_at: int,
        id_count: int,
        id_bytes: int,
        weights_at: int,
        bags_at: int,
        bag_count: int,
        bag_bytes: int,
        bag_form: int,
        firsts_at: int,
        counts_at: int,
        out_address: int,
        height: int,
        stride: int,
        output_type: int,
    ) -> tuple[int, int, int]:
        plan = numba.carray(pointer_to(plan_at), 1, PLAN)[0]
        slots = numba.carray(pointer_to(plan.slots), plan.slot_count, SLOT)
        ranges = numba.carray(pointer_to(plan.ranges), plan.range_count, RANGE)
        zero_row, clamp, ids = (
            plan.zero_row,
            plan.clamp != 0,
            integers_at(ids_at, id_count, id_bytes),
        )
        weights = numba.carray(pointer_to(weights_at), id_count, np.float32)
        room = np.empty(bag_count + 2 + 3 * outputs, np.int64)
        offsets, spans = room[: bag_count + 1], room[bag_count + 2 + outputs :].reshape(outputs, 2)
        if not _read_bags(bags_at, bag_bytes, bag_form, id_count, offsets):
            return MALFORMED, 0, 0
        room[bag_count + 1] = total = 0
        next_part = numbers_at(next_part_at, 1) if next_part_at else room[bag_count + 1 :]
        firsts = numbers_at(firsts_at, outputs) if firsts_at else room[bag_count + 2 :]
        for output, key in enumerate(numbers_at(keys_at, outputs)):
            for end in range(2):
                edge = numbers_at(edges_at, key + 2)[key + end] if edges_at else (key + end) * size
                spans[output, end] = edge
            count = offsets[spans[output, 1]] - offsets[spans[output, 0]]
            if not firsts_at:
                firsts[output] = total * stride
            if counts_at:
                numbers_at(counts_at, outputs)[output] = count
            total += count
        if not firsts_at and total != height:
            return total, 0, -1
        runs, parts, most_ids, work = _cut(slots, spans, offsets, size, firsts, stride, pooled)
        if work > most_work:
            return total, 0, work
        out_bytes = height * stride * (4 if output_type == 0 else 2)
        out = numba.carray(pointer_to(out_address), out_bytes, np.uint8)
        form = output_type, out_bytes >= _STREAMED_BYTES
        rows = np.empty(2 * most_ids + LOOKAHEAD, np.int64)
        pieces = rows[most_ids + LOOKAHEAD :]  # only the router has a use for them
        factors = np.empty(most_ids, np.float32) if weighted else None
        bad_ids = note = 0
        if on_disk:
            usage = np.empty(paging.USAGE_FIELDS, np.int64)
            blocks, may_clear = paging.blocks_read(usage), True
        while True:
            # The last part read a page that had been dropped. Once in a call is enough to clear the
            # note: if the page cache cannot hold one batch, asking again would not help.
            if on_disk and note and may_clear and paging.blocks_read(usage) > blocks:
                paging.clear(note)
                may_clear = False
            part = take_next(next_part)
            if part >= len(parts) - 1:
                return total, bad_ids, 0
            # First all of the part's addresses, so that the second loop can fetch rows ahead.
            count, note, is_cold = 0, 0, False
            for index in range(parts[part], parts[part + 1]):
                run = runs[index]
                slot, found = slots[run.slot], rows[count : count + run.stop - run.start]
                bad = locate(ids, run.start, slot, ranges, maps, clamp, zero_row, found, pieces)
                bad_ids += bad if slot.first_column == 0 else 0
                if on_disk and not is_cold and paging.note_of(slot, ranges):
                    note = paging.note_of(slot, ranges)
                    is_cold = paging.any_cold(note, found, ranges[slot.first_range].step)
                if weighted:
                    for at in range(len(found)):
                        weight = weights[uint64(run.start + at)] if weights_at else np.float32(1)
                        factors[uint64(count + at)] = 0 if found[at] == zero_row else weight  # type: ignore[index]
                count += len(found)
            if on_disk and is_cold:
                rest = runs[parts[part] : parts[-1]]
                _ask_for_pages(rest, slots, ranges, ids, maps, clamp, zero_row, pieces)
                blocks = paging.blocks_read(usage)
            for index in range(LOOKAHEAD):
                rows[count + index] = zero_row
                prefetch(rows[index])
            start = 0
            for index in range(parts[part], parts[part + 1]):
                run = runs[index]
                slot = slots[run.slot]
                at, columns, mean = run.at, (slot.skipped, slot.columns), slot.mean
                for bag in range(uint64(run.first), uint64(run.last)):
                    length = offsets[bag + uint64(1)] - offsets[bag] if pooled else 1
                    scale = np.float32(1)
                    if pooled and mean:
                        scale /= np.float32(max(length, 1))
                    stop = start + length
                    pool_bag(stored, rows, factors, start, stop, scale, columns, out, at, form)
                    start, at = stop, at + stride

    types = (INT,) * look_up.__code__.co_argcount
    # Its entry point, which skips Numba's choice among forms.
    return jit.compiled(look_up, *types).get_overload(types)
