"""A first placement: units one by one, each where the relaxation put it, if there is room."""

from enum import Enum

import numpy as np

from shardplan._cost import Floats, Ints
from shardplan._search.bound.branching import Guide
from shardplan._search.packing import Packing
from shardplan._search.place import best_option, whole_option
from shardplan._sharding import Shardings
from shardplan._space.space import Option, Prices

# To settle ties as the relaxation did, pools that are not a unit's own look this much dearer,
_ELSEWHERE = 1.15
# and memory looks this much cheaper to a unit that is to take what is left of it.
_LEFT_OVER = 0.85
# A unit that the relaxation cut stays whole if that costs at most this much more.
_WHOLE_ANYWAY = 1.12
# A unit fared badly if it paid this part of the bound beyond its price.
_SQUEAK = 0.03


class Order(Enum):
    #: By the larger of time and bytes; each to the rank that stays the emptiest in both.
    LARGEST = 1
    #: By time; each to the least loaded rank, and large cold tables into what is left.
    HOTTEST = 2
    #: By bytes; each to the rank whose memory it fills best, which leaves few and large gaps.
    TIGHTEST = 3
    #: As HOTTEST, but whole units first, so that cut ones do not fill ranks and leave them idle.
    WHOLE_FIRST = 4


def floored(shardings: Shardings, prices: Prices, level_us: float) -> Prices:
    """Prices at which nothing is quite free, so that nothing is wasted."""
    space = shardings.space
    time = prices.time + 0.01 / len(space.room)
    return Prices(time, prices.bytes + 1e-4 * level_us / (space.pool_room.sum() + 1))


class Builder:
    def __init__(self, shardings: Shardings, guide: Guide) -> None:
        self._shardings, self.guide = shardings, guide
        #: How many units, in all builds so far, needed a search over their cuts.
        self.searches = 0
        whole = shardings.whole
        self._wanted = guide.pools > 1e-6
        self._pool = guide.pools.argmax(axis=1)
        at = np.arange(len(self._pool)), self._pool
        self._time_us, self._bytes = whole.time_us[at], whole.bytes[at]
        work = whole.gather_us + whole.time_us * guide.prices.time
        rent = self._bytes * guide.prices.bytes[self._pool]
        cheap = (guide.whole > 1 - 1e-6) | (work[at] + rent <= _WHOLE_ANYWAY * guide.price)
        self._settled = whole.allowed[at] & cheap & (self._wanted.sum(axis=1) == 1)
        self._spread = self._wanted.sum(axis=1) > 1
        self._spread &= (whole.bytes * guide.prices.bytes * self._wanted).max(axis=1) > 0.02 * work[
            at
        ]
        self._late = self._lateness(work)

    def _lateness(self, work: Floats) -> Ints:
        """Where memory is dear, those who would lose least elsewhere take what the others leave."""
        space, whole = self._shardings.space, self._shardings.whole
        rents = whole.bytes * self.guide.prices.bytes
        price, rent = (
            np.where(space.reaches, work + rents, np.inf),
            (rents * self._wanted).max(axis=1),
        )
        own = np.where(self._wanted, price, np.inf).min(axis=1)
        dear = rent > 0.1 * own
        groups = space.pool_group == space.pool_group[self._pool, None]
        late = np.zeros(len(own), dtype=np.int64)
        # First by what it would lose in another group, then in another pool.
        for others in (~groups, np.arange(price.shape[1]) != self._pool[:, None]):
            regret = np.where(others, price, np.inf).min(axis=1) - own
            late = 4 * late + dear * sum(regret < part * rent for part in (1, 0.3, 0.1))
        late = 2 * late + self._spread
        late[self._spread & (self._wanted & ~groups).any(axis=1)] = late.max() + 1
        # But not one that needs a rank almost to itself, or that has only one.
        late[~self._shardings.cuttable & (self._bytes > 0.2 * space.pool_most_room[self._pool])] = 0
        late[space.group_reach.sum(axis=1) == 1] = -1
        return np.asarray(late)

    def build(self, level_us: float, order: Order) -> Packing | None:
        """None if a unit found no memory. The unit that fared worst goes first in later builds."""
        shardings = self._shardings
        packing, space = Packing(shardings), shardings.space
        prices = floored(shardings, self.guide.prices, level_us)
        load = self._time_us / max(level_us, 1e-9)
        size = self._bytes / (space.pool_most_room[self._pool] + 1)
        uncut = np.full(len(space.pool_size), np.inf)
        worst = _SQUEAK * self.guide.bound_us, -1
        for unit in self._sequence(load, size, order).tolist():
            settled, pool = self._settled[unit], self._pool[unit]
            if settled and (rank := self._rank(packing, unit, level_us, order)) is not None:
                packing.put(unit, shardings.whole.option(unit, rank))
                continue
            # Room only shrinks, so a unit as large as one that found no cut will find none.
            option, excess = self._search(
                packing, unit, level_us, prices, settled and size[unit] > uncut[pool]
            )
            worst = max(worst, (excess, unit))
            if option is None:
                break
            if settled and len(option.loads) == 1:
                uncut[pool] = min(uncut[pool], 0.7 * size[unit])
            packing.put(unit, option)
            level_us = max(level_us, packing.level_us)
        if worst[1] >= 0:
            self._late[worst[1]] = min(self._late.min(), 0) - 1
        return packing if packing.fits else None

    def _search(
        self, packing: Packing, unit: int, level_us: float, prices: Prices, stay_whole: bool
    ) -> tuple[Option | None, float]:
        """The unit's best option, and what that costs beyond the relaxation's price."""
        bias = np.where(self._wanted[unit], 1, _ELSEWHERE)
        discount = _LEFT_OVER if self._spread[unit] else 1
        own = Prices(prices.time * bias, prices.bytes * bias * discount)
        if stay_whole and (option := whole_option(packing, unit, level_us, own)):
            times = packing.times_with(option)
            if times and max(times.values()) <= 1.02 * level_us:
                return option, 0.0
        self.searches += 1
        fair = self.guide.price.item(unit)
        best = best_option(packing, unit, level_us, own, fair * discount)
        return best.option, best.score - fair

    def _sequence(self, load: Floats, size: Floats, order: Order) -> Ints:
        key = {Order.LARGEST: np.maximum(load, size), Order.TIGHTEST: size}.get(order, load)
        late = self._late
        if order is Order.TIGHTEST:  # One that needs a rank almost to itself must not come late.
            late = np.where((size > 0.5) & (size <= 1) & ~self._spread, np.minimum(late, 0), late)
        return np.lexsort((-size, -key, late, (size > 1) & (order is Order.WHOLE_FIRST)))

    def _rank(self, packing: Packing, unit: int, level_us: float, order: Order) -> int | None:
        space, pool = packing.space, self._pool.item(unit)
        ranks, time_us, size = (
            space.pool_ranks[pool],
            self._time_us.item(unit),
            self._bytes.item(unit),
        )
        start, free = packing.start_us(unit)[ranks], packing.free[ranks]
        fits = (start <= level_us - time_us) & (free >= size) & space.eligible(unit)[ranks]
        score = start
        if order in (Order.LARGEST, Order.TIGHTEST):
            # Each resource counts by how much of it the unit takes.
            spare_us = max(level_us - space.first_call_us.item(pool), 1e-9)
            room = space.pool_most_room.item(pool) + 1
            by_bytes = size / room**2 * (1 if order is Order.TIGHTEST else -1)
            score = start * (time_us / spare_us**2) + free * by_bytes
        best = np.where(fits, score, np.inf).argmin()
        return ranks.item(best) if fits[best] else None
