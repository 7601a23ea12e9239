"""A table's `access_cdf`, from a histogram of the rows that samples read."""

import math

import numpy as np

from shardplan_torch._fused.row_order import Curve
from shardplan_torch._fused.slots import Array

_MAX_POINTS = 12
_SHARE_TOLERANCE = 0.005
_BINS = 128
# How often ids that are really uniform may be given a curve.
_FALSE_ALARMS = 0.001


class AccessHistogram:
    """The lookups in each range of one table's rows. Ranges also end at the rows of `corners`."""

    def __init__(self, rows: int, corners: tuple[int, ...] = ()) -> None:
        # Geometric edges resolve a hot head; even ones resolve heat anywhere else.
        edges = np.r_[np.geomspace(1, rows, _BINS), np.linspace(0, rows, _BINS + 1), corners]
        self._edges = np.unique(edges.round().astype(np.int64))
        self._counts = np.zeros(len(self._edges), dtype=np.int64)

    def add(self, rows: Array) -> None:
        bins = np.searchsorted(self._edges, rows, side="right")
        self._counts += np.bincount(bins, minlength=len(self._edges))

    def shares(self) -> Array:
        """The share of the lookups that go to the rows before each edge."""
        shares: Array = self._counts.cumsum() / self._counts.sum()
        return shares

    def noise(self) -> float:
        """The Dvoretzky-Kiefer-Wolfowitz band: how far a sample's curve strays from the truth."""
        return math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * self._counts.sum()))

    def curve(self, at_most: Curve = ()) -> Curve:
        """A few points of the curve, or none where the ids cannot be told from uniform ones."""
        if not (ids := int(self._counts.sum())):
            return ()
        edges, seen, noise = self._edges, self.shares(), self.noise()
        uniform = edges / edges[-1]
        if np.abs(seen - uniform).max() <= max(noise, _SHARE_TOLERANCE):
            return ()
        # Rows that a sample missed are still read. Spreading sqrt(n) more ids evenly over the
        # table gives every range a share, large for a small sample and slight for a large one.
        shares = (ids * seen + math.sqrt(ids) * uniform) / (ids + math.sqrt(ids))
        if at_most:
            shares = np.minimum(shares, shares_at(edges, at_most, edges[-1]))
        kept = _corners(edges, shares, max(noise / 2, _SHARE_TOLERANCE))
        return tuple((int(edges[i]), float(f"{shares[i]:.9g}")) for i in kept)


def shares_at(rows: Array, curve: Curve, table_rows: int) -> Array:
    """The share of lookups that a curve gives to so many first rows."""
    heights, shares = zip((0, 0.0), *curve, (table_rows, 1.0), strict=True)
    return np.asarray(np.interp(rows, heights, shares))


def _corners(edges: Array, shares: Array, tolerance: float) -> list[int]:
    """Indices of the inner points whose straight lines stay within `tolerance` of the curve."""
    kept = [0, len(edges) - 1]
    while len(kept) - 2 < _MAX_POINTS:
        errors = np.abs(shares - np.interp(edges, edges[kept], shares[kept]))
        if errors.max() <= tolerance:
            break
        kept = sorted([*kept, int(errors.argmax())])
    return kept[1:-1]
