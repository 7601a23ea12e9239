"""A cpu rank's kernel: the fused lookup, on a job that was routed to it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from shardplan._schema import row_bytes, scale_bias_bytes
from shardplan_torch._fused.copy_loop import compiled_copy
from shardplan_torch._fused.fused_pass import FusedPass
from shardplan_torch._fused.locate import either
from shardplan_torch._fused.slots import Array, Bags, Slot, as_arrays
from shardplan_torch._layout import KernelLayout
from shardplan_torch._ranks.memory import ShardRows
from shardplan_torch._ranks.protocol import Job
from shardplan_torch._transfer import HOST


class FusedKernel:
    """A `KernelLayout` bound to its shards. Each of its stacks is read as one table."""

    def __init__(self, layout: KernelLayout, shards: Sequence[ShardRows], threads: int) -> None:
        self._layout = layout
        slots, listed, cuts = defaultdict(list), [], []
        for number, stack in enumerate(layout.slots):
            ranges = [shards[x.index].as_range(x.first_row) for x in stack.shards]
            skipped = shards[stack.shards[0].index].skipped_columns
            slot = Slot(number, 0, stack.columns, ranges, layout.averages, skipped)
            slots[stack.data_type].append(slot)
            listed.append(slot)
            header, widths = scale_bias_bytes(stack.data_type), (skipped, stack.columns)
            cuts.append([header, *(row_bytes(stack.data_type, x, "cpu") - header for x in widths)])
        (self._slots, self._ranges), self._cuts = as_arrays(listed), np.array(cuts)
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

    def with_stored_rows(self, job: Job, as_rows: Array) -> list[torch.Tensor]:
        """The stored rows of the marked slots' ids, and the answer of the other slots alone."""
        layout, bounds = self._layout, job.slot_bounds(len(self._keys))
        counts, size = bounds[1:] - bounds[:-1], (len(job.offsets) - 1) // len(self._keys)
        row_sizes = (self._cuts[:, 0] + self._cuts[:, 2]) * as_rows
        rows = torch.empty(int(counts @ row_sizes), dtype=torch.uint8, device=HOST)
        chosen, zero_row = self._slots.compress(as_rows), self._pass.zero_row
        arguments = self._ranges, self._cuts, zero_row, either(job.ids), bounds, rows.data_ptr()
        compiled_copy()(chosen, *arguments)
        if as_rows.all():
            return [rows]
        parts = self._slots["columns"] * ~as_rows * (1 if layout.module.pooled else counts)
        ends = parts.cumsum()
        height, width = (
            (size, ends[-1]) if layout.module.pooled else (counts @ ~as_rows, layout.columns)
        )
        answer = torch.empty(int(height), int(width), dtype=layout.dtype, device=HOST)
        bags = Bags(size, job.ids, job.weights, job.offsets.astype(np.int64), self._keys)
        self._pass.part(~as_rows)(bags, ends - parts, answer)
        return [rows, answer]
