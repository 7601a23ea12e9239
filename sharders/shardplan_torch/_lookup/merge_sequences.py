"""Joins the kernels' rows into one tensor per output, on the output device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardplan_torch._layout import KernelLayout
from shardplan_torch._lookup.batch import Array, Batch
from shardplan_torch._lookup.columns import as_units
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.routing import Answers, Share
from shardplan_torch._transfer import move


class _Served(NamedTuple):
    """The outputs of a kernel's uncut stacks, in the order of its answer's rows."""

    outputs: Array
    first_columns: Array
    complete: bool  # the kernel has all their columns and samples


class SequenceMerge:
    """The merger of a sequence module. An output that one kernel made complete is a view of that
    kernel's answer. The others are assembled in one buffer, one below the other."""

    def __init__(
        self,
        kernels: Sequence[KernelLayout],
        outputs: Outputs,
        by_rows: Array,
        device: torch.device,
    ) -> None:
        self._device = device
        self._dtype = kernels[0].dtype
        self._width = outputs.widths[0]
        self._served = {kernel: _served(kernel, outputs) for kernel in kernels}
        served = self._served.values()
        complete = [output for s in served if s.complete for output in s.outputs.tolist()]
        pieced = {output for s in served if not s.complete for output in s.outputs.tolist()}
        # Those cut by rows come first, since their rows' positions count from there.
        self._assembled = np.array([*by_rows, *sorted(pieced)], np.intp)
        self._order = np.argsort([*complete, *self._assembled]).tolist()

    def __call__(self, batch: Batch, answers: Answers) -> list[torch.Tensor]:
        counts = batch.counts[batch.key_of]
        sizes = counts[self._assembled].tolist()
        if sizes:
            buffer = torch.empty(sum(sizes), self._width, dtype=self._dtype, device=self._device)
        parts: list[torch.Tensor] = []
        for share, answer in answers:
            answer = move(answer, self._device)
            outputs, _, complete = self._served[share.kernel]
            if share.positions is not None and len(outputs):
                cut = len(share.positions)
                answer, rows = answer.unsafe_split_with_sizes([answer.shape[0] - cut, cut])
                _scatter(buffer, share.positions, rows)
            elif share.positions is not None:
                _scatter(buffer, share.positions, answer)
            if len(outputs) and complete:
                parts += answer.unsafe_split_with_sizes(counts[outputs].tolist())
            elif len(outputs):
                self._piece_in(buffer, batch, share, answer)
            del answer  # before the next one is made
        if sizes:
            parts += buffer.unsafe_split_with_sizes(sizes)
        return [parts[index] for index in self._order]

    def _piece_in(
        self, buffer: torch.Tensor, batch: Batch, share: Share, answer: torch.Tensor
    ) -> None:
        """Places some columns, or some samples, of several outputs."""
        outputs, first_columns, _ = self._served[share.kernel]
        buffer_ends = np.empty(len(batch.key_of), np.int64)
        buffer_ends[self._assembled] = batch.counts[batch.key_of[self._assembled]].cumsum()
        mine = batch.samples(share.samples.start, share.samples.stop)
        keys = batch.key_of[outputs]
        counts, later = mine.counts[keys], (batch.ends - mine.ends)[keys]
        rows = (buffer_ends[outputs] - later - counts.cumsum()).repeat(counts)
        rows += np.arange(len(rows))
        width = answer.shape[1]
        if self._width % width == 0 and not (first_columns % width).any():
            units = rows * (self._width // width) + (first_columns // width).repeat(counts)
            _scatter(buffer.view(-1, width), units, answer)
            return
        start = 0
        for column, count in zip(first_columns.tolist(), counts.tolist(), strict=True):
            if count:
                target = buffer.narrow(0, rows.item(start), count).narrow(1, column, width)
                target.copy_(answer.narrow(0, start, count))
            start += count


def _served(kernel: KernelLayout, outputs: Outputs) -> _Served:
    uncut = (stack for stack in kernel.stacks if not stack.by_rows)
    pairs = [(o, s.shard.offsets[1]) for stack in uncut for o, s in outputs.of_stack(stack)]
    numbers, columns = np.array(pairs, np.intp).reshape(-1, 2).T.copy()
    return _Served(numbers, columns, not kernel.copies and kernel.columns == outputs.widths[0])


def _scatter(target: torch.Tensor, positions: Array, rows: torch.Tensor) -> None:
    if not len(positions):
        return
    if target.is_cpu:
        width = target.shape[1]
        as_units(target, width).reshape(-1)[positions] = as_units(rows, width).reshape(-1)
    else:
        target.index_copy_(0, move(torch.from_numpy(positions), target.device), rows)
