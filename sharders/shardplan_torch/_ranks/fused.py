"""A cpu rank's kernel: the fused lookup, on a job that was routed to it."""

from collections import defaultdict
from itertools import accumulate

import numpy as np
import torch

from shardplan_torch._fused.fused_pass import FusedPass
from shardplan_torch._fused.slots import Bags, Range, Slot
from shardplan_torch._layout import KernelLayout
from shardplan_torch._transfer import HOST


class FusedKernel:
    """A `KernelLayout` bound to its buffer. Each of its stacks is read as one table."""

    def __init__(self, layout: KernelLayout, buffer: torch.Tensor, threads: int) -> None:
        self._layout = layout
        slots = defaultdict(list)
        for number, stack in enumerate(layout.slots):
            top = stack.shards[0]
            rows = Range(0, stack.rows, buffer.data_ptr() + top.byte_offset, top.row_bytes)
            slots[stack.data_type].append(Slot(number, 0, stack.columns, [rows], layout.averages))
        self._pass = FusedPass(layout.module, slots, [buffer], clamp=False, threads=threads)
        self._keys = np.arange(len(layout.slots))
        self._first_columns = np.array([0, *accumulate(stack.columns for stack in layout.slots)])

    def __call__(
        self, ids: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        layout, bounds = self._layout, offsets.numpy().astype(np.int64)
        shape = layout.answer_shape(ids.numel(), len(bounds))
        answer = torch.empty(shape, dtype=layout.dtype, device=HOST)
        size = (len(bounds) - 1) // len(self._keys)
        bags = Bags(
            size, ids.numpy(), None if weights is None else weights.numpy(), bounds, self._keys
        )
        firsts = self._first_columns if layout.module.pooled else bounds * layout.columns
        self._pass(bags, firsts, answer)
        return answer
