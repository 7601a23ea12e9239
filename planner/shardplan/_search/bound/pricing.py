"""The pricing problem of column generation: each unit's cheapest placement at some prices."""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

import numpy as np

from shardplan._cost import Bools, Floats, Ints
from shardplan._sharding import SHARDINGS, Shardings
from shardplan._sharding.base import RelaxedWork
from shardplan._space.space import Space

#: For some units, the strategies that they may not have. See `PricingProblem.strategies`.
Bans = Mapping[int, frozenset[int]]
#: [resource, class]: microseconds of latency for one of each resource.
Duals = Floats
# The resources. After these comes one for each rounding cut, and one if there are `Space.rivals`.
# BYTES are counted against all of a class's ranks, and HELD is the same bytes against those in use.
TIME, BYTES, HELD, CLAIM = range(4)


class PricingResponse(NamedTuple):
    """The pricing problem's solution: what the units choose at some prices, and pay in all."""

    total: float
    #: The entries that are chosen, and the rank class of each.
    entry: Ints
    rank_class: Ints


class PricingProblem:
    """The relaxed ways to place each unit, if no rank may take longer than `makespan_us`."""

    def __init__(self, shardings: Shardings, makespan_us: float) -> None:
        space = shardings.space
        limit_us = makespan_us * (1 + 1e-12) - space.call_us
        owned = [(sharding, way) for sharding in shardings.all for way in sharding.relax(limit_us)]
        calls = _shared_costs(space, limit_us)
        ways = [way + calls for _, way in owned]
        parts = [part for way in ways for part in way]
        lengths = [len(part.unit) for part in parts]
        #: [entry]
        self.unit = np.concatenate([part.unit for part in parts])
        self.way = np.repeat([index for index, way in enumerate(ways) for _ in way], lengths)
        self.whole = np.array([sharding is shardings.whole for sharding, _ in owned])[self.way]
        self.holds_weights = np.repeat([part is way[0] for way in ways for part in way], lengths)
        sizes = shardings.rounding_divisors
        #: [resource, entry, class]
        self.amounts = np.concatenate([_amounts(space, part, sizes) for part in parts], axis=1)
        self.time_us, self.bytes = self.amounts[TIME], self.amounts[BYTES]
        most = space.class_most_room.astype(np.float64)
        granules = [most // size for size in sizes]
        if space.rivals.any():
            granules.append(np.ones_like(most))
        #: [resource, class]: what there is of each. Time depends on the makespan, and from HELD on
        #: it is what each rank in use brings.
        self.capacity = np.array([0 * most, space.class_room, most, most, *granules])
        #: [entry, class]: infinite where an entry cannot be.
        self.gather_us = np.concatenate([np.where(p.possible, p.gather_us, np.inf) for p in parts])
        number = {sharding_type: index for index, sharding_type in enumerate(SHARDINGS)}
        by_group = len(number) * space.class_group
        #: [way, class]: a number for its strategy, which is the sharding type and, unless that
        #: spans groups, the device group. A real placement has one. The LP may mix several.
        self.strategies = np.array(
            [number[s.sharding_type] + np.where(s.spans_groups, 0, by_group) for s, _ in owned]
        )
        #: The strategies that keep a unit whole.
        self.whole_strategies = number[shardings.whole.sharding_type] + np.unique(by_group)
        self._entries = np.arange(len(self.unit))
        self._slot = self.unit * len(ways) + self.way
        self._absent = np.full(len(space.members) * len(ways), np.inf)
        self._absent[self._slot[self.holds_weights]] = 0

    def without(self, bans: Bans, closed: Bools) -> "PricingProblem":
        """This problem with none of these strategies, and with no rank of the `closed` classes."""
        pricing = copy(self)
        pricing.gather_us = np.where(closed, np.inf, self.gather_us)
        for unit, strategies in bans.items():
            entries = np.flatnonzero((self.unit == unit) & self.holds_weights)
            banned = np.isin(self.strategies[self.way[entries]], list(strategies))
            pricing.gather_us[entries] += np.where(banned, np.inf, 0)
        return pricing

    def prices(self, duals: Duals) -> Floats:
        price = self.gather_us.copy()
        for resource in np.flatnonzero(duals.any(axis=1)):
            price += self.amounts[resource] * duals[resource]
        return price

    def respond(self, duals: Duals) -> PricingResponse:
        price = self.prices(duals)
        rank_class = price.argmin(axis=1)
        totals = self._by_way(price[self._entries, rank_class])
        way = totals.argmin(axis=1)
        entry = np.flatnonzero(way[self.unit] == self.way)
        return PricingResponse(
            float(totals[np.arange(len(way)), way].sum()), entry, rank_class[entry]
        )

    def least(self, amounts: Floats) -> Floats:
        """[unit]: the least sum of `amounts[entry, class]` of any way. Infinite if it has none."""
        lowest = np.where(np.isfinite(self.gather_us), amounts, np.inf).min(axis=1)
        return np.asarray(self._by_way(lowest).min(axis=1))

    def _by_way(self, amounts: Floats) -> Floats:
        totals = np.bincount(self._slot, amounts, len(self._absent)) + self._absent
        return np.asarray(totals).reshape(-1, len(self.strategies))


def _shared_costs(space: Space, limit_us: Floats) -> list[RelaxedWork]:
    """The launcher's fixed time, and the calls that some rank must add to its first where modules
    outnumber ranks. They are charged to the first unit."""
    further = max(len(space.cost.call_us) - len(space.room), 0)
    time_us, anywhere = further * space.first_call_us[None], limit_us.max(axis=0)[None] >= 0
    nothing, first = 0 * time_us, np.zeros(1, dtype=np.int64)
    return [RelaxedWork(first, time_us, nothing, nothing + space.cost.fixed_us, anywhere)]


def _amounts(space: Space, part: RelaxedWork, rounding_divisors: Floats) -> Floats:
    amounts = np.zeros((CLAIM + 1 + len(rounding_divisors), *part.time_us.shape))
    amounts[TIME], amounts[BYTES], amounts[HELD] = part.time_us, part.bytes, part.bytes
    amounts[CLAIM] = part.bytes if part.claim is None else part.claim
    if part.granules is not None:
        size, count = part.granules
        amounts[CLAIM + 1 :] = size // rounding_divisors[:, None] * count
    if not space.rivals.any():
        return amounts
    limited = space.class_max_count == space.max_count.min()
    outputs = space.rivals[part.unit, None] * limited * part.full_outputs
    return np.concatenate([amounts, outputs[None]])
