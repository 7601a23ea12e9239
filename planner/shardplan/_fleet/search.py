"""The search over designs: the cheapest of a shape, and the nearest target that any can meet."""

from collections.abc import Callable, Iterable
from functools import cache
from heapq import heappop, heappush
from itertools import count
from math import ceil, floor, inf
from typing import NamedTuple

from shardplan._errors import InvalidRequestError
from shardplan._fleet.bounds import Bounds
from shardplan._fleet.counts import Counts, Scaling, Target, to_digits
from shardplan._fleet.designs import SHAPES, Design, Designs, Shape
from shardplan._fleet.processes import serving_of
from shardplan._planner import Placed, place
from shardplan._schema import DISK, MOST_WORKER_RANKS, WORKERS, FleetRequest


class Planned(NamedTuple):
    placed: Placed
    scaling: Scaling


class Sized(NamedTuple):
    """A planned design, with counts that meet the target."""

    planned: Planned
    counts: Counts
    price: float


class Miss(NamedTuple):
    """Why a design has no fleet. The least of several says most."""

    #: 0: too slow. 1: too few machines are allowed. 2: it has no plan. 3: there is no such design.
    #: 4: the request rules its shape out.
    stage: int
    by: float
    reason: str


def _miss(scaling: Scaling, p99_ms: float, target: Target) -> Miss | None:
    """Why a design with this lowest p99 cannot meet the target at any counts."""
    if (most := scaling.most_per_s_at_all()) < target.per_s:
        cause = f"the most machines that are allowed take {most:,.0f} requests a second"
        return Miss(1, -most, f"with {scaling.design}, {cause}")
    if p99_ms > target.p99_ms:
        cause = f"the p99 is at least {p99_ms:,.4g} ms, however many machines there are"
        return Miss(0, p99_ms, f"with {scaling.design}, {cause}")
    return None


class Search:
    """Branch and bound. A design is planned at most once, and only if its bound allows."""

    def __init__(self, request: FleetRequest) -> None:
        self.designs, self._spare = Designs(request), request.spare
        self._bounds, self.planned = Bounds(self.designs), cache(self._plan)

    def cheapest(self, shapes: Iterable[Shape], target: Target) -> Sized | Miss:
        """The cheapest fleet of these shapes, or why the nearest to one fails."""
        found: list[Sized] = []
        misses: list[Miss] = []

        def is_in_reach(scaling: Scaling, p99_ms: float) -> bool:
            if miss := _miss(scaling, p99_ms, target):
                misses.append(miss)
            return miss is None

        def least_price(least: Scaling) -> float:
            if is_in_reach(least, least.serving.idle_us / 1e3):
                return least.design.price(*least.fewest(target.per_s))
            return inf

        def has_chance(least: Scaling, _: float) -> bool:
            return is_in_reach(least, least.lowest_p99_ms(target.per_s))

        def price(planned: Planned, to_beat: float) -> float:
            scaling = planned.scaling
            if counts := scaling.cheapest(target, to_beat):
                found.append(Sized(planned, counts, scaling.design.price(*counts)))
                return found[-1].price
            if not found:
                is_in_reach(scaling, scaling.lowest_p99_ms(target.per_s))
            return inf

        self._lowest(shapes, least_price, has_chance, price, misses)
        return found[-1] if found else min(misses)

    def nearest(self, target: Target) -> tuple[Miss, Target | None]:
        """Why the design that comes nearest misses the target, and what it meets: as much of the
        rate as can be had, and then as near a p99. That is None if no design has a plan."""
        misses: list[Miss] = []

        def shortfall(scaling: Scaling) -> float:
            return -min(scaling.most_per_s_at_all(), target.per_s)

        per_s = -self._lowest(
            SHAPES, shortfall, lambda *_: True, lambda found, _: shortfall(found.scaling), misses
        )
        if per_s < 0:
            return min(misses), None
        if per_s < target.per_s:
            per_s = to_digits(per_s, 2, floor)

        def least_ms(least: Scaling) -> float:
            return least.serving.idle_us / 1e3 if least.most_per_s_at_all() >= per_s else inf

        def rounded_ms(scaling: Scaling) -> float:
            p99_ms = scaling.lowest_p99_ms(per_s)
            return p99_ms if p99_ms == inf else max(to_digits(p99_ms, 2, ceil), target.p99_ms)

        def planned_ms(planned: Planned, _: float) -> float:
            scaling = planned.scaling
            if miss := _miss(scaling, scaling.lowest_p99_ms(target.per_s), target):
                misses.append(miss)
            return rounded_ms(scaling)

        lowest_ms = self._lowest(
            SHAPES, least_ms, lambda least, lowest: rounded_ms(least) < lowest, planned_ms, []
        )
        return min(misses), Target(per_s, lowest_ms)

    def _lowest(
        self,
        shapes: Iterable[Shape],
        bound: Callable[[Scaling], float],
        has_chance: Callable[[Scaling, float], bool],
        score: Callable[[Planned, float], float],
        misses: list[Miss],
    ) -> float:
        """The lowest score of any design. `bound` is quick, and `has_chance` is a slower test
        before planning. That and `score` are also told the lowest so far."""
        # With `or_more`, an entry stands for a design and all those that only have more ranks.
        heap: list[tuple[float, bool, int, Design]] = []
        order, lowest = count(), inf

        def add(design: Design, or_more: bool) -> None:
            heappush(heap, (bound(self.least(design, or_more)), or_more, next(order), design))

        for shape in shapes:
            if cause := self.designs.barred(shape):
                misses.append(Miss(4, len(misses), cause))
                continue
            for design in self.designs.of(shape):
                if isinstance(design, str):
                    misses.append(Miss(3, len(misses), design))
                else:
                    add(design, or_more=bool(design.worker))
        while heap and heap[0][0] < lowest:
            _, or_more, _, design = heappop(heap)
            if or_more:
                add(design, or_more=False)
                if design.ranks < (ranks := self._next_ranks(design)) <= MOST_WORKER_RANKS:
                    add(design._replace(ranks=ranks), or_more=True)
            elif not has_chance(self.least(design), lowest):
                continue
            elif isinstance(planned := self.planned(design), str):
                misses.append(Miss(2, len(misses), f"with {design}, {planned}"))
            else:
                lowest = min(lowest, score(planned, lowest))
        return lowest

    def least(self, design: Design, or_more: bool = False) -> Scaling:
        return Scaling(design, self._bounds.least(design, or_more), self._spare)

    def _next_ranks(self, design: Design) -> int:
        """More if they may give room or save time. Replicas, and not ranks, take a higher rate.

        For room, no count is skipped: the planner may have a use for only the fewest that fit.
        """
        if self.designs.is_tight(design):
            return design.ranks + 1
        return design.ranks + max(design.ranks // 8, 1) * self._bounds.gains_by_ranks(design)

    def _plan(self, design: Design) -> Planned | str:
        try:
            placed = place(self.designs.request_for(design))
        except InvalidRequestError as error:
            return str(error.problems[0])
        if not isinstance(placed, Placed):
            return placed.refusal.reason
        ranks = placed.cost.ranks
        used = {shard.rank for split in placed.splits.values() for shard in split.shards}
        for rank, (group, _) in enumerate(ranks.ids):
            if group in (WORKERS, DISK) and rank not in used:
                return f"the plan has no use for {ranks.label(rank)}"
        serving = serving_of(placed.cost, placed.splits, self.designs.dense(design))
        return Planned(placed, Scaling(design, serving, self._spare))
