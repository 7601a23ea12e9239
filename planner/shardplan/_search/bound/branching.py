"""Branching: divides all placements into branches, and solves the relaxation in each.

One kind of branch is a range for the makespan. No shard may be slower than its top, so a narrow
range rules out what the plain LP would use: a hot table on a slow device, or too few shards. The
other kind fixes a heavy table's strategy, which is its sharding type and device group, where the
LP mixed several. The lowest branch's value is the bound.
"""

import heapq
import math
from collections.abc import Iterator
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from shardplan._cost import Floats, Ints
from shardplan._search.bound.pricing import BYTES, CLAIM, TIME, Bans, Duals, PricingProblem
from shardplan._search.bound.relaxation import Relaxation, Solution
from shardplan._sharding import Shardings
from shardplan._space.space import Prices, Space

# A range is not divided if its top is within this factor of the LP's makespan, or if lowering it
# to that would raise the solution's cost by less than this factor.
_NARROW, _LEAST_RISE = 1.025, 1.002
# It is divided before any strategy if its top is over this many times the LP's makespan.
_WIDE = 2
# It is divided at most these factors above the LP's makespan, or its bottom if the LP is there.
_ABOVE_MAKESPAN, _ABOVE_BOTTOM = 1.05, 1.3
# A range that starts at zero is divided at this part of its top.
_FROM_ZERO = 1 / 1024
# No branching on a unit that pays under this part of the bound, or whose bucket has more units.
_HEAVY, _MOST_TWINS = 0.04, 3
# What counts as just under 1: of a strategy's weight, and of a table's time.
_ALMOST = 0.999
# A branch whose bound passes another's by this factor waits, half solved, until it is the lowest.
_WAITING = 1.1
# A branch starts from its parent's prices, and this many of those that the parent started from.
_INHERITED_SEEDS = 2


#: A new branch's range of makespans, and its bans.
_Child = tuple[tuple[float, float], Bans]


class Guide(NamedTuple):
    """What the relaxation suggests to the search."""

    bound_us: float
    makespan_us: float
    prices: Prices
    #: [unit, class]: its weight in each rank class.
    classes: Floats
    #: [unit]: its weight in one shard.
    whole: Floats
    #: [unit]: the least that it pays at those prices.
    price: Floats


class _Branch(NamedTuple):
    """The placements whose makespan is in a range, and which use no banned strategy."""

    bound_us: float
    order: int
    range_us: tuple[float, float]
    bans: Bans
    seeds: list[Duals]
    #: None until the branch is solved.
    solution: Solution | None = None


class Bound:
    """The lower bound on a request's latency, which `refine` raises by branching."""

    def __init__(self, shardings: Shardings, memory: float = 1.0) -> None:
        """With only a part of the `memory`, it gives guides and no bound."""
        self._memory = memory
        self._shardings, self._relaxation = shardings, Relaxation(shardings)
        self._order = count()
        #: Some placement is faster than this, if any fits.
        self._ceiling_us = _slowest(shardings.space)
        self._pricings: dict[float, PricingProblem] = {}
        pricing = self._pricing(self._ceiling_us)
        #: What the gather costs under any placement.
        self.least_gather_us = float(pricing.least(pricing.gather_us).sum())
        edges = [*np.unique(shardings.space.first_call_us).tolist(), self._ceiling_us]
        seeds = self._relaxation.first_duals(pricing)
        self._branches = [
            _Branch(makespans[0] + self.least_gather_us, next(self._order), makespans, {}, seeds)
            for makespans in pairwise(edges)
        ]
        # Below the top range some classes are of no use, so it is the likeliest to be the lowest.
        self._solve(self._branches.pop(), 2 * self._ceiling_us)

    @property
    def value_us(self) -> float:
        """Infinite once it is proved that nothing fits."""
        lowest = self._branches[0].bound_us if self._branches else np.inf
        return lowest if lowest <= self._ceiling_us else np.inf

    def refine(self, enough_us: float, most_branchings: int) -> None:
        """Raise the bound, until it is enough or branching stops helping."""
        enough_us = min(enough_us, 2 * self._ceiling_us)
        while self._branches and self._branches[0].bound_us < enough_us:
            lowest = self._branches[0]
            if lowest.solution is None:
                self._solve(heapq.heappop(self._branches), enough_us)
                continue
            children = self._children(lowest, lowest.solution) if most_branchings > 0 else []
            if not children:
                return
            most_branchings -= 1
            heapq.heappop(self._branches)
            seeds = [lowest.solution.duals, *lowest.seeds[:_INHERITED_SEEDS]]
            for range_us, bans in children:
                bound_us = max(lowest.bound_us, range_us[0] + self.least_gather_us)
                child = _Branch(bound_us, next(self._order), range_us, bans, seeds)
                heapq.heappush(self._branches, child)

    def guides(self, most: int) -> list[Guide]:
        """From the lowest branches that were solved."""
        solved = [b.solution for b in sorted(self._branches) if b.solution and b.solution.responses]
        return [self._guide(solution) for solution in solved[:most]]

    def _guide(self, solution: Solution) -> Guide:
        pricing, duals = solution.pricing, solution.duals.copy()
        # The search sees for itself what fits on a rank, and needs no price on rounding cuts.
        duals[CLAIM + 1 :] = 0
        classes, strategies = self._relaxation.shares(solution)
        return Guide(
            solution.bound_us,
            solution.makespan_us,
            Prices(duals[TIME], duals[BYTES] + duals[CLAIM]),
            classes,
            strategies[:, pricing.whole_strategies].sum(axis=1),
            pricing.least(pricing.prices(duals)),
        )

    def _pricing(self, makespan_us: float) -> PricingProblem:
        if makespan_us not in self._pricings:
            pricing = self._pricings[makespan_us] = PricingProblem(self._shardings, makespan_us)
            pricing.capacity[BYTES : CLAIM + 1] *= self._memory
        return self._pricings[makespan_us]

    def _solve(self, branch: _Branch, enough_us: float) -> None:
        others = (other.bound_us for other in self._branches if other.solution)
        enough_us = min(enough_us, _WAITING * max(min(others, default=np.inf), branch.bound_us))
        pricing = self._pricing(branch.range_us[1])
        pricing = pricing.without(branch.bans) if branch.bans else pricing
        solution = self._relaxation.solve(pricing, branch.range_us, branch.seeds, enough_us)
        if solution is not None:
            solved = solution if solution.bound_us < enough_us else None
            bound_us = max(branch.bound_us, solution.bound_us)
            heapq.heappush(self._branches, branch._replace(bound_us=bound_us, solution=solved))

    def _children(self, branch: _Branch, solution: Solution) -> list[_Child]:
        """The range and the bans of each child. There are none if branching would not help."""
        low, high = branch.range_us
        makespan = max(solution.makespan_us, low)
        wide = high > _WIDE * makespan
        if not wide and (children := self._branch_on_strategy(branch, solution)):
            return children
        if high <= makespan * _NARROW or self._stands(solution, makespan):
            return self._branch_on_strategy(branch, solution) if wide else []
        if makespan > low * _NARROW:
            middle = min(makespan * _ABOVE_MAKESPAN, math.sqrt(makespan * high))
        else:
            middle = min(math.sqrt(low * high), _ABOVE_BOTTOM * low) or high * _FROM_ZERO
            # Just under the slowest whole table, which the lower range must then do without.
            slowest = _ALMOST * self._slowest_whole_us(solution)
            middle = slowest if middle < slowest < high else middle
        return [((low, middle), branch.bans), ((middle, high), branch.bans)]

    def _branch_on_strategy(self, branch: _Branch, solution: Solution) -> list[_Child]:
        """Two children: the heaviest mixed unit has its likeliest strategy, or any other."""
        price = solution.pricing.least(solution.pricing.prices(solution.duals))
        _, strategies = self._relaxation.shares(solution)
        bucket = self._relaxation.bucket
        mixed = (strategies.max(axis=1) < _ALMOST) & (np.bincount(bucket)[bucket] <= _MOST_TWINS)
        weight = np.where(mixed & (price >= _HEAVY * solution.bound_us), price, 0)
        weight *= np.sqrt(np.maximum(1 - strategies.max(axis=1), 0))
        unit = int(weight.argmax())
        if not solution.responses or weight[unit] <= 0:
            return []
        strategy, banned = int(strategies[unit].argmax()), branch.bans.get(unit, frozenset())
        others = frozenset(range(strategies.shape[1])) - {strategy}
        ranged = branch.range_us
        return [(ranged, {**branch.bans, unit: bans}) for bans in (others, banned | {strategy})]

    def _used(self, solution: Solution) -> Iterator[tuple[Ints, Ints]]:
        """The entries that the LP's solution has some of, and their rank classes."""
        bucket = self._relaxation.bucket
        for response, weights in zip(solution.responses, solution.weights, strict=True):
            used = weights[bucket[solution.pricing.unit[response.entry]]] > 1e-6
            yield response.entry[used], response.rank_class[used]

    def _slowest_whole_us(self, solution: Solution) -> float:
        pricing, call_us = solution.pricing, self._shardings.space.call_us
        slowest_us = 0.0
        for entry, rank_class in self._used(solution):
            time_us = pricing.time_us[entry, rank_class] + call_us[pricing.unit[entry], rank_class]
            slowest_us = float(time_us.max(initial=slowest_us, where=pricing.whole[entry]))
        return slowest_us

    def _stands(self, solution: Solution, makespan_us: float) -> bool:
        """Whether the LP's solution is the same with no shard slower than its own makespan."""
        wide, narrow = solution.pricing, PricingProblem(self._shardings, makespan_us)

        def costs(pricing: PricingProblem, at: tuple[Ints, Ints]) -> Floats:
            work_us = pricing.gather_us[at] + pricing.time_us[at]
            return np.array([work_us.sum(), pricing.amounts[CLAIM][at].sum()])

        used = self._used(solution)
        return not any((costs(narrow, at) > costs(wide, at) * _LEAST_RISE).any() for at in used)


def _slowest(space: Space) -> float:
    """More than the latency of any placement with at most one range of a table's rows a rank."""
    cost = space.cost
    shards = cost.ranks.count + cost.dim // space.step
    return float((shards * (cost.most_us() + cost.call_us.max())).sum()) + 1
