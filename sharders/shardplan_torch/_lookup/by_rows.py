"""Routes each id of a row-wise table to the shard that holds its row.

The rows of all such outputs are numbered on one line of addresses, which the shards cut into
ranges. One search finds every id's range, however uneven the cuts, and one stable sort brings the
ids into their kernels' order.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardplan_torch._layout import KernelLayout
from shardplan_torch._lookup.batch import Array, Batch
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.parts import Part, cut, offsets_of
from shardplan_torch._ranks.protocol import ZERO_ROW

_GUIDE_BITS = 17
# Below this many ids, a binary search is quicker than the guide's extra passes.
_FEW_IDS = 256


class _Range(NamedTuple):
    """The addresses of one shard's rows, for one output."""

    start: int  # its first address
    first_row: int  # in its stack
    output: int  # among the outputs that are cut by rows
    slot: int  # among all kernels' by-rows slots
    bin: int  # ids are sorted by this: the kernel for bags, the slot for sequences


class ByRows:
    """The router for row-wise tables, however they are cut."""

    def __init__(self, kernels: Sequence[KernelLayout], outputs: Outputs) -> None:
        self._pooled = outputs.module.pooled
        names = {s.table.name for k in kernels for b in k.stacks if b.by_rows for s in b.shards}
        # A kernel's slots follow the plan's tables, and a stable sort keeps that order.
        order = [o for t in outputs.module.tables if t.name in names for o in outputs.of_table(t)]
        bounds = [0, *accumulate(outputs.all[output].table.num_embeddings for output in order)]
        self.outputs = np.array(order, np.intp)
        self._first_addresses = np.array(bounds[:-1], np.int64)
        slots = (sum(slot.by_rows for slot in kernel.slots) for kernel in kernels)
        self._slot_bounds = list(accumulate(slots))
        ranges = sorted(_ranges(kernels, outputs, order, bounds))
        starts, first_rows, owners, range_slots, bins = np.array(ranges, np.int64).reshape(-1, 5).T
        self._search = _Search(starts, bounds[-1])
        self._row_shifts = first_rows - starts
        self._range_slots = range_slots.copy()
        self._slot_shifts = range_slots - owners
        # numpy's stable sort is a radix sort for integers of up to 16 bits.
        self._bins = bins.astype(np.min_scalar_type(bins.max(initial=0)))
        self._slots = max(self._slot_bounds, default=0)
        self._slot_numbers = np.unique(self._bins)

    def route(self, batch: Batch) -> list[Part]:
        keys = batch.key_of[self.outputs]
        values, weights, counts, _ = batch.gather(keys)
        addresses = self._first_addresses.repeat(counts)
        addresses += np.maximum(values, 0) if batch.limits is None else values
        ranges = self._search.find(addresses)
        addresses += self._row_shifts.take(ranges)
        if batch.limits is None:
            addresses[values == ZERO_ROW] = ZERO_ROW
        bins = self._bins.take(ranges)
        order = bins.argsort(kind="stable")
        rows = addresses.take(order)
        if not self._pooled:
            offsets = np.full(self._slots + 1, len(rows))
            offsets[:-1] = bins.searchsorted(self._slot_numbers, sorter=order)
            return cut((rows, None, offsets, order), self._slot_bounds, 1)
        lengths = np.bincount(self._bags(batch, keys, ranges), None, self._slots * batch.size)
        weights = None if weights is None else weights.take(order)
        return cut(
            (rows, weights, offsets_of(lengths, rows.dtype), None), self._slot_bounds, batch.size
        )

    def _bags(self, batch: Batch, keys: Array, ranges: Array) -> Array:
        """Each id's bag, among those of all kernels."""
        if batch.size == 1:
            return self._range_slots[ranges]
        lengths = batch.lengths.take(keys, 0).ravel()
        bags = np.arange(len(lengths)).repeat(lengths)
        bags += (self._slot_shifts * batch.size).take(ranges)
        return bags


class _Search:
    """Finds the range of each address. A table over equal cells of the line answers at once,
    except in the few cells where a range starts."""

    def __init__(self, starts: Array, end: int) -> None:
        self._cuts = starts[1:].copy()
        self._shift = max(0, end.bit_length() - _GUIDE_BITS)
        firsts = np.arange(0, end, 1 << self._shift)
        low = self._cuts.searchsorted(firsts, "right")
        high = self._cuts.searchsorted(firsts + (1 << self._shift) - 1, "right")
        self._guide = np.where(low == high, low, -1)

    def find(self, addresses: Array) -> Array:
        if len(addresses) < _FEW_IDS:
            return self._cuts.searchsorted(addresses, "right")
        ranges: Array = self._guide.take(addresses >> self._shift)
        (unsure,) = (ranges < 0).nonzero()
        ranges[unsure] = self._cuts.searchsorted(addresses.take(unsure), "right")
        return ranges


def _ranges(
    kernels: Sequence[KernelLayout], outputs: Outputs, order: list[int], bounds: list[int]
) -> list[_Range]:
    pooled = outputs.module.pooled
    numbers = {output: number for number, output in enumerate(order)}
    ranges, first_slot = [], 0
    for index, kernel in enumerate(kernels):
        for stack in (stack for stack in kernel.stacks if stack.by_rows):
            for stored in stack.shards:
                for feature, output in enumerate(outputs.of_table(stored.table)):
                    number, slot = numbers[output], first_slot + feature * pooled
                    start = bounds[number] + stored.shard.offsets[0]
                    sort_bin = index if pooled else slot
                    ranges.append(_Range(start, stored.first_row, number, slot, sort_bin))
            first_slot += len(outputs.of_stack(stack)) if pooled else 1
    return ranges
