"""Joins the kernels' pooled answers into one tensor on the output device."""

from collections.abc import Mapping, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np
import torch

from shardplan_torch._layout import OUTPUT_DTYPES, KernelLayout
from shardplan_torch._lookup.batch import Array, Batch
from shardplan_torch._lookup.columns import Columns, Run
from shardplan_torch._lookup.merge_at_once import AtOnce, Interleaver
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.routing import Answers
from shardplan_torch._transfer import move


class _Steps(NamedTuple):
    """What becomes of one answer. The first to reach some columns is copied, and others added."""

    copied: Columns | None
    cleared: Columns | None
    added: Columns | None


class BagMerge:
    """The merger of a pooled module, which picks its method by the batch size."""

    def __init__(
        self, kernels: Sequence[KernelLayout], outputs: Outputs, device: torch.device
    ) -> None:
        """`kernels` are in the order that their answers arrive."""
        self._outputs = outputs
        self._device = device
        self._width = outputs.first_columns[-1]
        self._sum_dtype = kernels[0].dtype
        self._dtype = OUTPUT_DTYPES[outputs.module.output_dtype]
        runs = [self._runs(kernel) for kernel in kernels]
        reached: set[int] = set()
        self._steps = {k: self._plan(*r, reached) for k, r in zip(kernels, runs, strict=True)}
        # Answers that each span the whole output are best added as they come.
        alike = all(step.is_everything for steps in self._steps.values() for step in steps if step)
        self._at_once = None
        if device.type == "cpu" and not alike and not any(kernel.copies for kernel in kernels):
            every = [whole + partial for whole, partial in runs]
            self._at_once = AtOnce(every, self._width, self._sum_dtype)
        # In a large batch, whole columns are interleaved, and then the steps do what is left.
        wholes = [
            whole for kernel, (whole, _) in zip(kernels, runs, strict=True) if not kernel.copies
        ]
        self._interleaver = None
        if device.type == "cpu" and sum(map(bool, wholes)) > 1:
            self._interleaver = Interleaver(wholes, self._width, self._sum_dtype)
            reached.clear()
            self._later_steps = {
                kernel: self._plan(whole if kernel.copies else [], partial, reached)
                for kernel, (whole, partial) in zip(kernels, runs, strict=True)
            }
        means = outputs.unaveraged(kernels[0])
        self._unaveraged = np.array(means)
        self._averages = any(means)
        self._unit = gcd(*outputs.widths)
        self._unit_outputs = np.arange(len(means)).repeat(np.array(outputs.widths) // self._unit)

    def __call__(self, batch: Batch, answers: Answers) -> list[torch.Tensor]:
        samples = batch.size
        if self._at_once is not None and self._at_once.suits(samples):
            out = self._at_once(samples, [answer for _, answer in answers])
        elif self._interleaver is not None and samples > self._interleaver.few_samples:
            arrived = list(answers)
            out = self._interleaver(samples, [a for share, a in arrived if not share.kernel.copies])
            out = self._one_by_one(samples, arrived, self._later_steps, out)
        else:
            out = self._one_by_one(samples, answers, self._steps)
        if self._averages:
            scales = torch.from_numpy(self._mean_scales(batch).take(self._unit_outputs, 0))
            units = out.view(samples, len(self._unit_outputs), self._unit)
            units.mul_(move(scales, self._device).T.unsqueeze(2))
        return [out if self._dtype is self._sum_dtype else out.to(self._dtype)]

    def _one_by_one(
        self,
        samples: int,
        answers: Answers,
        steps: Mapping[KernelLayout, _Steps],
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The output device stages one answer at a time, as the plan's memory promise says."""
        for share, answer in answers:
            answer = move(answer, self._device)
            copied, cleared, added = steps[share.kernel]
            if out is None and copied and copied.is_everything and not share.kernel.copies:
                out = answer
                continue
            if out is None:
                out = self._empty(samples)
            if copied:
                copied.copy(out[share.samples] if share.kernel.copies else out, answer)
            if cleared:
                cleared.clear(out)
            if added:
                added.add(out, answer)
            del answer  # before the next one is made
        return self._empty(samples) if out is None else out

    def _mean_scales(self, batch: Batch) -> Array:
        """`[outputs, samples]` factors that turn sums into means, as FBGEMM rounds them."""
        lengths = batch.lengths.take(batch.key_of, 0) * self._unaveraged[:, None]
        scales: Array = np.reciprocal(np.maximum(lengths, 1).astype(np.float32))
        return scales

    def _empty(self, samples: int) -> torch.Tensor:
        return torch.empty(samples, self._width, dtype=self._sum_dtype, device=self._device)

    def _runs(self, kernel: KernelLayout) -> tuple[list[Run], list[Run]]:
        """The answer's columns that are final, and those that are partial sums."""
        whole: list[Run] = []
        partial: list[Run] = []
        source = 0
        for stack in kernel.stacks:
            for output, stored in self._outputs.of_stack(stack):
                target = self._outputs.first_columns[output] + stored.shard.offsets[1]
                (partial if stack.by_rows else whole).append(Run(source, target, stack.columns))
                source += stack.columns
        return whole, partial

    def _plan(self, whole: list[Run], partial: list[Run], reached: set[int]) -> _Steps:
        first = [run for run in partial if run.target not in reached]
        reached.update(run.target for run in partial)
        if first == partial:
            return _Steps(self._columns(whole + partial), None, None)
        return _Steps(self._columns(whole), self._columns(first), self._columns(partial))

    def _columns(self, runs: list[Run]) -> Columns | None:
        return Columns(runs, self._width, self._device) if runs else None
