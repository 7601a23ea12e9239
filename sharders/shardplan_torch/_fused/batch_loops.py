"""The compiled loops that check a batch's lengths, route its ids, and check a job in a worker.

`tests/support/plain_routing.py` has the first two in numpy, and says what they do.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from numpy import uint64

from shardplan_torch._fused import jit
from shardplan_torch._fused.jit import BOOL, EITHER, FLOATS, INT, INTS, RANGES, SLOTS
from shardplan_torch._fused.locate import Either, either, item, locate
from shardplan_torch._fused.slots import NO_WEIGHTS, ZERO_ROW, Array, Bags, Routes, SortedIds


@cache
def compiled_scan() -> Any:
    loop = jit.compiled(_scan, EITHER, INT, INTS, INTS, INT)
    return lambda lengths, ids, offsets, key_of, size: loop(
        either(lengths), ids, offsets, key_of, size
    )


def _scan(lengths: Either, ids: int, offsets: Array, key_of: Array, size: int) -> int:
    total, longest = 0, uint64(0)
    offsets[0] = 0
    for bag in range(len(offsets) - 1):
        length = item(lengths, bag)
        longest = max(longest, uint64(length))
        total += length
        offsets[uint64(bag + 1)] = total
    if total != ids or longest > uint64(ids):
        return -1
    count = 0
    for key in key_of:
        count += offsets[uint64((key + 1) * size)] - offsets[uint64(key * size)]
    return count


@cache
def compiled_check() -> Any:
    loop = jit.compiled(_is_sound, EITHER, EITHER, INTS)
    return lambda ids, offsets, heights: loop(either(ids), either(offsets), heights)


def _is_sound(ids: Either, offsets: Either, heights: Array) -> bool:
    """Whether a job's offsets rise from 0 to its ids, and each slot's ids are below its height."""
    bags, falls = len(offsets[0]) + len(offsets[1]) - 1, 0
    for bag in range(bags):
        falls += item(offsets, bag + 1) < item(offsets, bag)
    if falls or item(offsets, 0) != 0 or item(offsets, bags) != len(ids[0]) + len(ids[1]):
        return False
    each, beyond = bags // len(heights), 0
    for slot in range(len(heights)):
        for at in range(item(offsets, slot * each), item(offsets, (slot + 1) * each)):
            beyond += bool(uint64(item(ids, at) - ZERO_ROW) > uint64(heights[slot]))
    return not beyond


@cache
def compiled_sort(dtype: np.dtype[Any], ordered: bool) -> Any:
    narrow, maps = numba.from_dtype(dtype)[::1], ordered or None
    batch = INT, EITHER, FLOATS, INTS, INTS
    loop = jit.compiled(
        _sort,
        SLOTS,
        RANGES,
        numba.typeof(maps),
        BOOL,
        BOOL,
        *batch,
        INT,
        INT,
        narrow,
        narrow,
        FLOATS,
        INTS,
    )

    def sort(routes: Routes, bags: Bags, first: int, last: int, total: int) -> SortedIds:
        slots, ranges, pieces, pooled, clamp, _, _ = routes
        size, ids, weights, offsets, key_of = bags
        rows = np.empty(total, dtype)
        ends = np.zeros(pieces * (last - first if pooled else 1) + 2, dtype)
        factors = NO_WEIGHTS if weights is None else np.empty(total, np.float32)
        positions = np.empty(0 if pooled else total, np.int64)
        given = size, either(ids), NO_WEIGHTS if weights is None else weights, offsets, key_of
        bad = loop(
            slots, ranges, maps, pooled, clamp, *given, first, last, rows, ends, factors, positions
        )
        return SortedIds(rows, ends[:-1], None if weights is None else factors, positions, bad)

    return sort


def _sort(
    slots: Array,
    ranges: Array,
    maps: bool | None,
    pooled: bool,
    clamp: bool,
    size: int,
    ids: Either,
    weights: Array,
    offsets: Array,
    key_of: Array,
    first: int,
    last: int,
    rows: Array,
    ends: Array,
    factors: Array,
    positions: Array,
) -> int:
    """A counting sort of the ids by the bag that they go to. Bag `b` is counted in `ends[b + 2]`,
    so that after the running sum `ends[b + 1]` is its cursor, and in the end its end.

    A slot with one range needs no sorting: its ids are copied in one go.
    """
    bags_each = last - first if pooled else 1
    targets, bag_of = np.empty_like(rows), np.empty_like(rows)
    bad_ids, count, places = 0, 0, bag_of
    for slot in slots:
        # Where the slot's bags start and end. All of a sequence's samples count as one bag.
        bag = key_of[slot.output] * size
        edges = offsets[bag + first : bag + last + 1 : 1 if pooled else max(last - first, 1)]
        mine = slice(count, count + edges[-1] - edges[0])
        if slot.ranges > 1:
            bad_ids += locate(
                ids, edges[0], slot, ranges, maps, clamp, ZERO_ROW, targets[mine], bag_of[mine]
            )
            _count(edges, bag_of[mine], ends[2:])
            count = mine.stop
        else:
            lengths = ends[ranges[slot.first_range].piece * bags_each + 2 :]
            for sample in range(len(edges) - 1):
                lengths[sample] = edges[sample + 1] - edges[sample]
    total = count = 0
    for index in range(len(ends)):
        total += ends[index]
        ends[index] = total
    for slot in slots:
        bag = key_of[slot.output] * size
        edges = offsets[bag + first : bag + last + 1 : 1 if pooled else max(last - first, 1)]
        start, stop = edges[0], edges[-1]
        if slot.ranges > 1:
            places = bag_of[count : count + stop - start]
            _take_places(places, ends[1:], targets[count:], rows)
            count += len(places)
        else:
            cursors = ends[ranges[slot.first_range].piece * bags_each + 1 :]
            mine = slice(cursors[0], cursors[0] + stop - start)
            bad = locate(ids, start, slot, ranges, maps, clamp, ZERO_ROW, rows[mine], bag_of)
            bad_ids += bad if slot.first_column == 0 else 0
            for sample in range(len(edges) - 1):
                cursors[sample] = mine.start + edges[sample + 1] - start
        for index in range(stop - start if len(factors) or not pooled else 0):
            to = uint64(places[index] if slot.ranges > 1 else mine.start + index)
            if pooled:
                factors[to] = weights[uint64(start + index)]
            else:
                positions[to] = start + index - offsets[bag]
    return bad_ids


@jit.allocating
def _count(edges: Array, bag_of: Array, counts: Array) -> None:
    """Turns each id's piece into its bag among those of all pieces, and counts it there."""
    # The ids at which bags start are marked, since a loop over each bag would mispredict its end.
    bags_each, marks = len(edges) - 1, np.zeros(len(bag_of) + 1, np.int32)
    for sample in range(1, bags_each):
        marks[uint64(edges[sample] - edges[0])] += 1
    sample = 0
    for index in range(len(bag_of)):
        sample += marks[index]
        bag_of[index] = bag = bag_of[index] * bags_each + sample
        counts[uint64(bag)] += 1


@jit.called
def _take_places(bag_of: Array, cursors: Array, targets: Array, rows: Array) -> None:
    """Puts each target at its bag's cursor, and notes that place instead of the bag."""
    for index in range(len(bag_of)):
        bag = uint64(bag_of[index])
        bag_of[index] = place = cursors[bag]
        cursors[bag] = place + 1
        rows[uint64(place)] = targets[index]
