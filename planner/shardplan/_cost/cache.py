"""Which rows are looked up, and how many of those lookups miss a cache."""

from collections.abc import Sequence

import numpy as np

from shardplan._cost.arrays import Floats, Ints
from shardplan._schema import PAGE_BYTES, Table


class Segments:
    """The runs of rows between `access_cdf` points, of all tables. A segment is read evenly."""

    def __init__(self, tables: Sequence[Table]) -> None:
        owner, edges, shares = [], [], []
        for index, table in enumerate(tables):
            row, share = 0, 0.0
            for point in (*(table.access_cdf or ()), (table.num_embeddings, 1.0)):
                if point[0] > row:
                    owner.append(index)
                    edges.append((row, point[0] - row))
                    shares.append(point[1] - share)
                    row, share = point
        self.table = np.array(owner, dtype=np.int64)
        self.start, self.rows = np.array(edges, dtype=np.int64).T
        #: The part of its table's lookups that each segment takes.
        self.share = np.array(shares)
        #: Table `t` has the segments from `first[t]` up to `first[t + 1]`.
        self.first = np.searchsorted(self.table, np.arange(len(tables) + 1))
        self._position = np.cumsum(self.rows) - self.rows

    def before(self, amounts: Floats) -> Floats:
        """For each segment, the sum of `amounts` over its table's earlier segments."""
        sums = np.zeros_like(amounts)
        for table in np.flatnonzero(np.diff(self.first) > 1):
            start, stop = self.first[table : table + 2]
            sums[start + 1 : stop] = np.cumsum(amounts[start : stop - 1], axis=0)
        return sums

    def locate(self, table: Ints, row: Ints) -> tuple[Ints, Floats]:
        """The segment that a row boundary falls in, and how far along it."""
        position = self._position[self.first[table]] + row
        found = np.searchsorted(self._position, position, side="right") - 1
        segment = np.minimum(found, self.first[table + 1] - 1)
        return segment, (row - self.start[segment]) / self.rows[segment]


def cache_levels(cache_bytes: float, reach: float) -> list[float]:
    """The sizes of three caches, each of which saves a third of a miss.

    On a CPU, a row's time climbs about evenly with the logarithm of the tables' size, through L2,
    L3 and the TLB's reach.
    """
    return sorted({cache_bytes, cache_bytes * reach**0.5, cache_bytes * reach})


def miss_rates(ids: Floats, rows: Ints, row_bytes: Floats, cache_bytes: float) -> Floats:
    """The part of each segment's lookups that miss a cache which all segments compete for.

    A row that is read `d` times a batch is cached with probability `dt / (1 + dt)`, as under
    random replacement, where the lifetime `t` is that which just fills the cache.
    """
    density = ids / rows
    size = np.where(density > 0, rows * row_bytes, 0.0)
    if size.sum() <= cache_bytes:
        return np.zeros_like(ids)
    # Newton's method from below: the bytes cached are concave in the lifetime.
    lifetime = 0.0
    for _ in range(100):
        missed = 1 / (1 + density * lifetime)
        empty = cache_bytes - (size * (1 - missed)).sum()
        if empty <= 1e-3 * cache_bytes:
            break
        lifetime += empty / (size * density * missed * missed).sum()
    return np.asarray(missed)


def first_reads(segments: Segments, ids: Floats, row_bytes: Floats, cache_bytes: float) -> Floats:
    """The part of each segment's lookups whose rows the same batch has not just read.

    A CPU looks up one table after another. So a row that a batch reads again is still there,
    however many other tables there are, as far as the batch's rows of its table fit in the cache.
    """
    first = _distinct(ids, segments.rows)
    touched = np.bincount(segments.table, ids * first * row_bytes)[segments.table]
    kept = np.minimum(cache_bytes / np.maximum(touched, 1), 1)
    return np.asarray(1 - (1 - first) * kept)


def page_misses(ids: Floats, rows: Ints, row_bytes: Floats, cache_bytes: float) -> Floats:
    """The part of each segment's lookups that wait for the disk.

    The page cache keeps whole pages, each as busy as all its rows together. A page that is not
    there is read once for a batch, however many of the batch's ids fall in it.
    """
    pages = np.ceil(rows / np.maximum(PAGE_BYTES / row_bytes, 1)).astype(np.int64)
    cold = miss_rates(ids, pages, rows * row_bytes / pages, cache_bytes)
    return cold * _distinct(ids, pages)


def _distinct(ids: Floats, places: Ints) -> Floats:
    """The part of some ids that are the first in their place, if they fall evenly on so many."""
    reads = np.maximum(ids / places, 1e-12)
    return np.asarray(-np.expm1(-reads) / reads)
