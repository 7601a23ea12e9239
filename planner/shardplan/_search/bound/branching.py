"""Branching: divides all placements into branches, and solves the relaxation in each.

One kind of branch is a range for the makespan. No shard may be slower than its top, so a narrow
range rules out what the plain LP would use: a hot table on a slow device, or too few shards.
Another fixes a heavy table's strategy, which is its sharding type and device group, where the LP
mixed several. The third is a range for the number of a class's ranks that are in use: the LP has
the time of the most, and pays the starts of the fewest. The lowest branch's value is the bound.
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
# A class's ranks are counted more closely while this part of the bound is unpaid for their starts.
_UNPAID = 0.01
# `refine` does that this many times, and as many more for each other branching that it is given.
_COUNTINGS_PER_BRANCHING = 2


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
    #: [class]: how many of its ranks to use.
    ranks: Ints


class _Branch(NamedTuple):
    """The placements with a makespan and counts of ranks in some ranges, and no banned strategy."""

    bound_us: float
    order: int
    range_us: tuple[float, float]
    bans: Bans
    #: [2, class]: the fewest and the most ranks in use.
    counts: Ints
    seeds: list[Duals]
    #: None until the branch is solved.
    solution: Solution | None = None


class Bound:
    """The lower bound on a request's latency, which `refine` raises by branching."""

    def __init__(self, shardings: Shardings, memory: float = 1.0) -> None:
        """Solves the root branch. With only a part of the `memory`, it gives guides and no
        bound."""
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
        counts = np.array([_pinned(shardings.space), shardings.space.class_size])
        self._branches = [
            _Branch(
                makespans[0] + self.least_gather_us, next(self._order), makespans, {}, counts, seeds
            )
            for makespans in pairwise(edges)
        ]
        # Below the top range some classes are of no use, so it is the likeliest to be the lowest.
        self._solve(self._branches.pop(), 2 * self._ceiling_us)

    @property
    def value_us(self) -> float:
        """The bound so far, which is infinite once it is proved that nothing fits."""
        lowest = self._branches[0].bound_us if self._branches else np.inf
        return lowest if lowest <= self._ceiling_us else np.inf

    def refine(self, enough_us: float, most_branchings: int) -> None:
        """Raise the bound, until it is enough or branching stops helping."""
        enough_us = min(enough_us, 2 * self._ceiling_us)
        countings = (most_branchings + 1) * _COUNTINGS_PER_BRANCHING
        while self._branches and self._branches[0].bound_us < enough_us:
            lowest = self._branches[0]
            if lowest.solution is None:
                self._solve(heapq.heappop(self._branches), enough_us)
                continue
            children = self._counted(lowest, lowest.solution) if countings else []
            countings -= bool(children)
            if not children and most_branchings > 0:
                children = self._children(lowest, lowest.solution)
                most_branchings -= 1
            if not children:
                return
            heapq.heappop(self._branches)
            seeds = [lowest.solution.duals, *lowest.seeds[:_INHERITED_SEEDS]]
            for child in children:
                starts_us = self._shardings.space.start_us @ child.counts[0]
                bound_us = max(
                    lowest.bound_us, child.range_us[0] + self.least_gather_us + starts_us
                )
                child = child._replace(bound_us=bound_us, order=next(self._order))
                heapq.heappush(self._branches, child._replace(seeds=seeds, solution=None))

    def guides(self, most: int) -> list[Guide]:
        """Guides for the search, from the lowest branches that were solved."""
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
            Prices(duals[TIME], duals[BYTES : CLAIM + 1].sum(axis=0)),
            classes,
            strategies[:, pricing.whole_strategies].sum(axis=1),
            pricing.least(pricing.prices(duals)),
            _whole(solution.needed),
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
        pricing = pricing.without(branch.bans, branch.counts[1] == 0)
        solution = self._relaxation.solve(
            pricing, branch.range_us, branch.counts, branch.seeds, enough_us
        )
        if solution is not None:
            solved = solution if solution.bound_us < enough_us else None
            bound_us = max(branch.bound_us, solution.bound_us)
            heapq.heappush(self._branches, branch._replace(bound_us=bound_us, solution=solved))

    def _counted(self, branch: _Branch, solution: Solution) -> list[_Branch]:
        """Two children with fewer and more ranks of the class whose starts are paid least fully."""
        space = self._shardings.space
        if not solution.responses:
            return []
        needed = _whole(solution.needed)
        unpaid = space.start_us * (needed - solution.started)
        at = int(unpaid.argmax())
        if unpaid.sum() <= _UNPAID * solution.bound_us:
            return []
        # With n ranks that each take w / n and cost s to start, the best n is the root of w / s.
        work_us = solution.needed[at] * (solution.makespan_us - space.first_call_us[at])
        best = math.sqrt(max(work_us, 0) / space.start_us[at])
        least = int(solution.started[at] + 1e-6)
        middle = min(max(round(best), (3 * least + needed[at]) // 4), needed[at] - 1)
        if best >= needed[at]:
            middle = (least + 3 * needed[at] - 3) // 4
        fewer, more = branch.counts.copy(), branch.counts.copy()
        fewer[1, at], more[0, at] = middle, middle + 1
        return [branch._replace(counts=counts) for counts in (fewer, more)]

    def _children(self, branch: _Branch, solution: Solution) -> list[_Branch]:
        """A branch's children, by makespan or by strategy. There are none if branching would not
        help."""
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
        return [branch._replace(range_us=part) for part in ((low, middle), (middle, high))]

    def _branch_on_strategy(self, branch: _Branch, solution: Solution) -> list[_Branch]:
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
        children = ({**branch.bans, unit: bans} for bans in (others, banned | {strategy}))
        return [branch._replace(bans=bans) for bans in children]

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


def _pinned(space: Space) -> Ints:
    """[class]: its ranks that are in use under any placement, since some unit may use no other."""
    only = space.patterns[space.patterns.sum(axis=1) == 1].any(axis=0)
    return np.bincount(space.rank_class[only], minlength=len(space.class_size))


def _whole(ranks: Floats) -> Ints:
    return np.ceil(ranks - 1e-6).astype(np.int64)


def _slowest(space: Space) -> float:
    """More than the latency of any placement with at most one range of a table's rows a rank."""
    cost = space.cost
    shards = cost.ranks.count + cost.dim // space.step
    calls_us = cost.call_us.max() + cost.start_us.max()
    return float((shards * (cost.most_us() + calls_us)).sum()) + cost.fixed_us + 1
