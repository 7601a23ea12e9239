"""The id map of a table with managed collision, in the form in which it is published and searched.

That form is the table's *owners*: the raw id of each row, or `FREE`. MPZCH keeps its map so. MCH
keeps a sorted list, in which one admission moves thousands of entries, and here only one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from shardplan_torch._fused.id_map import IdMap
from shardplan_torch._fused.map_loops import compiled_find
from shardplan_torch._steps.step import Array

#: In MCH, the owner of a row that has none. MPZCH has -1.
FREE = 2**63 - 1

# The whole search is made anew once the owners of this share of the rows have changed.
_REBUILD_SHARE = 1 / 32
_MOST_RANKS = 1024  # of a trainer. Each has its free rows at the end of its own

#: Which of these raw ids count, in these rows.
Counts = Callable[[Array, Array], Array | slice]


def _all(ids: Array, rows: Array) -> slice:
    return slice(None)


@dataclass(frozen=True)
class KnownIds:
    """The search for the rows of raw ids. An unknown id gets `missing`, which is no row.

    Later owners have a small search of their own, so a change costs little more than its size.
    """

    missing: int
    counts: Counts
    search: Callable[[Array], Array]
    changed: Array = field(default_factory=lambda: np.empty(0, np.int64))  # rows, since `search`
    later: tuple[Callable[[Array], Array], Array] | None = None  # their search, and all owners

    @classmethod
    def of(cls, ids: Array, rows: Array, missing: int, counts: Counts = _all) -> Self:
        """Builds the search. Of an id that comes twice, as `FREE` does, the first row is taken."""
        return cls(missing, counts, _search(ids, rows, missing, counts))

    def find(self, ids: Array) -> Array:
        found = self.search(ids)
        if self.later:
            search, owners = self.later
            found[owners.take(found, mode="clip") != ids] = self.missing  # it was evicted
            newer = search(ids)
            return np.where(newer == self.missing, found, newer)
        return found

    def after(self, owners: Array, rows: Array, ids: Array) -> Self:
        """The search for when the caller has written `ids` into `owners`, at these rising rows."""
        changed = np.union1d(self.changed, rows)
        if len(changed) > _REBUILD_SHARE * len(owners):
            new = owners.copy()
            new[rows] = ids
            return self.of(new, np.arange(len(new)), self.missing, self.counts)
        # TorchRec takes `FREE` for an id like any other, which reads the first free row.
        is_free = owners == FREE
        is_free[rows] = ids == FREE
        firsts = np.flatnonzero(is_free[1:] > is_free[:-1]) + 1
        changed = np.union1d(changed, np.r_[0, firsts[:_MOST_RANKS]])
        new = owners[changed]
        new[changed.searchsorted(rows)] = ids
        search = _search(new, changed, self.missing, self.counts)
        return replace(self, changed=changed, later=(search, owners))


def _search(ids: Array, rows: Array, missing: int, counts: Counts) -> Callable[[Array], Array]:
    own = counts(ids, rows)
    ids, rows = ids[own], rows[own]
    if (ids[1:] < ids[:-1]).any():
        rising = ids.argsort(kind="stable")
        ids, rows = ids[rising], rows[rising]
    is_first = np.r_[True, ids[1:] != ids[:-1]][: len(ids)]
    return compiled_find(IdMap.of(ids[is_first], rows[is_first], np.uint64), missing)
