"""A cpu rank's kernel: the fused lookup, on a job that was routed to it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from shardplan_torch._fused.fused_pass import FusedPass
from shardplan_torch._fused.slots import Bags, Slot
from shardplan_torch._layout import KernelLayout
from shardplan_torch._ranks.memory import ShardRows
from shardplan_torch._ranks.protocol import Job
from shardplan_torch._transfer import HOST


class FusedKernel:
    """A `KernelLayout` bound to its shards. Each of its stacks is read as one table."""

    def __init__(self, layout: KernelLayout, shards: Sequence[ShardRows], threads: int) -> None:
        self._layout = layout
        slots = defaultdict(list)
        for number, stack in enumerate(layout.slots):
            ranges = [shards[x.index].as_range(x.first_row) for x in stack.shards]
            skipped = shards[stack.shards[0].index].skipped_columns
            slot = Slot(number, 0, stack.columns, ranges, layout.averages, skipped)
            slots[stack.data_type].append(slot)
        self._pass = FusedPass(layout.module, slots, shards, clamp=False, threads=threads)
        self._keys = np.arange(len(layout.slots))
        self._first_columns = np.array([0, *accumulate(stack.columns for stack in layout.slots)])

    def __call__(self, job: Job) -> torch.Tensor:
        layout, bounds = self._layout, job.offsets.astype(np.int64)
        shape = layout.answer_shape(len(job.ids), len(bounds))
        answer = torch.empty(shape, dtype=layout.dtype, device=HOST)
        bags = Bags((len(bounds) - 1) // len(self._keys), job.ids, job.weights, bounds, self._keys)
        firsts = self._first_columns if layout.module.pooled else bounds * layout.columns
        self._pass(bags, firsts, answer)
        return answer
