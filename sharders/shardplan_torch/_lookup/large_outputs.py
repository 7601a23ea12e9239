"""Memory for large outputs. glibc gives a block of 32 MiB or more back to the system as soon as it
is freed, and the next call would spend longer on page faults than on its lookup."""

import mmap
import weakref
from collections import deque

import numpy as np
import torch

from shardplan_torch._ranks.memory import on_huge_pages

LARGE_BYTES = 16 << 20


class LargeOutputs:
    """Keeps the memory of the last two that were dropped. Threads may share it."""

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=2)

    def empty(self, height: int, width: int, dtype: torch.dtype) -> torch.Tensor:
        size = height * width * dtype.itemsize
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = on_huge_pages(size + size // 8)  # the next batch may have some more ids
        array = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(array, self._spare.append, memory).atexit = False
        return torch.from_numpy(array).view(dtype).view(height, width)
