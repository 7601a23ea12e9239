"""The Lagrangian relaxation: with a price on each rank class's time and memory, units choose alone.

Whatever the prices, what all units then pay, less the worth of all time and memory, is a lower
bound on the latency. HiGHS only finds good prices, by column generation, so the bound's validity
rests on none of its tolerances.
"""

from typing import NamedTuple

import numpy as np

from shardplan._cost import Floats, Ints
from shardplan._search.bound.master import Master
from shardplan._search.bound.pricing import BYTES, TIME, Duals, Menu, Response
from shardplan._sharding import Shardings

# Units are summed into this many buckets, so that the LP's size does not grow with the model.
_BUCKETS = 40
# Column generation ends after this many rounds, or with the bound this close to the LP's value.
_MOST_ROUNDS, _TOLERANCE = 40, 5e-4
# With more rank classes than this, each bucket starts with a column in every class, which it is
# led to by making time this many times as expensive in the others.
_FEW_POOLS, _PROHIBITIVE = 6, 1e6
# The most that floating-point rounding may add to the bound, as a part of its terms.
_ROUNDING = 2e-14
_GOLDEN_RATIO = 0.6180339887498949


class Solution(NamedTuple):
    """The relaxation's optimum for the placements whose slowest rank is in some range."""

    bound_us: float
    makespan_us: float
    duals: Duals
    menu: Menu
    #: The responses that the LP mixes, and [response, bucket] the weight of each.
    responses: list[Response]
    weights: Floats


class Relaxation:
    """Solves the relaxation of one request, for any branch."""

    def __init__(self, shardings: Shardings) -> None:
        self._space, whole = shardings.space, shardings.whole
        self._work_us = whole.time_us.max(axis=1).sum()
        time_us, self._size = whole.time_us.min(axis=1), whole.least_bytes
        order = np.lexsort((self._size, time_us / self._size))
        differs = (np.diff(time_us[order]) != 0) | (np.diff(self._size[order]) != 0)
        shape = np.concatenate([[0], np.cumsum(differs)])
        #: [unit]: equal units share a bucket, and if need be so do those of like time for a byte.
        self.bucket = np.zeros(len(order), dtype=np.int64)
        self.bucket[order] = shape * min(_BUCKETS, shape[-1] + 1) // (shape[-1] + 1)
        self._counts = np.bincount(self.bucket)
        order = np.lexsort((self._size, self.bucket))
        # Small and large units alternate, so that any run of a bucket's units is like the whole.
        order = order[np.lexsort((np.arange(len(order)) * _GOLDEN_RATIO % 1, self.bucket[order]))]
        #: [unit]: its place in its bucket.
        self._place = np.zeros(len(order))
        starts = np.cumsum(self._counts) - self._counts
        self._place[order] = np.arange(len(order)) - np.repeat(starts, self._counts)

    def first_duals(self, menu: Menu) -> list[Duals]:
        """Two sets of prices to start from: with memory free, and with memory expensive."""
        free = np.zeros_like(menu.capacity)
        free[TIME] = 1 / len(self._space.room)
        dear = free.copy()
        dear[BYTES] = self._work_us / (self._space.pool_room + 1)
        return [free, dear]

    def solve(
        self, menu: Menu, levels_us: tuple[float, float], seeds: list[Duals], enough_us: float
    ) -> Solution | None:
        """None if no placement's slowest rank is in this range. Stops at a bound of `enough_us`.

        No class's first call may cost between the range's ends, so that its time is linear there.
        """
        low_us = levels_us[0]
        ranks = np.where(self._space.first_call_us <= low_us, self._space.pool_size, 0)
        master: Master | None = None
        bound_us, best, trials = -np.inf, seeds[0], seeds
        for _ in range(_MOST_ROUNDS):
            for duals in trials:
                response = menu.respond(duals)
                if response.total == np.inf:
                    return None
                if (value := self._bound(response.total, menu, duals, ranks, levels_us)) > bound_us:
                    bound_us, best = value, duals
                if bound_us >= enough_us:
                    return Solution(bound_us, low_us, best, menu, [], np.zeros(0))
                master = master or self._master(menu, ranks, low_us)
                master.add(response)
            assert master is not None
            close_us = bound_us + _TOLERANCE * abs(bound_us)
            found = master.solve() if master.value_us > close_us else None
            if found is None or master.value_us <= close_us:
                break
            trials = [found]
        assert master is not None
        return Solution(bound_us, master.makespan_us, best, menu, *master.mixture())

    def _master(self, menu: Menu, ranks: Ints, low_us: float) -> Master:
        master = Master(self._space, menu, self.bucket, ranks, low_us)
        # Otherwise it would take a round for each class that a bucket is to use.
        for pool in range(len(ranks) if len(ranks) > _FEW_POOLS else 0):
            duals = np.zeros_like(menu.capacity)
            duals[TIME] = np.where(np.arange(len(ranks)) == pool, 1, _PROHIBITIVE)
            master.add(menu.respond(duals))
        return master

    def _bound(
        self, paid: float, menu: Menu, duals: Duals, ranks: Ints, levels_us: tuple[float, float]
    ) -> float:
        space = self._space
        memory = float((duals * menu.capacity).sum())
        worth = duals[TIME] * ranks
        slope, calls = float(worth.sum()), float((worth * space.first_call_us).sum())
        level_us = levels_us[1] if slope > 1 else levels_us[0]
        rounding = _ROUNDING * (paid + memory + level_us * slope)
        return paid - memory + level_us * (1 - slope) + calls - rounding

    def shares(self, solution: Solution) -> tuple[Floats, Floats]:
        """Deal each bucket's mixture out to its units, so that few are left between two responses.

        Gives each unit's weights, [unit, pool] and [unit, form].
        """
        menu, before = solution.menu, np.zeros(len(self.bucket))
        pools = np.zeros(self._space.call_us.shape)
        forms = np.zeros((len(before), menu.forms.max() + 1))
        for response, weights in zip(solution.responses, solution.weights, strict=True):
            after = before + (weights * self._counts)[self.bucket]
            overlap = np.clip(after - self._place, 0, 1) - np.clip(before - self._place, 0, 1)
            held = menu.holds_weights[response.entry]
            entry, pool = response.entry[held], response.pool[held]
            unit = menu.unit[entry]
            np.add.at(pools, (unit, pool), overlap[unit])
            forms[unit, menu.forms[menu.way[entry], pool]] += overlap[unit]
            before = after
        return pools, forms
