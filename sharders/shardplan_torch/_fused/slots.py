"""What the compiled loops take and give: a plan as slots, and a batch as arrays.

A slot takes one feature's ids to some columns of one table. Its ranges are the shards that hold
those columns: one, or several if the table is cut by rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardplan_torch._fused.id_map import Array as Array
from shardplan_torch._fused.row_order import RowOrder

#: The id that a kernel reads as a row of zeros. It still counts in a bag's length.
ZERO_ROW = -1
NO_WEIGHTS = np.empty(0, np.float32)


class Range(NamedTuple):
    """A run of a table's rows. A row's target is `base + row * step`.

    For the fused lookup the target is the row's address. For the router it is the row's number in
    its stack, and `piece` says which part of which job it is sent to.
    """

    first_row: int
    rows: int
    base: int
    step: int
    piece: int = 0
    pages: int = 0  # for a disk shard, the address of its `Pages`


class Slot(NamedTuple):
    """Some columns of one output. `ranges` cover all of its table's rows."""

    output: int
    first_column: int
    columns: int
    ranges: Sequence[Range]
    mean: bool = False
    skipped: int = 0  # the columns that its rows have in memory before its own
    order: RowOrder | None = None  # takes its ids to the stored rows that `ranges` count


RANGE = np.dtype([(name, np.int64) for name in Range._fields])
_SLOT_FIELDS = (
    "output",
    "first_column",
    "columns",
    "mean",
    "skipped",
    "rows",
    "first_range",
    "ranges",
    "map_address",
    "map_places",
    "map_homes",
    "map_bits",
)
SLOT = np.dtype([(name, np.int64) for name in _SLOT_FIELDS])


def as_arrays(slots: Sequence[Slot]) -> tuple[Array, Array]:
    """The slots as `SLOT` records, and all their ranges as `RANGE` records, in order of rows.

    The records have the addresses of the slots' orders, which the caller must keep alive.
    """
    records = []
    ranges: list[Range] = []
    for *fields, own, mean, skipped, order in slots:
        rows = sum(part.rows for part in own)
        records.append((*fields, mean, skipped, rows, len(ranges), len(own), *_map_fields(order)))
        ranges += sorted(own)
    return np.array(records, SLOT), np.array(ranges, RANGE)


def _map_fields(order: RowOrder | None) -> tuple[int, int, int, int]:
    if order is None:
        return 0, 0, 0, 0
    entries, homes = order.moved
    return entries.ctypes.data, len(entries), homes, 8 * entries.itemsize


class Bags(NamedTuple):
    """Ids in `size` bags for each key, key by key. The arrays are contiguous.

    The ids may have any value, but the loops trust `offsets` to rise from 0 to `len(ids)`.
    """

    size: int
    ids: Array  # int32 or int64
    weights: Array | None  # float32
    offsets: Array  # int64
    key_of: Array  # each output's key


class Routes(NamedTuple):
    """Where a router sends ids: to `pieces` pieces, which its slots' ranges number."""

    slots: Array
    ranges: Array
    pieces: int
    pooled: bool
    clamp: bool  # a bad id becomes the nearest row, and not `ZERO_ROW`
    dtype: np.dtype[Any]  # of the rows and offsets that it makes
    orders: Mapping[int, RowOrder]  # by slot, for those that have one


class SortedIds(NamedTuple):
    """Routed ids, piece by piece. A piece has a bag for each sample, or one for a sequence."""

    rows: Array
    offsets: Array
    weights: Array | None
    positions: Array  # for sequences: each id's place among those of its output
    bad_ids: int
