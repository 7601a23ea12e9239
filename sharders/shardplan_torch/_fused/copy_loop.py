"""The loop that copies the rows of a job's ids as they are stored, for a launcher to decode."""

from functools import cache
from typing import Any

import numba
import numpy as np

from shardplan_torch._fused import jit, paging
from shardplan_torch._fused.jit import EITHER, INT, INTS, RANGES, SLOTS
from shardplan_torch._fused.locate import Either, locate
from shardplan_torch._fused.slots import Array
from shardplan_torch._fused.vectors import LOOKAHEAD, prefetch

_memcpy = numba.types.ExternalFunction("memcpy", INT(INT, INT, INT))


@cache
def compiled_copy() -> Any:
    arguments = SLOTS, RANGES, INT[:, ::1], INT, EITHER, INTS, INT
    return jit.compiled(_copy_rows, *arguments)


def _copy_rows(
    slots: Array, ranges: Array, cuts: Array, zero_row: int, ids: Either, bounds: Array, out: int
) -> None:
    """Writes these slots' rows, one after another, from the address `out` on.

    The ids of output `n` start at `bounds[n]`. `cuts[n]` has the bytes of a row's scale and bias,
    those to skip after them, and those to take then.
    """
    count = note = 0
    for slot in slots:
        count += bounds[slot.output + 1] - bounds[slot.output]
    rows, pieces = np.full(count + LOOKAHEAD, zero_row), np.empty(count, np.int64)
    usage, at = np.empty(paging.USAGE_FIELDS, np.int64), 0
    for slot in slots:
        found = rows[at : at + bounds[slot.output + 1] - bounds[slot.output]]
        locate(ids, bounds[slot.output], slot, ranges, None, False, zero_row, found, pieces)
        if paging.note_of(slot, ranges):
            note = paging.note_of(slot, ranges)
            paging.ask_for(note, found, ranges[slot.first_range].step)
        at += len(found)
    blocks, at = paging.blocks_read(usage) if note else 0, 0
    for slot in slots:
        header, skipped, taken = cuts[slot.output]
        for _ in range(bounds[slot.output + 1] - bounds[slot.output]):
            prefetch(rows[at + LOOKAHEAD])
            if skipped:
                _memcpy(out, rows[at], header)
                _memcpy(out + header, rows[at] + header + skipped, taken)
            else:
                _memcpy(out, rows[at], header + taken)
            at, out = at + 1, out + header + taken
    if note and paging.blocks_read(usage) > blocks:
        paging.clear(note)
