"""Finds any placement that fits in memory, whatever its latency. The search falls back on it."""

from typing import NamedTuple

import numpy as np

from shardplan._cost import Option
from shardplan._search import exact
from shardplan._search.bisection import least
from shardplan._search.bound.pricing import PricingProblem
from shardplan._search.exchange import Exchanger
from shardplan._search.packing import Packing
from shardplan._search.place import UNLIMITED_US, cut_options
from shardplan._sharding import Shardings

# `Exchanger` sees only some units at a time, so a rank gets a retry for so many, up to a limit.
_UNITS_PER_RETRY, _MOST_RETRIES = 100, 10
# A price of a byte at which memory outweighs the gather.
_BYTE_PRICE = 1e3
# `tighten` cuts at most this many units, each to within this part of what it lacks.
_MOST_TIGHTENED, _PRECISION = 8, 0.01


class Patience(NamedTuple):
    """How hard `fit` tries. A more patient try finds whatever a less patient one does."""

    #: The most exchanges that relieve one packing.
    exchanges: int
    #: The largest integer program that is tried, if any.
    program: exact.Size | None


#: For one of the many changed requests that might be a remedy.
QUICK = Patience(100, None)
#: For one of the several sets of preferences that might be granted.
BRIEF = Patience(2000, exact.Size(pairs=64, variables=600, nodes=50))
#: For the request itself, where any plan matters more than the time that it takes.
THOROUGH = Patience(2000, exact.Size(pairs=600, variables=3000, nodes=2000))


class Fit(NamedTuple):
    """The result of trying to fit all units in memory."""

    #: It fits, or else is the closest that was found. None if it was plain that nothing does.
    packing: Packing | None
    #: Whether it is proved that nothing fits.
    impossible: bool = False

    @property
    def found(self) -> Packing | None:
        return self.packing if self.packing and self.packing.fits else None


def fit(shardings: Shardings, patience: Patience) -> Fit:
    space = shardings.space
    pricing = PricingProblem(shardings, np.inf)
    if space.room.min() < 0 or pricing.least(pricing.bytes).sum() * (1 - 1e-12) > space.room.sum():
        return Fit(None, impossible=True)
    closest = None
    for best_fit in (True, False):
        packing = _pack(shardings, best_fit=best_fit)
        _relieve(packing, patience.exchanges)
        if packing.fits:
            return Fit(packing)
        if closest is None or overflow(packing) < overflow(closest):
            closest = packing
    if patience.program is None:
        return Fit(closest)
    solved = exact.satisfy(shardings, patience.program)
    return Fit(solved.packing or closest, impossible=solved.bound_us == np.inf)


def overflow(packing: Packing) -> int:
    """The bytes that do not fit: beyond ranks' capacity, or of units with no place at all."""
    left_out = [unit for unit, option in enumerate(packing.options) if option is None]
    unplaced = int(packing.shardings.whole.least_bytes[left_out].sum())
    left = max(unplaced - int(packing.free.clip(min=0).sum()), 1) if left_out else 0
    return left - int(packing.free.clip(max=0).sum())


def tighten(packing: Packing) -> None:
    """Cut the largest units that do not fit, so that the overflow is what is really missing."""
    size, overfull = packing.shardings.whole.least_bytes, np.flatnonzero(packing.free < 0)
    units = {unit for rank in overfull.tolist() for unit in packing.units_on(rank)}
    units |= {unit for unit, option in enumerate(packing.options) if option is None}
    cuttable = (unit for unit in sorted(units) if packing.shardings.cuttable[unit])
    for unit in sorted(cuttable, key=lambda unit: -size[unit])[:_MOST_TIGHTENED]:
        before = overflow(packing)
        old = packing.take(unit) if packing.options[unit] else None
        if option := tightest_cut(packing, unit):
            packing.put(unit, option)
            if old is None or overflow(packing) < before:
                continue
            packing.take(unit)
        if old:
            packing.put(unit, old)


def tightest_cut(packing: Packing, unit: int) -> Option | None:
    """The cut of an unplaced unit that needs the least added to every rank's free bytes."""

    def cut(extra: int) -> Option | None:
        roomier = packing.copy()
        roomier.free = packing.free.clip(min=0) + extra
        return _smallest_cut(roomier, unit)

    most = 2 * int(packing.shardings.whole.bytes[unit].max())
    extra = least(lambda extra: cut(extra) is not None, 0, most, _PRECISION)
    return None if extra is None else cut(extra)


def _pack(shardings: Shardings, *, best_fit: bool) -> Packing:
    """Packs the units largest first, and those with the least choice before those that can fill any
    gap."""
    space, whole = shardings.space, shardings.whole
    packing = Packing(shardings)
    ranks = space.patterns.sum(axis=1)[space.pattern]
    divisible = np.zeros(len(ranks), dtype=np.bool_)
    for cutting in shardings.cuttings:
        if cutting.fills_gaps:
            divisible |= cutting.allowed.any(axis=1)
    size = whole.least_bytes
    keys = (-size, shardings.cuttable, divisible, ranks) if best_fit else (-size, ranks)
    for unit in np.lexsort(keys).tolist():
        allowed, needs = whole.ranks(unit), whole.bytes[unit, space.rank_class]
        left = packing.free - needs
        fits = allowed & (left >= 0) & packing.open_to(unit)
        option = None
        if fits.any():
            # The device type that pads it least, and there the fullest or the emptiest rank.
            fits &= needs == needs[fits].min()
            score = np.where(fits, left if best_fit else -left, np.inf)
            option = whole.option(unit, int(score.argmin()))
        option = option or _smallest_cut(packing, unit)
        if option is None and allowed.any():
            option = whole.option(unit, int(np.where(allowed, left, -np.inf).argmax()))
        if option is not None:
            packing.put(unit, option)
    return packing


def _smallest_cut(packing: Packing, unit: int) -> Option | None:
    prices = packing.space.uniform_prices(0.0, _BYTE_PRICE)
    options = cut_options(packing, unit, UNLIMITED_US, prices)
    return min(
        filter(packing.times_with, options),
        key=lambda option: sum(load[2] for load in option.loads),
        default=None,
    )


def _relieve(packing: Packing, most: int) -> None:
    """Exchange whole units while that lessens the overflow."""
    if packing.free.min() >= 0 or len(packing.free) == 1:
        return
    exchanger = Exchanger(packing)
    failures = np.zeros(len(packing.free), dtype=np.int64)
    retries = 1 + min(len(packing.options) // _UNITS_PER_RETRY, _MOST_RETRIES)
    for _ in range(most):
        over = np.where(failures < retries, -packing.free, 0)
        rank = int(over.argmax())
        if over[rank] <= 0:
            return
        exchanges = exchanger.around(rank)
        gain = exchanges.relief(packing)
        best = int(gain.argmax())
        if gain.item(best) > 0:
            packing.replace(exchanges.changes(packing, best))
            failures[:] = 0
        else:
            failures[rank] += 1
