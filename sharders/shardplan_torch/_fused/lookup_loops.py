"""The fused lookup's loop, which cuts a batch into parts and looks the parts up.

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
from shardplan_torch._fused.jit import BOOL, EITHER, FLOATS, INT, INTS, RANGES, SLOTS
from shardplan_torch._fused.locate import Either, locate
from shardplan_torch._fused.slots import Array
from shardplan_torch._fused.vectors import LOOKAHEAD, pointer_to, pool_bag, prefetch, take_next

# The work of one part, in columns: some 30 µs, whose addresses stay in the nearest cache.
_PART_WORK = 256 << 10
# All slots of this many samples are done before the next. A table's rows and the samples' output
# then lie on few enough pages for the TLB.
_TILE_SAMPLES = 1024
# An output this large would not stay in the cache, and would push the rows out of it.
_STREAMED_BYTES = 8 << 20

_RUN = np.dtype([(name, np.int64) for name in ("slot", "first", "last", "start", "stop", "at")])


@jit.allocating
def _cut(
    slots: Array, key_of: Array, offsets: Array, size: int, firsts: Array, stride: int, pooled: bool
) -> tuple[Array, Array, int, int]:
    """The runs; where each part's runs start and the last one's end; a part's most ids; the work.

    A run has items `first` to `last`, ids `start` to `stop`, and output from element `at` on.
    """
    tile = _TILE_SAMPLES if pooled else max(size, 1)
    most_runs = all_work = 0
    for slot in slots:
        bag = key_of[slot.output] * size
        ids = offsets[bag + size] - offsets[bag]
        work = (ids + (size if pooled else ids)) * (slot.columns + OVERHEAD_COLUMNS)
        most_runs += size // tile + 2 + work // _PART_WORK
        all_work += work
    runs, parts = np.empty(most_runs, _RUN), np.empty(most_runs + 2, np.int64)
    parts[0] = run_count = part_count = part_work = part_ids = most_ids = 0
    for sample in range(0, size, tile):
        for index in range(len(slots)):
            slot = slots[index]
            bag = key_of[slot.output] * size + sample
            end = bag + min(tile, size - sample)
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
    """The loop for one type of row and one kind of module. It gives the number of bad ids, and 0.
    If there is more work than `most_work` it does nothing, and gives 0 and the work.

    The steps for disk shards are compiled into it only if some are `on_disk`, and that for orders
    only if some tables are `ordered`.
    """
    stored, maps = str(data_type), ordered or None

    def look_up(
        next_part: Array,
        most_work: int,
        slots: Array,
        ranges: Array,
        zero_row: int,
        clamp: bool,
        size: int,
        ids: Either,
        weights: Array,
        offsets: Array,
        key_of: Array,
        firsts: Array,
        out_address: int,
        out_bytes: int,
        stride: int,
        output_type: int,
    ) -> tuple[int, int]:
        runs, parts, most_ids, work = _cut(slots, key_of, offsets, size, firsts, stride, pooled)
        if work > most_work:
            return 0, work
        out = numba.carray(pointer_to(out_address), out_bytes, np.uint8)
        form = output_type, out_bytes >= _STREAMED_BYTES
        rows = np.empty(most_ids + LOOKAHEAD, np.int64)
        pieces = np.empty(most_ids, np.int64)  # only the router has a use for them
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
                return bad_ids, 0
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
                        weight = weights[uint64(run.start + at)]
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

    plan, batch = (SLOTS, RANGES, INT, BOOL), (INT, EITHER, FLOATS, INTS, INTS)
    return jit.compiled(look_up, INTS, INT, *plan, *batch, INTS, INT, INT, INT, INT)
