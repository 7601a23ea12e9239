"""The pages of a mapped file whose rows are served from disk.

The system's page cache is the only cache. Left alone, it would read one cold page at a time, each
with megabytes around it. So reading ahead is turned off, and pages are asked for together.
"""

import mmap

import numpy as np
from numpy.typing import NDArray

_Rows = NDArray[np.uint8]


class Pages:
    """A mapping, and a note of which of its pages the lookups have asked the system for.

    `_fused/paging.py` keeps the note, which it finds at `address`: the mapping's first address and
    its size as int64, and then a bit for each page.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._start: int = np.frombuffer(memory, np.uint8).ctypes.data
        self._note = np.zeros(2 + -(-len(memory) // (64 * mmap.PAGESIZE)), np.int64)
        self._note[:2] = self._start, len(memory)
        self.address: int = self._note.ctypes.data

    def read_at_random(self, rows: _Rows) -> None:
        """Turns off reading ahead for these rows, which are a part of the mapping."""
        start = rows.ctypes.data - self._start
        before = start % mmap.PAGESIZE
        self._memory.madvise(mmap.MADV_RANDOM, start - before, before + rows.nbytes)

    def ask_for(self, rows: _Rows, chosen: NDArray[np.int64]) -> None:
        """Starts reading `rows[chosen]`, and does not wait. It is for all but lookups."""
        starts = rows.ctypes.data - self._start + chosen.astype(np.int64) * rows.shape[1]
        firsts, lasts = (at // mmap.PAGESIZE for at in (starts, starts + rows.shape[1] - 1))
        for first, last in dict(zip(firsts.tolist(), lasts.tolist(), strict=True)).items():
            size = (last + 1 - first) * mmap.PAGESIZE
            self._memory.madvise(mmap.MADV_WILLNEED, first * mmap.PAGESIZE, size)
