"""A read-only hash map from ids to rows: a checkpoint's order of rows, or MCH's known ids.

It is one array, so a file can hold it and processes can share it. Each entry has an id's hash and
its row. The hash is one-to-one, so it stands for the id. The entries are sorted by it, and spread
out so that each is at or just after its home, the place that is proportional to its hash. A gap
repeats the next entry. So a search starts at the home, and goes on while the hashes are lower.

`map_loops.py` has the same search, compiled.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

#: The odd factors of the hash. Checkpoints hold hashes, so neither may change.
FACTORS = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93
#: A compiled search compares this many entries at once, so as many follow the last id's.
WINDOW = 4


class IdMap(NamedTuple):
    """A read-only hash map from ids to rows. `entries` is `[places, 2]`, of uint32 or uint64. Only
    its first `homes` places are homes."""

    entries: Array
    homes: int

    @classmethod
    def of(cls, ids: Array, rows: Array, dtype: Any) -> Self:
        """Builds the map of distinct `ids`. With uint32, they and their rows are below 2^32 - 1."""
        hashes, homes = _hashes(ids, np.dtype(dtype)), homes_for(len(ids))
        rising = hashes.argsort()
        hashes, rows = hashes[rising], rows.astype(dtype, copy=False)[rising]
        del rising
        # Each is at its home, or else just after the one before it.
        places = _homes(hashes, homes)
        places -= np.arange(len(ids))
        np.maximum.accumulate(places, out=places)
        places += np.arange(len(ids))
        used = int(places.max(initial=-1)) + 1
        # Those at the end have the highest hash, and for a row all ones, which means none.
        entries = np.full((max(used, homes) + WINDOW, 2), np.iinfo(dtype).max, dtype)
        repeats = np.diff(places, prepend=-1)
        entries[:used, 0] = hashes.repeat(repeats)
        entries[:used, 1] = rows.repeat(repeats)
        return cls(entries, homes)

    def find(self, ids: Array, missing: Array | int) -> Array:
        """The int64 row of each id, or else `missing`, which may have a row for each id."""
        hashes, (held, rows) = _hashes(ids, self.entries.dtype), self.entries.T
        places = _homes(hashes, self.homes)
        behind = np.flatnonzero(held[places] < hashes)
        while len(behind):
            places[behind] += 1
            behind = behind[held[places[behind]] < hashes[behind]]
        found = rows[places]
        is_there = (held[places] == hashes) & (found != np.iinfo(rows.dtype).max)
        return np.where(is_there, found.astype(np.int64), missing)

    def stays_within(self, rows: int) -> bool:
        """Whether a search reads only its entries, and gives only rows below `rows`."""
        parts = np.array_split(self.entries[:, 1], len(self.entries) // 2**20 + 1)
        is_safe = 0 < self.homes <= len(self.entries) - WINDOW
        return is_safe and all((part + 1).max() <= rows for part in parts)  # none wraps to 0

    def items(self) -> tuple[Array, Array]:
        """All ids, and their rows."""
        hashes, rows = self.entries.T
        is_first = np.r_[True, hashes[1:] != hashes[:-1]] & (rows != np.iinfo(rows.dtype).max)
        ids, bits = hashes[is_first], 8 * hashes.itemsize
        ids *= pow(FACTORS[1], -1, 2**bits)
        ids ^= ids >> bits // 2
        ids *= pow(FACTORS[0], -1, 2**bits)
        return ids.astype(np.int64), rows[is_first].astype(np.int64)


def homes_for(ids: int) -> int:
    """How many home places a map of so many ids gets. With three ids to four homes, an id is 1.5
    places from its home on average."""
    return ids + ids // 3 + 1


def _hashes(ids: Array, dtype: np.dtype[Any]) -> Array:
    hashes, bits = ids.astype(dtype), 8 * dtype.itemsize
    hashes *= FACTORS[0] % 2**bits
    hashes ^= hashes >> bits // 2
    hashes *= FACTORS[1] % 2**bits
    return hashes


def _homes(hashes: Array, homes: int) -> Array:
    top = (hashes >> 8 * hashes.itemsize - 32).astype(np.uint64, copy=False)
    return (top * homes >> 32).view(np.int64)
