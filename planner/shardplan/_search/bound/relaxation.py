"""The Lagrangian relaxation: with a price on each rank class's time and memory, units choose alone.

Whatever the prices, what all units then pay, less the worth of all time and memory, is a lower
bound on the latency. HiGHS only finds good prices, by column generation, so the bound's validity
rests on none of its tolerances.
"""

from typing import NamedTuple

import numpy as np

from shardplan._cost import Floats, Ints
from shardplan._search.bound.master import MasterProblem, clocks
from shardplan._search.bound.pricing import (
    BYTES,
    HELD,
    TIME,
    Duals,
    PricingProblem,
    PricingResponse,
)
from shardplan._sharding import Shardings

# Units are summed into this many buckets, so that the LP's size does not grow with the model.
_BUCKETS = 40
# Column generation ends after this many rounds, or with the bound this close to the LP's value.
_MOST_ROUNDS, _TOLERANCE = 40, 5e-4
# With more rank classes than this, each bucket starts with a column in every class, which it is
# led to by making time this many times as expensive in the others.
_FEW_CLASSES, _PROHIBITIVE = 6, 1e6
# The most that floating-point rounding may add to the bound, as a part of its terms.
_ROUNDING = 2e-14
_GOLDEN_RATIO = 0.6180339887498949


class Solution(NamedTuple):
    """The relaxation's optimum for the placements whose slowest rank is in some range."""

    bound_us: float
    makespan_us: float
    duals: Duals
    pricing: PricingProblem
    #: The responses that the LP mixes, and [response, bucket] the weight of each.
    responses: list[PricingResponse]
    weights: Floats
    #: [class]: the ranks whose starts it pays for, and those that its work needs.
    started: Floats
    needed: Floats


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

    def first_duals(self, pricing: PricingProblem) -> list[Duals]:
        """Two sets of prices to start from: with memory free, and with memory expensive."""
        free = np.zeros_like(pricing.capacity)
        free[TIME] = 1 / len(np.unique(self._space.cost.ranks.clock))
        dear = free.copy()
        dear[BYTES] = self._work_us / (self._space.class_room + 1)
        return [free, dear]

    def solve(
        self,
        pricing: PricingProblem,
        range_us: tuple[float, float],
        counts: Ints,
        seeds: list[Duals],
        enough_us: float,
    ) -> Solution | None:
        """The optimum of one branch, or None if no placement's slowest rank is in this range. Stops
        at a bound of `enough_us`.

        `counts` is [2, class]: the fewest and the most ranks that are in use.
        No class's first call may cost between the range's ends, so that its time is linear there.
        """
        low_us = range_us[0]
        ranks = counts * (self._space.first_call_us <= low_us)
        if (ranks[1] < counts[0]).any():
            return None
        master: MasterProblem | None = None
        bound_us, best, trials = -np.inf, seeds[0], seeds
        for _ in range(_MOST_ROUNDS):
            for duals in trials:
                response = pricing.respond(duals)
                if response.total == np.inf:
                    return None
                if (
                    value := self._bound(response.total, pricing, duals, ranks, range_us)
                ) > bound_us:
                    bound_us, best = value, duals
                if bound_us >= enough_us:
                    return Solution(bound_us, low_us, best, pricing, [], *[np.zeros(0)] * 3)
                master = master or self._master(pricing, ranks, low_us)
                master.add(response)
            assert master is not None
            close_us = bound_us + _TOLERANCE * abs(bound_us)
            found = master.solve() if master.value_us > close_us else None
            if found is None or master.value_us <= close_us:
                break
            trials = [found]
        assert master is not None
        each_us = np.maximum(master.makespan_us - self._space.first_call_us, 1e-9)
        needed = np.minimum(np.maximum(master.started, master.work_us / each_us), ranks[1])
        mixture = master.mixture()
        return Solution(
            bound_us, master.makespan_us, best, pricing, *mixture, master.started, needed
        )

    def _master(self, pricing: PricingProblem, ranks: Ints, low_us: float) -> MasterProblem:
        master = MasterProblem(self._space, pricing, self.bucket, ranks, low_us)
        # Otherwise it would take a round for each class that a bucket is to use.
        classes = ranks.shape[1]
        for rank_class in range(classes if classes > _FEW_CLASSES else 0):
            duals = np.zeros_like(pricing.capacity)
            duals[TIME] = np.where(np.arange(classes) == rank_class, 1, _PROHIBITIVE)
            master.add(pricing.respond(duals))
        return master

    def _bound(
        self,
        paid: float,
        pricing: PricingProblem,
        duals: Duals,
        ranks: Ints,
        range_us: tuple[float, float],
    ) -> float:
        space = self._space
        memory = float(duals[BYTES] @ pricing.capacity[BYTES])
        worth = duals[TIME] * clocks(space, ranks)
        slope, calls = float(worth.sum()), float((worth * space.first_call_us).sum())
        makespan_us = range_us[1] if slope > 1 else range_us[0]
        # A rank is in use if what it brings is worth its start. Each module needs some start.
        brought = (duals[HELD:] * pricing.capacity[HELD:]).sum(axis=0)
        net = space.start_us - brought
        used = np.where(net <= 0, ranks[1], ranks[0])
        further = max(len(space.cost.call_us) - used.sum(), 0)
        starts = net @ used + further * net.min(where=used < ranks[1], initial=space.start_us.min())
        rounding = _ROUNDING * (paid + memory + brought @ used + makespan_us * slope)
        return float(paid - memory + starts + makespan_us * (1 - slope) + calls - rounding)

    def shares(self, solution: Solution) -> tuple[Floats, Floats]:
        """Deal each bucket's mixture out to its units, so that few are left between two responses.

        Gives each unit's weights, [unit, class] and [unit, strategy].
        """
        pricing, before = solution.pricing, np.zeros(len(self.bucket))
        classes = np.zeros(self._space.call_us.shape)
        strategies = np.zeros((len(before), pricing.strategies.max() + 1))
        for response, weights in zip(solution.responses, solution.weights, strict=True):
            after = before + (weights * self._counts)[self.bucket]
            overlap = np.clip(after - self._place, 0, 1) - np.clip(before - self._place, 0, 1)
            held = pricing.holds_weights[response.entry]
            entry, rank_class = response.entry[held], response.rank_class[held]
            unit = pricing.unit[entry]
            np.add.at(classes, (unit, rank_class), overlap[unit])
            strategies[unit, pricing.strategies[pricing.way[entry], rank_class]] += overlap[unit]
            before = after
        return classes, strategies
