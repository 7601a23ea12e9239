"""Finds any placement that fits in memory, whatever its latency. The search falls back on it."""

from typing import NamedTuple

import numpy as np

from shardplan._cost import Option
from shardplan._search import exact
from shardplan._search.bound.pricing import PricingProblem
from shardplan._search.exchange import Exchanger
from shardplan._search.packing import Packing
from shardplan._search.place import UNLIMITED_US, cut_options
from shardplan._sharding import Shardings

# The most exchanges that relieve one packing, in a thorough try and in a quick one.
_MOST_EXCHANGES, _FEW_EXCHANGES = 2000, 100
# `Exchanger` sees only some units at a time, so a rank gets a retry for so many, up to a limit.
_UNITS_PER_RETRY, _MOST_RETRIES = 100, 10
# A price of a byte at which memory outweighs the gather.
_BYTE_PRICE = 1e3


class Fit(NamedTuple):
    """The result of trying to fit all units in memory."""

    #: It fits, or else is the closest that was found. None if it was plain that nothing does.
    packing: Packing | None
    #: Whether it is proved that nothing fits.
    impossible: bool = False

    @property
    def found(self) -> Packing | None:
        return self.packing if self.packing and self.packing.fits else None


def fit(shardings: Shardings, *, thorough: bool = True) -> Fit:
    """`thorough` goes on longer and adds the integer program, so it never finds less."""
    space = shardings.space
    pricing = PricingProblem(shardings, np.inf)
    if space.room.min() < 0 or pricing.least(pricing.bytes).sum() * (1 - 1e-12) > space.room.sum():
        return Fit(None, impossible=True)
    closest = None
    for best_fit in (True, False):
        packing = _pack(shardings, best_fit=best_fit)
        _relieve(packing, _MOST_EXCHANGES if thorough else _FEW_EXCHANGES)
        if packing.fits:
            return Fit(packing)
        if closest is None or overflow(packing) < overflow(closest):
            closest = packing
    if not thorough:
        return Fit(closest)
    solved = exact.satisfy(shardings)
    return Fit(solved.packing or closest, impossible=solved.bound_us == np.inf)


def overflow(packing: Packing) -> int:
    """The bytes that do not fit: beyond ranks' capacity, or of units with no place at all."""
    left_out = [unit for unit, option in enumerate(packing.options) if option is None]
    unplaced = int(packing.shardings.whole.least_bytes[left_out].sum())
    left = max(unplaced - int(packing.free.clip(min=0).sum()), 1) if left_out else 0
    return left - int(packing.free.clip(max=0).sum())


def _pack(shardings: Shardings, *, best_fit: bool) -> Packing:
    """Largest first, and those with the least choice before those that can fill any gap."""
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
    patience = 1 + min(len(packing.options) // _UNITS_PER_RETRY, _MOST_RETRIES)
    for _ in range(most):
        over = np.where(failures < patience, -packing.free, 0)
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
