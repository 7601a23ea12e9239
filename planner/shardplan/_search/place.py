"""Finds the best option for one unit, with all others left where they are."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from shardplan._cost import Option, Split
from shardplan._search.packing import Packing
from shardplan._sharding.base import Cutting
from shardplan._space.space import Prices

# A target makespan at which only memory counts.
UNLIMITED_US = 1e30
# An option is taken at once if it is over the expected price by no more than these parts of that
# price and of the target.
_OF_PRICE, _OF_TARGET = 0.02, 0.0005
# The target is raised by this part of itself at least, by a growing factor, in about so many steps,
_LEAST_RISE, _GROWTH, _RISES = 0.01, 3.0, 4
# while the most that a rise could save is this many times the rise.
_LEAST_PAYOFF = 1.5


def cut_options(
    packing: Packing, unit: int, target_us: float, prices: Prices, cuttings: Iterable[Cutting] = ()
) -> list[Option]:
    """The proposals of these types, or of all, for keeping every rank within the target."""
    cuttings = [c for c in cuttings or packing.shardings.cuttings if c.allowed[unit].any()]
    if not cuttings:
        return []
    # Ranks that would have to be started are offered only if the others are not enough.
    started = packing.extra_starts_us(packing.space.calls[unit]) == 0
    splits: list[Split] = []
    for ranks in (started, True) if 0 < started.sum() < len(started) else (True,):
        room = packing.room(unit, target_us, prices, ranks)
        if splits := [split for cutting in cuttings for split in cutting.propose(unit, room)]:
            break
    return packing.space.options(unit, list(dict.fromkeys(splits)))


def whole_option(packing: Packing, unit: int, target_us: float, prices: Prices) -> Option | None:
    """The rank where the whole unit is cheapest, counting time beyond the target in full."""
    space, whole = packing.space, packing.shardings.whole
    time_us, size = whole.time_us[unit], whole.bytes[unit]
    price = whole.gather_us[unit] + time_us * prices.time + size * prices.bytes
    price = np.where(whole.allowed[unit], price, np.inf)[space.rank_class]
    price += packing.extra_starts_us(space.calls[unit])
    after = packing.start_us(unit) + time_us[space.rank_class]
    fits = packing.open_to(unit) & (size[space.rank_class] <= packing.free)
    score = np.where(fits, price + np.maximum(after - target_us, 0) + 1e-9 * after, np.inf)
    rank = int(score.argmin())
    return whole.option(unit, rank) if score[rank] < np.inf else None


def best_option(
    packing: Packing, unit: int, target_us: float, prices: Prices, fair: float = 0.0
) -> "Cheapest":
    """The cheapest at these prices, where exceeding the target costs what it adds to the latency.

    `fair` is what the relaxation expects the unit to pay. Near it, the search stops.
    """
    best = Cheapest(packing, target_us, prices)
    best.consider([whole_option(packing, unit, target_us, prices)])
    if not packing.shardings.cuttable[unit]:
        return best
    good = fair * (1 + _OF_PRICE) + target_us * _OF_TARGET
    for cutting in packing.shardings.cuttings:
        if best.score <= good:
            return best
        best.consider(cut_options(packing, unit, target_us, prices, [cutting]))
    if best.option is None:
        best.consider(cut_options(packing, unit, UNLIMITED_US, prices))
    # A higher target may allow fewer or cheaper shards, and so pay for itself.
    rise = max(_LEAST_RISE * target_us, (best.score - fair) / _GROWTH**_RISES)
    while best.option and _LEAST_PAYOFF * rise < best.score - fair:
        best.consider(cut_options(packing, unit, target_us + rise, prices))
        rise *= _GROWTH
    return best


class Cheapest:
    """The cheapest option for one unit so far, if any fits, and its score at some prices."""

    def __init__(self, packing: Packing, target_us: float, prices: Prices) -> None:
        self._packing, self._target_us = packing, target_us
        self._time_price, self._byte_price = prices.time.tolist(), prices.bytes.tolist()
        self._extra_starts_us = cache(packing.extra_starts_us)
        self.option: Option | None = None
        self.score = np.inf

    def consider(self, options: Iterable[Option | None]) -> None:
        packing, rank_class = self._packing, self._packing.space.rank_class
        for option in options:
            if option is None or not (times := packing.times_with(option)):
                continue
            score = option.gather_us + max(max(times.values()) - self._target_us, 0)
            score += sum(size * self._byte_price[rank_class.item(r)] for r, _, size in option.loads)
            score += sum(
                self._extra_starts_us(call)[rank] for rank, call in dict.fromkeys(option.calls)
            )
            for rank, time_us in times.items():
                # The target leaves every rank room for its first call.
                first_us = packing.space.first_call_us.item(rank_class.item(rank))
                before_us = max(packing.time_us.item(rank), first_us)
                score += (time_us - before_us) * self._time_price[rank_class.item(rank)]
            if score < self.score * (1 - 1e-9):
                self.option, self.score = option, score
