"""The fused lookup's step for disk shards: it asks for a batch's cold pages before it reads them.

Asking is a system call, which takes as long as a hundred warm rows. So a note, which
`_store/pages.py` describes, has a bit for each page that has been asked for, and a warm row costs
only the test of that bit. The system drops pages without saying so. That shows as a read from the
disk that nobody asked for, and the note is then cleared. No answer depends on the note.
"""

import mmap
import resource
from typing import Any

import numba
import numpy as np
from numpy import uint64

from shardplan_torch._fused.jit import INT, allocating, called, inlined
from shardplan_torch._fused.slots import Array
from shardplan_torch._fused.vectors import pointer_to

#: The int64s in Linux's `struct rusage`.
USAGE_FIELDS = 18
_RU_INBLOCK = 11
_RUSAGE_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_PAGE_BITS = mmap.PAGESIZE.bit_length() - 1
_HEADER_BYTES = 16

_C_INT = numba.types.intc
_madvise = numba.types.ExternalFunction("madvise", _C_INT(INT, INT, _C_INT))
_getrusage = numba.types.ExternalFunction("getrusage", _C_INT(_C_INT, INT))


@inlined
def note_of(slot: Any, ranges: Array) -> int:
    """The address of the note of a slot's disk shards, or 0 if it has none."""
    note = 0
    for index in range(slot.first_range, slot.first_range + slot.ranges):
        note = max(note, ranges[index].pages)
    return note


@allocating
def any_cold(note: int, rows: Array, row_bytes: int) -> bool:
    """Whether a row at any of these addresses has a page that has not been asked for."""
    start, size, bits = _read(note)
    for row in rows:
        if uint64(row - start) < uint64(size) and _is_cold(bits, row - start, row_bytes):
            return True
    return False


@allocating
def ask_for(note: int, rows: Array, row_bytes: int) -> None:
    """Starts reading the cold ones of the rows at these addresses, and does not wait."""
    start, size, bits = _read(note)
    for row in rows:
        if uint64(row - start) < uint64(size) and _is_cold(bits, row - start, row_bytes):
            first, last = (row - start) >> _PAGE_BITS, (row - start + row_bytes - 1) >> _PAGE_BITS
            length = (last + 1 - first) << _PAGE_BITS
            _madvise(start + (first << _PAGE_BITS), length, mmap.MADV_WILLNEED)
            # Threads may undo each other's bits. Those pages are then asked for once more.
            for page in range(first, last + 1):
                bits[page >> 3] |= 1 << (page & 7)


@allocating
def clear(note: int) -> None:
    _read(note)[2][:] = 0


@called
def blocks_read(usage: Array) -> int:
    """How much this thread has read from any disk. `usage` is room for `USAGE_FIELDS`."""
    _getrusage(_RUSAGE_THREAD, usage.ctypes.data)
    blocks: int = usage[_RU_INBLOCK]
    return blocks


@allocating
def _read(note: int) -> tuple[int, int, Array]:
    start, size = numba.carray(pointer_to(note), _HEADER_BYTES, np.uint8).view(np.int64)
    length = ((size - 1) >> (_PAGE_BITS + 3)) + 1
    return start, size, numba.carray(pointer_to(note + _HEADER_BYTES), length, np.uint8)


@inlined
def _is_cold(bits: Array, offset: int, row_bytes: int) -> bool:
    """Whether a row has a page that has not been asked for. A row that is longer than a page is
    judged by its two ends."""
    first, last = offset >> _PAGE_BITS, (offset + row_bytes - 1) >> _PAGE_BITS
    asked = (bits[uint64(first >> 3)] >> (first & 7)) & (bits[uint64(last >> 3)] >> (last & 7))
    return not asked & 1
