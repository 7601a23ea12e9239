"""The compiled loops that check a batch's lengths and route its ids.

`_lookup/plain.py` has the same two functions in numpy, and says what they do.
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
    loop = jit.compiled(_scan, EITHER, INT, INTS)
    return lambda lengths, ids, offsets: loop(either(lengths), ids, offsets)


def _scan(lengths: Either, ids: int, offsets: Array) -> bool:
    total, longest = 0, uint64(0)
    offsets[0] = 0
    for bag in range(len(offsets) - 1):
        length = item(lengths, bag)
        longest = max(longest, uint64(length))
        total += length
        offsets[uint64(bag + 1)] = total
    return bool(total == ids and longest <= uint64(ids))


@cache
def compiled_sort(dtype: np.dtype[Any]) -> Any:
    narrow = numba.from_dtype(dtype)[::1]
    batch = INT, EITHER, FLOATS, INTS, INTS
    loop = jit.compiled(
        _sort, SLOTS, RANGES, BOOL, BOOL, *batch, INT, INT, narrow, narrow, FLOATS, INTS
    )

    def sort(routes: Routes, bags: Bags, first: int, last: int, total: int) -> SortedIds:
        slots, ranges, pieces, pooled, clamp, _ = routes
        size, ids, weights, offsets, key_of = bags
        rows, ends = (
            np.empty(total, dtype),
            np.zeros(pieces * (last - first if pooled else 1) + 2, dtype),
        )
        factors = NO_WEIGHTS if weights is None else np.empty(total, np.float32)
        positions = np.empty(0 if pooled else total, np.int64)
        given = size, either(ids), NO_WEIGHTS if weights is None else weights, offsets, key_of
        bad = loop(
            slots, ranges, pooled, clamp, *given, first, last, rows, ends, factors, positions
        )
        return SortedIds(rows, ends[:-1], None if weights is None else factors, positions, bad)

    return sort


def _sort(
    slots: Array,
    ranges: Array,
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
    so that after the running sum `ends[b + 1]` is its cursor, and in the end its end."""
    bags_each = last - first if pooled else 1
    targets, bag_of = np.empty_like(rows), np.empty(len(rows) + 1, rows.dtype)
    bad_ids = count = 0
    for slot in slots:
        bag = key_of[slot.output] * size
        start, stop = offsets[bag + first], offsets[bag + last]
        if slot.ranges == 1:
            base = ranges[slot.first_range].piece * bags_each + 2
            for sample in range(bags_each):
                at = uint64(bag + first + sample)
                length = offsets[at + uint64(1)] - offsets[at] if pooled else stop - start
                ends[uint64(base + sample)] = length
            continue
        # Each bag's first id is marked with its sample, since a loop over a bag would mispredict.
        for index in range(count, count + stop - start):
            bag_of[uint64(index)] = 0
        for sample in range(bags_each):
            bag_of[uint64(count + offsets[uint64(bag + first + sample)] - start)] = sample
        sample = 0
        for position in range(start, stop):
            target, piece, bad = locate(item(ids, position), slot, ranges)
            sample = max(sample, bag_of[uint64(count)])
            targets[uint64(count)] = ZERO_ROW if bad and not clamp else target
            bag_of[uint64(count)] = piece * bags_each + sample + 1
            ends[uint64(piece * bags_each + sample + 2)] += 1
            bad_ids += bad
            count += 1
    total = 0
    for index in range(len(ends)):
        total += ends[index]
        ends[index] = total
    count = 0
    for slot in slots:
        bag = key_of[slot.output] * size
        start, stop = offsets[bag + first], offsets[bag + last]
        if slot.ranges > 1:
            for position in range(start, stop):
                cursor = uint64(bag_of[uint64(count)])
                to = uint64(ends[cursor])
                ends[cursor] += 1
                rows[to] = targets[uint64(count)]
                if len(factors):
                    factors[to] = weights[uint64(position)]
                if not pooled:
                    positions[to] = position - offsets[bag]
                count += 1
            continue
        base = ranges[slot.first_range].piece * bags_each + 1
        shift = ends[base] - start
        for position in range(start, stop):
            target, _, bad = locate(item(ids, position), slot, ranges)
            to = uint64(position + shift)
            rows[to] = ZERO_ROW if bad and not clamp else target
            if len(factors):
                factors[to] = weights[uint64(position)]
            if not pooled:
                positions[to] = position - offsets[bag]
            bad_ids += bad and slot.first_column == 0
        for sample in range(bags_each):
            end = offsets[uint64(bag + first + sample + 1)] if pooled else stop
            ends[uint64(base + sample)] = end + shift
    return bad_ids
