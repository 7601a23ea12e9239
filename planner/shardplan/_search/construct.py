"""Greedy construction: units go one by one where the relaxation put them, if there is room."""

from enum import Enum

import numpy as np

from shardplan._cost import Bools, Floats, Ints, Option
from shardplan._search.bound.branching import Guide
from shardplan._search.packing import Packing
from shardplan._search.place import best_option, whole_option
from shardplan._sharding import Shardings
from shardplan._space.space import Prices, Space

# The least prices: of all ranks' time, and of all memory as a part of the makespan.
_TIME_FLOOR, _MEMORY_FLOOR = 0.01, 1e-4
# To settle ties as the relaxation did, other rank classes look this much more expensive to a unit,
_ELSEWHERE = 1.15
# and memory looks this much cheaper to a unit that is to take what is left of it.
_LEFT_OVER = 0.85
# A unit that the relaxation cut stays whole if that costs at most this many times its price.
_WHOLE_ANYWAY = 1.12
# Memory is why a unit was spread over classes if its rent is over this part of its other costs.
_SPREAD_RENT = 0.02
# A unit's regret counts if its rent is over this part of its price. It is graded by how many of
# these parts of its rent it stays under.
_HIGH_RENT, _REGRET_GRADES = 0.1, (1, 0.3, 0.1)
# Beyond these parts of a rank's memory, a unit does not wait: if it cannot be cut; in TIGHTEST.
_LARGE_UNCUTTABLE, _LARGE = 0.2, 0.5
# Once a unit found no cut, none is sought for those over this part of its size, as long as they
# stay within this factor of the target when whole.
_SIMILAR_SIZE, _OVERSHOOT = 0.7, 1.02
# A unit goes first in later builds only if it overpaid by at least this part of the bound.
_LEAST_OVERPAYMENT = 0.03
# Before it go all that overpaid this many times the mean for each byte, if together they overpaid
# by this part of the bound: they were crowded out of memory that others need less.
_DENSE, _LEAST_CROWDING = 4, 0.1


class Order(Enum):
    """The order that a build places units in, and how it picks a rank for each."""

    #: By the larger of time and bytes; each to the rank that stays the emptiest in both.
    LARGEST = 1
    #: By time; each to the least loaded rank, and large cold tables into what is left.
    HOTTEST = 2
    #: By bytes; each to the rank whose memory it fills best, which leaves few and large gaps.
    TIGHTEST = 3
    #: As HOTTEST, but whole units first, so that cut ones do not fill ranks and leave them idle.
    WHOLE_FIRST = 4


def floored(space: Space, prices: Prices, target_us: float) -> Prices:
    """The prices, raised a little so that a build wastes no resource whose price is zero."""
    time = prices.time + _TIME_FLOOR / len(space.room)
    return Prices(time, prices.bytes + _MEMORY_FLOOR * target_us / (space.class_room.sum() + 1))


class Builder:
    """Builds placements from one guide. A unit's rent is the price of its memory."""

    def __init__(self, shardings: Shardings, guide: Guide) -> None:
        self._shardings, self.guide = shardings, guide
        #: How many units, in all builds so far, needed a search over their cuts.
        self.searches = 0
        whole = shardings.whole
        #: [unit, class]: where the relaxation put some of it; and [unit]: where it put most.
        self._wanted = guide.classes > 1e-6
        self._class = guide.classes.argmax(axis=1)
        at = np.arange(len(self._class)), self._class
        self._time_us, self._bytes = whole.time_us[at], whole.bytes[at]
        work = whole.gather_us + whole.time_us * guide.prices.time
        rents = whole.bytes * guide.prices.bytes
        rent = np.where(self._wanted, rents, 0).max(axis=1)
        cheap = (guide.whole > 1 - 1e-6) | (work[at] + rents[at] <= _WHOLE_ANYWAY * guide.price)
        #: [unit]: whether it should be whole in one class; and whether memory spread it over more.
        self._settled = whole.allowed[at] & cheap & (self._wanted.sum(axis=1) == 1)
        self._spread = (self._wanted.sum(axis=1) > 1) & (rent > _SPREAD_RENT * work[at])
        self._late = self._lateness(work + rents, rent)

    def _lateness(self, price: Floats, rent: Floats) -> Ints:
        """[unit]: the first sort key. Where memory is scarce, units go by regret, highest first.

        A unit's regret is what it would lose in its next best place.
        """
        space = self._shardings.space
        price = np.where(space.reaches, price, np.inf)
        own = np.where(self._wanted, price, np.inf).min(axis=1)

        def indifference(elsewhere: Bools) -> Ints:
            regret = np.where(elsewhere, price, np.inf).min(axis=1) - own
            grade = np.sum([regret < part * rent for part in _REGRET_GRADES], axis=0)
            return np.where(rent > _HIGH_RENT * own, grade, 0)

        other_groups = space.class_group != space.class_group[self._class, None]
        other_classes = np.arange(price.shape[1]) != self._class[:, None]
        keys = indifference(other_groups), indifference(other_classes), self._spread
        grades = len(_REGRET_GRADES) + 1
        late = np.asarray(np.ravel_multi_index(keys, (grades, grades, 2)))
        # Last come those that the relaxation spread over groups.
        late[self._spread & (self._wanted & other_groups).any(axis=1)] = late.max() + 1
        large = self._bytes > _LARGE_UNCUTTABLE * space.class_most_room[self._class]
        late[large & ~self._shardings.cuttable] = 0
        # First come those that may use only one rank.
        late[space.group_reach.sum(axis=1) == 1] = -1
        return late

    def build(self, target_us: float, order: Order) -> Packing | None:
        """Builds one placement, or gives None if a unit found no memory."""
        shardings = self._shardings
        packing, space = Packing(shardings), shardings.space
        for ranks, count in zip(space.class_ranks, self.guide.ranks.tolist(), strict=True):
            packing.counted_on[ranks[np.argsort(-space.room[ranks], kind="stable")[:count]]] = True
        prices = floored(space, self.guide.prices, target_us)
        load = self._time_us / max(target_us, 1e-9)
        size = self._bytes / (space.class_most_room[self._class] + 1)
        uncut = np.full(len(space.class_size), np.inf)
        overpaid = np.zeros(len(size))
        for unit in self._sequence(load, size, order).tolist():
            settled, rank_class = self._settled[unit], self._class[unit]
            if settled and (rank := self._rank(packing, unit, target_us, order)) is not None:
                packing.put(unit, shardings.whole.option(unit, rank))
                continue
            # Room only shrinks, so a unit as large as one that found no cut will find none.
            stay_whole = settled and size[unit] > uncut[rank_class]
            option, overpaid[unit] = self._search(packing, unit, target_us, prices, stay_whole)
            if option is None:
                break
            if settled and len(option.loads) == 1:
                uncut[rank_class] = min(uncut[rank_class], _SIMILAR_SIZE * size[unit])
            packing.put(unit, option)
            target_us = max(target_us, packing.makespan_us)
        packing.counted_on[:] = False
        self._promote(overpaid.clip(min=0))
        return packing if packing.fits else None

    def _promote(self, overpaid: Floats) -> None:
        """Move the units that overpaid to the front of later builds."""
        worst = overpaid.argmax()
        if overpaid[worst] > _LEAST_OVERPAYMENT * self.guide.bound_us:
            self._late[worst] = min(self._late.min(), 0) - 1
        dense = overpaid / self._bytes > _DENSE * overpaid.sum() / self._bytes.sum()
        if overpaid[dense].sum() > _LEAST_CROWDING * self.guide.bound_us:
            self._late[dense] = min(self._late.min(), 0) - 1

    def _search(
        self, packing: Packing, unit: int, target_us: float, prices: Prices, stay_whole: bool
    ) -> tuple[Option | None, float]:
        """The unit's best option, and what that costs beyond the relaxation's price."""
        bias = np.where(self._wanted[unit], 1, _ELSEWHERE)
        discount = _LEFT_OVER if self._spread[unit] else 1
        own = Prices(prices.time * bias, prices.bytes * bias * discount)
        if stay_whole and (option := whole_option(packing, unit, target_us, own)):
            times = packing.times_with(option)
            if times and max(times.values()) <= _OVERSHOOT * target_us:
                return option, 0.0
        self.searches += 1
        fair = self.guide.price.item(unit)
        best = best_option(packing, unit, target_us, own, fair * discount)
        return best.option, best.score - fair

    def _sequence(self, load: Floats, size: Floats, order: Order) -> Ints:
        key = {Order.LARGEST: np.maximum(load, size), Order.TIGHTEST: size}.get(order, load)
        late = self._late
        if order is Order.TIGHTEST:
            large = (size > _LARGE) & (size <= 1) & ~self._spread
            late = np.where(large, np.minimum(late, 0), late)
        return np.lexsort((-size, -key, late, (size > 1) & (order is Order.WHOLE_FIRST)))

    def _rank(self, packing: Packing, unit: int, target_us: float, order: Order) -> int | None:
        """The rank of its class for a whole unit, if one has the time and the memory."""
        space, rank_class = packing.space, self._class.item(unit)
        ranks = space.class_ranks[rank_class]
        time_us, size = self._time_us.item(unit), self._bytes.item(unit)
        start, free = packing.start_us(unit)[ranks], packing.free[ranks]
        latest_us, is_open = target_us - time_us, packing.open_to(unit)
        if space.start_us.item(rank_class):
            is_open = is_open & (packing.extra_starts_us(space.calls[unit]) == 0)
        score = start
        if len(ranks) > 1 and order in (Order.LARGEST, Order.TIGHTEST):
            # Each resource counts by how much of it the unit takes.
            spare_us = max(target_us - space.first_call_us.item(rank_class), 1e-9)
            room = space.class_most_room.item(rank_class) + 1
            by_bytes = size / room**2 * (1 if order is Order.TIGHTEST else -1)
            score = start * (time_us / spare_us**2) + free * by_bytes
        best = score.argmin()
        # The best rank mostly has room, and is quicker to check alone.
        if start[best] <= latest_us and free[best] >= size and is_open[ranks[best]]:
            return int(ranks[best])
        fits = (start <= latest_us) & (free >= size) & is_open[ranks]
        best = np.where(fits, score, np.inf).argmin()
        return int(ranks[best]) if fits[best] else None
