"""The step from an id to its row's place, which the fused lookup and the router share.

Indexes are unsigned where it matters, since Numba tests each signed one for being negative.
"""

from typing import Any

import numba
import numpy as np
from numpy import uint64

from shardplan_torch._fused.jit import inlined
from shardplan_torch._fused.slots import Array

Either = tuple[Array, Array]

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
def locate(id_: int, slot: Any, ranges: Array) -> tuple[Any, Any, bool]:
    """The target and the piece of the row that is nearest to an id, and whether the id is bad."""
    row = min(max(id_, 0), slot.rows - 1)
    low, count = slot.first_range, slot.ranges
    while count > 1:
        half = count >> 1
        # A binary search with no branch, which random ids would mispredict half of the time.
        low += half & ((ranges[uint64(low + half)].first_row - 1 - row) >> 63)
        count -= half
    found = ranges[uint64(low)]
    if _CHECKED and not 0 <= row - found.first_row < found.rows:
        raise IndexError("a row is outside its shard")
    return found.base + row * found.step, found.piece, row != id_
