"""The router: it turns a batch into one job for each kernel on a GPU, in a worker, or with outputs
that stay in pieces. What does not depend on the batch is worked out once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from shardplan import BatchError
from shardplan._schema import RankId
from shardplan._xla import tile_bounds
from shardplan_torch._fused.batch_loops import compiled_sort
from shardplan_torch._fused.row_order import Orders
from shardplan_torch._fused.slots import Array, Bags, Range, Routes, Slot, as_arrays
from shardplan_torch._layout import INT32_MAX, KernelLayout
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._ranks.protocol import Job


class Share(NamedTuple):
    """A kernel's job, and what the merger must know to place its answer."""

    kernel: KernelLayout
    job: Job
    samples: slice
    # For sequences: the rows of each piece in the answer, and each row's place in its output.
    heights: Array
    positions: Array


class Router:
    """Splits a batch into one `Share` for each of these kernels of a module."""

    def __init__(
        self, kernels: Sequence[KernelLayout], outputs: Outputs, orders: Orders, clamp: bool
    ) -> None:
        once = [kernel for kernel in kernels if not kernel.copies]
        self._once = _Sorter(once, outputs, orders, clamp) if once else None
        # The copies of some data-parallel tables, in the order in which they share the samples.
        copies = defaultdict(list)
        for kernel in kernels:
            if kernel.copies:
                tables = kernel.copies, kernel.stacks[0].shards[0].table.name
                copies[tables].append((kernel.copies.index(kernel.place), kernel))
        self._copies = [
            [
                (kernel.place, _Sorter([kernel], outputs, orders, clamp))
                for _, kernel in sorted(group)
            ]
            for group in copies.values()
        ]

    def route(self, batch: Bags, is_up: Callable[[RankId], bool]) -> tuple[list[Share], int]:
        """The shares, and the number of bad ids in them."""
        shares, bad_ids = self._once(batch, 0, batch.size) if self._once else ([], 0)
        for copies in self._copies:
            # With every copy down, the first is asked all the same, and gives the reason.
            up = [sorter for place, sorter in copies if is_up(place)] or [copies[0][1]]
            for index, sorter in enumerate(up):
                first, last = tile_bounds(batch.size, len(up), index)
                if first < last:
                    more, bad = sorter(batch, first, last)
                    shares, bad_ids = shares + more, bad_ids + bad
        return shares, bad_ids


class _Sorter:
    """Sorts the ids of a run of samples into some kernels' pieces, and cuts them into jobs."""

    def __init__(
        self, kernels: Sequence[KernelLayout], outputs: Outputs, orders: Orders, clamp: bool
    ) -> None:
        self._kernels, self._module = kernels, outputs.module
        own = [outputs.pieces(kernel) for kernel in kernels]
        self._spans = list(pairwise(accumulate(map(len, own), initial=0)))
        # A sequence job has one bag for each stack. These are the pieces that the bags start at.
        self._stack_starts = [
            np.searchsorted([piece.stack for piece in pieces], range(len(kernel.stacks) + 1))
            for kernel, pieces in zip(kernels, own, strict=True)
        ]
        ranges = defaultdict(list)
        for number, piece in enumerate(piece for pieces in own for piece in pieces):
            for stored in piece.shards:
                top = stored.shard.offsets[0]
                found = Range(top, stored.rows, stored.first_row - top, 1, number)
                ranges[piece.output, piece.first_column, piece.columns].append(found)
        listed = [
            Slot(*where, found, order=orders.get(outputs.all[where[0]].table.name))
            for where, found in ranges.items()
        ]
        ordered = {number: slot.order for number, slot in enumerate(listed) if slot.order}
        slots, all_ranges = as_arrays(listed)
        highest = max(slots["rows"].max(), *(s.rows for kernel in kernels for s in kernel.stacks))
        dtype = np.dtype(np.int32 if highest <= INT32_MAX else np.int64)
        pieces = self._spans[-1][1]
        self._routes = Routes(slots, all_ranges, pieces, self._module.pooled, clamp, dtype, ordered)
        self._outputs = slots["output"].copy()
        self._sort = compiled_sort(dtype, bool(ordered))

    def __call__(self, batch: Bags, first: int, last: int) -> tuple[list[Share], int]:
        first_bags, pooled = batch.key_of[self._outputs] * batch.size, self._routes.pooled
        total = int((batch.offsets[last:][first_bags] - batch.offsets[first:][first_bags]).sum())
        bags_each = last - first if pooled else 1
        if max(total, self._routes.pieces * bags_each + 2) > INT32_MAX:
            raise BatchError(
                f"this batch has 2^31 or more ids or bags for module {self._module.path!r} to "
                "route. Split the batch"
            )
        rows, offsets, weights, positions, bad = self._sort(self._routes, batch, first, last, total)
        shares = []
        for kernel, (low, high), stacks in zip(
            self._kernels, self._spans, self._stack_starts, strict=True
        ):
            mine = offsets[low * bags_each : high * bags_each + 1]
            ids = slice(mine.item(0), mine.item(-1))
            mine = mine - ids.start if ids.start else mine
            factors = None if weights is None else weights[ids]
            job = Job(kernel.index, rows[ids], mine if pooled else mine[stacks], factors)
            heights = mine[:0] if pooled else mine[1:] - mine[:-1]
            shares.append(Share(kernel, job, slice(first, last), heights, positions[ids]))
        return shares, bad
