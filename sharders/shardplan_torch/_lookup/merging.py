"""The merger: it joins the direct lookup and the kernels' answers on the output device.

Answers are taken one at a time, so the device stages only one, as the plan's memory promise says.
"""

from collections.abc import Iterable, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardplan_torch._fused.slots import Array, Bags
from shardplan_torch._layout import OUTPUT_DTYPES, KernelLayout
from shardplan_torch._lookup.batch import bag_lengths, id_counts
from shardplan_torch._lookup.direct import DirectLookup
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.routing import Share
from shardplan_torch._rows.quantize import rounded
from shardplan_torch._transfer import HOST, move

Answers = Iterable[tuple[Share, Tensor]]
# Adjacent columns of a pooled output: the first, and how many.
_Run = tuple[int, int]


class _Columns:
    """Where an answer's columns go in a pooled output."""

    def __init__(self, runs: Sequence[_Run], width: int, device: torch.device) -> None:
        self.count = sum(columns for _, columns in runs)
        # They are moved by one indexed call, in the widest unit that they all consist of.
        self._unit = unit = gcd(width, *(size for run in runs for size in run))
        units = [at // unit for first, n in runs for at in range(first, first + n, unit)]
        self._index = torch.tensor(units, dtype=torch.int64, device=device)
        self.is_everything = units == list(range(width // unit))

    def copy(self, out: Tensor, answer: Tensor) -> None:
        _put(self._in_units(out), self._index, self._in_units(answer))

    def add(self, out: Tensor, answer: Tensor) -> None:
        if self.is_everything:
            out.add_(answer)
        else:
            self._in_units(out).index_add_(1, self._index, self._in_units(answer))

    def _in_units(self, matrix: Tensor) -> Tensor:
        return matrix.view(matrix.shape[0], matrix.shape[1] // self._unit, self._unit)


class _ColumnMoves(NamedTuple):
    """What becomes of a pooled answer: its first columns are copied, and the others added."""

    copied: _Columns
    added: _Columns
    is_output: bool  # it has the output's own shape and order, so the first such need not be moved


class BagMerger:
    """Makes a pooled module's one output tensor."""

    def __init__(
        self,
        kernels: Sequence[KernelLayout],
        direct: DirectLookup | None,
        outputs: Outputs,
        device: torch.device,
    ) -> None:
        self._direct, self._device = direct, device
        self._width, widths = outputs.first_columns[-1], np.array(outputs.widths)
        self._dtype = OUTPUT_DTYPES[outputs.module.output_dtype]
        self._sum_dtype = kernels[0].dtype if kernels else self._dtype
        self._steps = {}
        self._unaveraged = np.zeros(len(widths), bool)
        for kernel in kernels:
            whole: list[_Run] = []
            partial: list[_Run] = []
            for piece in outputs.pieces(kernel):
                run = outputs.first_columns[piece.output] + piece.first_column, piece.columns
                (partial if piece.by_rows else whole).append(run)
                self._unaveraged[piece.output] = outputs.is_unaveraged(piece.output, kernel)
            self._steps[kernel] = self._plan(whole, partial, all_samples=not kernel.copies)
        self._new = torch.zeros if any(s.added.count for s in self._steps.values()) else torch.empty
        self._averages = bool(self._unaveraged.any())
        self._unit = gcd(*outputs.widths)
        self._unit_outputs = np.arange(len(widths)).repeat(widths // self._unit)
        # On the host the direct lookup writes into the output. For a GPU it packs its columns.
        own = direct.outputs if direct and device != HOST else np.arange(len(widths))
        self._direct_columns = np.zeros(len(widths), np.int64)
        self._direct_columns[own] = widths[own].cumsum() - widths[own]
        runs = [(outputs.first_columns[output], outputs.widths[output]) for output in own]
        self._direct_steps = self._plan(runs, [], all_samples=True)

    def __call__(self, batch: Bags, answers: Answers) -> tuple[list[Tensor], int]:
        """The output, and the number of bad ids that the direct lookup met."""
        out, bad_ids, size = None, 0, batch.size
        if self._direct:
            steps = self._direct_steps
            own = self._new(size, steps.copied.count, dtype=self._sum_dtype, device=HOST)
            bad_ids = self._direct.bags(batch, self._direct_columns, own)
            out = self._place(None, size, slice(None), move(own, self._device), steps)
        for share, answer in answers:
            answer = move(answer, self._device)
            out = self._place(out, size, share.samples, answer, self._steps[share.kernel])
            del answer  # before the next one is made
        if out is None:
            out = self._new(size, self._width, dtype=self._sum_dtype, device=self._device)
        if self._averages:
            # FBGEMM rounds a mean as a product with the reciprocal.
            divisors = np.maximum(bag_lengths(batch) * self._unaveraged[:, None], 1)
            scales = np.reciprocal(divisors.astype(np.float32)).take(self._unit_outputs, 0)
            units = out.view(size, len(self._unit_outputs), self._unit)
            units.mul_(move(torch.from_numpy(scales), self._device).T.unsqueeze(2))
        return [rounded(out, self._dtype)], bad_ids

    def _place(
        self, out: Tensor | None, size: int, samples: slice, answer: Tensor, steps: _ColumnMoves
    ) -> Tensor:
        copied, added, is_output = steps
        if out is None and is_output:
            return answer
        if out is None:
            out = self._new(size, self._width, dtype=self._sum_dtype, device=self._device)
        if copied.count:
            copied.copy(out[samples], answer.narrow(1, 0, copied.count))
        if added.count:
            added.add(out, answer.narrow(1, copied.count, added.count))
        return out

    def _plan(self, whole: list[_Run], partial: list[_Run], all_samples: bool) -> _ColumnMoves:
        copied, added, both = (
            _Columns(runs, self._width, self._device) for runs in (whole, partial, whole + partial)
        )
        return _ColumnMoves(copied, added, all_samples and both.is_everything)


class _SequencePieces(NamedTuple):
    """The pieces of a sequence answer. The first are whole outputs, and the rest parts of some."""

    whole: list[int]
    outputs: Array  # of the rest
    first_columns: Array


class SequenceMerger:
    """Makes a sequence module's tensor for each output. One that a kernel or the direct lookup
    made whole is a view of that answer. The others are assembled in one buffer."""

    def __init__(
        self,
        kernels: Sequence[KernelLayout],
        direct: DirectLookup | None,
        outputs: Outputs,
        device: torch.device,
    ) -> None:
        self._direct, self._device = direct, device
        self._width = outputs.widths[0]
        self._dtype = OUTPUT_DTYPES[outputs.module.output_dtype]
        self._pieces = {}
        self._is_assembled = np.zeros(len(outputs.all), bool)
        for kernel in kernels:
            pieces = outputs.pieces(kernel)
            complete = not kernel.copies and kernel.columns == self._width
            whole = [piece.output for piece in pieces if complete and not piece.by_rows]
            rest = [(piece.output, piece.first_column) for piece in pieces[len(whole) :]]
            self._pieces[kernel] = _SequencePieces(
                whole, *np.array(rest, np.int64).reshape(-1, 2).T
            )
            self._is_assembled[self._pieces[kernel].outputs] = True
        self._assembled = np.flatnonzero(self._is_assembled)
        self._is_direct = np.isin(range(len(outputs.all)), direct.outputs if direct else [])

    def __call__(self, batch: Bags, answers: Answers) -> tuple[Sequence[Tensor], int]:
        """Each output's rows, and the number of bad ids that the direct lookup met."""
        counts, bad_ids = id_counts(batch), 0
        made: dict[int, Tensor] = {}
        if self._direct:
            rows, bad_ids = self._direct.sequences(batch, counts * self._is_direct, self._dtype)
            own = self._direct.outputs
            views = move(rows, self._device).unsafe_split_with_sizes(counts[own].tolist())
            if not self._pieces:
                return views, bad_ids
            made.update(zip(own.tolist(), views, strict=True))
        heights = counts * self._is_assembled
        tops = heights.cumsum() - heights
        buffer = torch.empty(heights.sum(), self._width, dtype=self._dtype, device=self._device)
        for share, answer in answers:
            whole, others, first_columns = self._pieces[share.kernel]
            sizes = share.heights[: len(whole)].tolist()
            answer, done = move(answer, self._device), sum(sizes)
            *done_outputs, rest = answer.unsafe_split_with_sizes([*sizes, answer.shape[0] - done])
            made.update(zip(whole, done_outputs, strict=True))
            if rest.shape[0]:
                corners = tops[others] * self._width + first_columns
                starts = corners.repeat(share.heights[len(whole) :])
                starts += share.positions[done:] * self._width
                # A window starts at every element, so one call places rows at any columns.
                windows = buffer.view(-1).unfold(0, rest.shape[1], 1)
                _put(windows, move(torch.from_numpy(starts), self._device), rest)
            del answer, rest  # before the next one is made
        views = buffer.unsafe_split_with_sizes(heights[self._assembled].tolist())
        made.update(zip(self._assembled.tolist(), views, strict=True))
        return [made[output] for output in range(len(counts))], bad_ids


def _put(target: Tensor, index: Tensor, source: Tensor) -> None:
    """`target[..., index, :] = source`."""
    if not target.is_cpu:
        target.index_copy_(-2, index, source)
        return
    # numpy copies the last dimension as one opaque element, three times as fast as torch indexes.
    unit = np.dtype((np.void, source.shape[-1] * source.itemsize))
    into, parts = (t.view(torch.uint8).numpy().view(unit)[..., 0] for t in (target, source))
    into[..., index.numpy()] = parts
