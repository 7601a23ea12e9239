"""Turns a batch into one job per kernel. What does not depend on the batch is worked out once."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from shardplan._schema import RankId
from shardplan._xla import tile_bounds
from shardplan_torch._layout import KernelLayout
from shardplan_torch._lookup.batch import Array, Batch
from shardplan_torch._lookup.by_even_rows import ByEvenRows
from shardplan_torch._lookup.by_rows import ByRows
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.parts import Part, cut, join, offsets_of
from shardplan_torch._ranks.protocol import ZERO_ROW, Job


class Share(NamedTuple):
    """A kernel's job, and what the merge must know to place its answer."""

    kernel: KernelLayout
    job: Job
    samples: slice
    positions: Array | None  # for sequences: where the rows of its by-rows stacks belong


Answers = Iterable[tuple[Share, Tensor]]


class Whole:
    """Routes to stacks that hold all rows of their tables, and so take all ids of a feature."""

    def __init__(self, kernels: Sequence[KernelLayout], outputs: Outputs) -> None:
        self._pooled = outputs.module.pooled
        stacks = [stack for kernel in kernels for stack in kernel.stacks if not stack.by_rows]
        served = [outputs.of_stack(stack) for stack in stacks]
        self.outputs = np.array([output for items in served for output, _ in items], np.intp)
        self._first_rows = np.array([stored.first_row for items in served for _, stored in items])
        self._stack_bounds = np.cumsum([0, *map(len, served)], dtype=np.intp)
        slots = (sum(not slot.by_rows for slot in kernel.slots) for kernel in kernels)
        self._slot_bounds = list(accumulate(slots))

    def route(self, batch: Batch) -> list[Part]:
        keys = batch.key_of[self.outputs]
        values, weights, counts, ends = batch.gather(keys)
        if self._pooled and batch.size > 1:
            offsets = offsets_of(batch.lengths.take(keys, 0).ravel(), values.dtype)
            return cut((values, weights, offsets, None), self._slot_bounds, batch.size)
        offsets = np.zeros(len(ends) + 1, values.dtype if self._pooled else np.int64)
        offsets[1:] = ends
        if self._pooled:
            return cut((values, weights, offsets, None), self._slot_bounds, batch.size)
        rows = self._first_rows.repeat(counts)
        rows += values
        if batch.limits is None:
            rows[values == ZERO_ROW] = ZERO_ROW
        return cut((rows, None, offsets[self._stack_bounds], None), self._slot_bounds, 1)


class Copies:
    """Routes to data-parallel tables that share their ranks: each takes a run of the samples."""

    def __init__(self, kernels: Sequence[KernelLayout], outputs: Outputs) -> None:
        self.kernels = sorted(kernels, key=lambda kernel: kernel.copies.index(kernel.place))
        self._whole = Whole(kernels[:1], outputs)

    def route(self, batch: Batch, is_up: Callable[[RankId], bool]) -> list[Share]:
        # With every copy down, the first is asked all the same, and gives the reason.
        kernels = [kernel for kernel in self.kernels if is_up(kernel.place)] or self.kernels[:1]
        shares = []
        for index, kernel in enumerate(kernels):
            start, stop = tile_bounds(batch.size, len(kernels), index)
            if start < stop:
                parts = self._whole.route(batch.samples(start, stop))
                shares += _shares([kernel], parts, slice(start, stop))
        return shares


class Router:
    """Splits a batch into one `Share` for each of a module's kernels."""

    def __init__(self, kernels: Sequence[KernelLayout], outputs: Outputs) -> None:
        self._kernels = [kernel for kernel in kernels if not kernel.copies]
        self._whole = Whole(self._kernels, outputs)
        self.by_rows = ByRows(self._kernels, outputs)
        by_rows = ByEvenRows.of(self.by_rows, self._kernels, outputs) or self.by_rows
        self._routes = [route for route in (self._whole, by_rows) if len(route.outputs)]
        sharing: dict[tuple[tuple[RankId, ...], str], list[KernelLayout]] = {}
        for kernel in kernels:
            if kernel.copies:
                first_table = kernel.stacks[0].shards[0].table.name
                sharing.setdefault((kernel.copies, first_table), []).append(kernel)
        self.copies = [Copies(group, outputs) for group in sharing.values()]

    def route(self, batch: Batch, is_up: Callable[[RankId], bool]) -> list[Share]:
        """The kernels' shares in the order given, then those of data-parallel copies."""
        parts: list[Part] = []
        for route in self._routes:
            parts = list(map(join, parts, route.route(batch))) if parts else route.route(batch)
        shares = _shares(self._kernels, parts, slice(0, batch.size))
        for copies in self.copies:
            shares += copies.route(batch, is_up)
        return shares


def _shares(kernels: list[KernelLayout], parts: list[Part], samples: slice) -> list[Share]:
    shares = []
    for kernel, (rows, weights, offsets, positions) in zip(kernels, parts, strict=True):
        factors = None if weights is None else from_numpy(weights)
        job = Job(kernel.index, from_numpy(rows), from_numpy(offsets), factors)
        shares.append(Share(kernel, job, samples, positions))
    return shares
