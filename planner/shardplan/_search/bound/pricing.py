"""The pricing problem of column generation: each unit's cheapest relaxed placement at some prices."""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

import numpy as np

from shardplan._cost import Floats, Ints
from shardplan._sharding import SHARDINGS, Shardings
from shardplan._sharding.base import Part
from shardplan._space.space import Space

#: For some units, the strategies that they may not have. See `Menu.forms`.
Bans = Mapping[int, frozenset[int]]
#: [resource, pool]: microseconds of latency for one of each resource.
Duals = Floats
# The resources. After these comes one for each rounding cut.
TIME, BYTES, CLAIM = range(3)


class Response(NamedTuple):
    """The pricing problem's solution: what the units choose at some prices, and pay in all."""

    total: float
    #: The entries that are chosen, and the pool of each.
    entry: Ints
    pool: Ints


class Menu:
    """The relaxed ways to place each unit, if no rank may take longer than `level_us`."""

    def __init__(self, shardings: Shardings, level_us: float) -> None:
        space = shardings.space
        limit_us = level_us * (1 + 1e-12) - space.call_us
        owned = [(sharding, way) for sharding in shardings.all for way in sharding.relax(limit_us)]
        calls = _further_calls(space, limit_us)
        ways = [way + calls for _, way in owned]
        parts = [part for way in ways for part in way]
        lengths = [len(part.unit) for part in parts]
        #: [entry]
        self.unit = np.concatenate([part.unit for part in parts])
        self.way = np.repeat([index for index, way in enumerate(ways) for _ in way], lengths)
        self.whole = np.array([sharding is shardings.whole for sharding, _ in owned])[self.way]
        self.holds_weights = np.repeat([part is way[0] for way in ways for part in way], lengths)
        sizes = shardings.lump_sizes
        #: [resource, entry, pool]
        self.amounts = np.concatenate([_amounts(part, sizes) for part in parts], axis=1)
        self.time_us, self.bytes = self.amounts[TIME], self.amounts[BYTES]
        lumps = [np.bincount(space.pool, space.room // size[space.pool]) for size in sizes]
        claims = space.pool_size * space.pool_most_room.astype(np.float64)
        #: [resource, pool]: what there is of each, but for time, which depends on the level.
        self.capacity = np.array([0 * claims, space.pool_room, claims, *lumps])
        #: [entry, pool]: infinite where an entry cannot be.
        self.gather_us = np.concatenate([np.where(p.possible, p.gather_us, np.inf) for p in parts])
        number = {kind: index for index, kind in enumerate(SHARDINGS)}
        by_group = len(number) * space.pool_group
        #: [way, pool]: a number for its strategy, which is the sharding type and, unless that spans
        #: groups, the device group. A real placement has one strategy. The LP may mix several.
        self.forms = np.array(
            [number[s.kind] + np.where(s.spans_groups, 0, by_group) for s, _ in owned]
        )
        #: The strategies that keep a unit whole.
        self.whole_forms = number[shardings.whole.kind] + np.unique(by_group)
        self._entries = np.arange(len(self.unit))
        self._slot = self.unit * len(ways) + self.way
        self._absent = np.full(len(space.members) * len(ways), np.inf)
        self._absent[self._slot[self.holds_weights]] = 0

    def without(self, bans: Bans) -> "Menu":
        menu = copy(self)
        menu.gather_us = self.gather_us.copy()
        for unit, forms in bans.items():
            entries = np.flatnonzero((self.unit == unit) & self.holds_weights)
            banned = np.isin(self.forms[self.way[entries]], list(forms))
            menu.gather_us[entries] += np.where(banned, np.inf, 0)
        return menu

    def prices(self, duals: Duals) -> Floats:
        price = self.gather_us.copy()
        for resource in np.flatnonzero(duals.any(axis=1)):
            price += self.amounts[resource] * duals[resource]
        return price

    def respond(self, duals: Duals) -> Response:
        price = self.prices(duals)
        pool = price.argmin(axis=1)
        totals = self._by_way(price[self._entries, pool])
        way = totals.argmin(axis=1)
        entry = np.flatnonzero(way[self.unit] == self.way)
        return Response(float(totals[np.arange(len(way)), way].sum()), entry, pool[entry])

    def least(self, amounts: Floats) -> Floats:
        """[unit]: the least sum of `amounts[entry, pool]` of any way. Infinite if it has none."""
        lowest = np.where(np.isfinite(self.gather_us), amounts, np.inf).min(axis=1)
        return np.asarray(self._by_way(lowest).min(axis=1))

    def _by_way(self, amounts: Floats) -> Floats:
        totals = np.bincount(self._slot, amounts, len(self._absent)) + self._absent
        return np.asarray(totals).reshape(-1, len(self.forms))


def _further_calls(space: Space, limit_us: Floats) -> list[Part]:
    """The calls that some rank must add to its first, where modules outnumber ranks.

    They are charged to the first unit.
    """
    further = len(space.cost.call_us) - len(space.room)
    if further <= 0:
        return []
    time_us, anywhere = further * space.first_call_us[None], limit_us.max(axis=0)[None] >= 0
    return [Part(np.zeros(1, dtype=np.int64), time_us, 0 * time_us, 0 * time_us, anywhere)]


def _amounts(part: Part, lump_sizes: Floats) -> Floats:
    amounts = np.zeros((CLAIM + 1 + len(lump_sizes), *part.time_us.shape))
    amounts[TIME], amounts[BYTES] = part.time_us, part.bytes
    amounts[CLAIM] = part.bytes if part.claim is None else part.claim
    if part.lumps is not None:
        size, count = part.lumps
        amounts[CLAIM + 1 :] = size // lump_sizes[:, None] * count
    return amounts
