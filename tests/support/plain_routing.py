"""Checking lengths and routing ids, in numpy: the reference for `_fused/batch_loops.py`."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from shardplan_torch._fused.row_order import stored_rows
from shardplan_torch._fused.slots import ZERO_ROW, Array, Bags, Routes, SortedIds


@contextmanager
def plain_routing():
    """Models that are sharded inside it check and route with this file, also after it."""
    with (
        mock.patch("shardplan_torch._lookup.batch.compiled_scan", return_value=scan),
        mock.patch("shardplan_torch._lookup.routing.compiled_sort", return_value=sort),
    ):
        yield


def scan(lengths: Array, ids: int, offsets: Array, key_of: Array, size: int) -> int:
    """Writes the lengths' running sum from 0, and gives the number of ids that these keys have.
    It gives -1 if the lengths are not those of `ids` ids."""
    offsets[0] = 0
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    # A length that is too large could make the sum wrap round to the right total.
    if offsets[-1] != ids or not ((lengths >= 0) & (lengths <= ids)).all():
        return -1
    return int((offsets[(key_of + 1) * size] - offsets[key_of * size]).sum())


def sort(routes: Routes, bags: Bags, first: int, last: int, total: int) -> SortedIds:
    """Sends each id of samples `first` to `last` to the piece that has its row, in each slot that
    reads it. That makes `total` ids."""
    slots, ranges, samples = routes.slots, routes.ranges, last - first
    first_bags = bags.key_of[slots["output"]] * bags.size
    given = (first_bags[:, None] + np.arange(first, last)).ravel()
    starts, lengths = bags.offsets[given], bags.offsets[given + 1] - bags.offsets[given]
    at = np.arange(total) + (starts - lengths.cumsum() + lengths).repeat(lengths)
    slot, sample = np.divmod(np.arange(len(given)).repeat(lengths), max(samples, 1))

    row = bags.ids[at].clip(0, slots["rows"][slot] - 1)
    bad = row != bags.ids[at]
    for number, order in routes.orders.items():
        mine = slice(*slot.searchsorted([number, number + 1]))
        row[mine] = stored_rows(order, row[mine])
    row[bad & (not routes.clamp)] = 0
    # With all slots' rows numbered on one line, one search finds every id's range.
    line = slots["rows"].cumsum() - slots["rows"]
    range_starts = line.repeat(slots["ranges"]) + ranges["first_row"]
    found = range_starts.searchsorted(line[slot] + row, "right") - 1
    row += ranges["base"][found]
    if not routes.clamp:
        row[bad] = ZERO_ROW

    bags_each = samples if routes.pooled else 1
    bag = ranges["piece"][found] * bags_each + (sample if routes.pooled else 0)
    by_bag = bag.argsort(kind="stable")
    return SortedIds(
        row[by_bag].astype(routes.dtype),
        np.bincount(bag + 1, minlength=routes.pieces * bags_each + 1).cumsum(dtype=routes.dtype),
        None if bags.weights is None else bags.weights[at[by_bag]],
        at[:0] if routes.pooled else (at - bags.offsets[first_bags][slot])[by_bag],
        int(np.count_nonzero(slots["first_column"][slot[bad]] == 0)),
    )
