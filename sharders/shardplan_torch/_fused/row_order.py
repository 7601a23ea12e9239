"""The order of a table whose hottest rows are stored first.

Users give ids. Plans, shards, jobs and workers know only stored rows. With no order they are equal.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from shardplan_torch._fused.id_map import Array, IdMap

#: Points `(rows, share)`, as in `access_cdf`.
Curve = tuple[tuple[int, float], ...]


@dataclass(frozen=True, eq=False)
class RowOrder:
    """A permutation of a table's rows. An id that is not in `moved` is its own stored row."""

    moved: IdMap
    #: The share that the first stored rows took of samples which had no part in choosing them.
    curve: Curve = ()

    @classmethod
    def hot_first(cls, hot: Array, table_rows: int) -> Self:
        """The order in which these ids come first. Those that were there take the places that they
        leave."""
        dtype = np.dtype(np.uint32 if table_rows < 2**32 else np.uint64)
        hot, first, is_far = hot.astype(dtype), np.arange(len(hot), dtype=dtype), hot >= len(hot)
        is_displaced = np.ones(len(hot), bool)
        is_displaced[hot[~is_far]] = False
        moves = hot != first
        ids, rows = (
            np.r_[hot[moves], first[is_displaced]],
            np.r_[first[moves], np.sort(hot[is_far])],
        )
        return cls(IdMap.of(ids, rows, dtype))

    def inverse(self) -> "RowOrder":
        """The order that takes stored rows to their ids. It is as large as this one."""
        ids, rows = self.moved.items()
        return RowOrder(IdMap.of(rows, ids, self.moved.entries.dtype))

    @property
    def size_bytes(self) -> int:
        return self.moved.entries.nbytes


#: The tables of one module that have an order, by name.
Orders = dict[str, RowOrder]


def stored_rows(order: RowOrder | None, ids: Array) -> Array:
    """Where these ids are stored. They must be in the table."""
    return ids if order is None else order.moved.find(ids, ids)


def rising_rows(order: RowOrder | None, ids: Array) -> tuple[Array, Array | slice]:
    """The stored rows of rising ids, sorted, and the index that sorts the ids' values likewise."""
    rows = stored_rows(order, ids)
    index = slice(None) if order is None else rows.argsort()
    return rows[index], index


def ids_at(order: RowOrder | None, rows: Array) -> Array:
    """The ids of these stored rows. It goes through all of the map, so it is not for lookups."""
    if order is None:
        return rows
    ids, theirs = order.moved.items()
    asked = np.isin(theirs, rows)
    return IdMap.of(theirs[asked], ids[asked], np.uint64).find(rows, rows)


def id_at(order: RowOrder | None, row: int) -> int:
    return int(ids_at(order, np.array([row]))[0])
