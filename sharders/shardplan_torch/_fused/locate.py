"""The step from an id to its row's place, which the fused lookup and the router share.

It checks the id, maps it to its stored row if the table has an order, and finds that row's range.
Indexes are unsigned where it matters, since Numba tests each signed one for being negative.
"""

from typing import Any

import numba
import numpy as np
from numpy import uint64

from shardplan_torch._fused.jit import called, inlined
from shardplan_torch._fused.map_loops import to_stored_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._fused.vectors import select

Either = tuple[Array, Array]

# Up to this many ranges, a vector comparison with each is quicker than a binary search.
_FEW_RANGES = 32
_CHECKED = bool(numba.config.BOUNDSCHECK)
_NO_INT32, _NO_INT64 = np.empty(0, np.int32), np.empty(0, np.int64)


def either(integers: Array) -> Either:
    """An int32 or int64 array, as compiled functions take it."""
    return (integers, _NO_INT64) if integers.itemsize == 4 else (_NO_INT32, integers)


@inlined
def item(integers: Either, index: int) -> Any:
    narrow, wide = integers
    return np.int64(narrow[uint64(index)]) if len(narrow) else wide[uint64(index)]


@inlined
def locate(
    ids: Either,
    start: int,
    slot: Any,
    ranges: Array,
    maps: bool | None,
    clamp: bool,
    nowhere: int,
    targets: Array,
    pieces: Array,
) -> int:
    """Fills `targets` for the ids from `start` on, and gives the number of bad ones.

    A bad id's target is `nowhere`, or with `clamp` the nearest row's. If the slot has several
    ranges, `pieces` is filled too, and a bad id that goes nowhere has the first range's.
    `maps` is None where no slot has an order, and their search is then not compiled in.
    """
    (narrow, wide), stop = ids, start + len(targets)
    own = ranges[slot.first_range : slot.first_range + slot.ranges]
    if len(narrow):
        return _locate(narrow[start:stop], slot, own, maps, clamp, nowhere, targets, pieces)
    return _locate(wide[start:stop], slot, own, maps, clamp, nowhere, targets, pieces)


@called
def _locate(
    ids: Array,
    slot: Any,
    ranges: Array,
    maps: bool | None,
    clamp: bool,
    nowhere: int,
    targets: Array,
    pieces: Array,
) -> int:
    """Fills `targets` for one slot's ids, and gives the number of bad ones. Each id is read once,
    since another thread could change it. The loops have no branches, and all but the searches are
    compiled to vector instructions."""
    bad_ids, step, last_row = 0, ranges[0].step, slot.rows - 1
    for index in range(len(targets)):
        id_ = ids[index]
        row = min(max(id_, 0), last_row)
        targets[index] = row if clamp or row == id_ else -1
        bad_ids += row != id_
    if maps is not None and slot.map_homes:
        to_stored_rows(targets, slot)
    if len(ranges) == 1:
        base = ranges[0].base
        for index in range(len(targets)):
            row = targets[index]
            targets[index] = base + row * step if row >= 0 else nowhere
        return bad_ids
    _find_ranges(targets, ranges, pieces)
    for index in range(len(targets)):
        row, found = targets[index], ranges[uint64(pieces[index])]
        if _CHECKED and row != -1 and not 0 <= row - found.first_row < found.rows:
            raise IndexError("a row is outside its shard")
        targets[index] = select(row >= 0, found.base + row * step, nowhere)
        pieces[index] = found.piece
    return bad_ids


@inlined
def _find_ranges(rows: Array, ranges: Array, found: Array) -> None:
    if len(ranges) <= _FEW_RANGES:
        found[: len(rows)] = 0
        for later in range(1, len(ranges)):
            first_row = rows.dtype.type(ranges[later].first_row)
            for index in range(len(rows)):
                found[index] += rows[index] >= first_row
        return
    for index in range(len(rows)):
        low, count = 0, len(ranges)
        while count > 1:
            half = count >> 1
            low = select(ranges[uint64(low + half)].first_row <= rows[index], low + half, low)
            count -= half
        found[index] = low
