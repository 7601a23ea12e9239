"""The search from end to end, with the numbers that set how long it goes on.

1. `bound/` gives a lower bound, and guides: the relaxation's prices and fractional placement.
2. `construct.py` builds placements from the guides. If none fits, `fit.py` finds any that does.
3. `improve.py` improves the best of them by local search.
4. `exact.py` solves a small request as an integer program.
5. If the gap to the bound is still wide, steps 2 and 3 restart from other relaxations.
6. `even.py` evens out the cuts that the request asked for.

A number that only one step uses is named at the top of that step's file.
"""

from collections.abc import Callable
from math import isclose
from typing import NamedTuple

import numpy as np

from shardplan._search import exact
from shardplan._search.bound.branching import Bound, Guide
from shardplan._search.construct import Builder, Order, floored
from shardplan._search.even import even_out
from shardplan._search.fit import QUICK, THOROUGH, Fit, fit
from shardplan._search.improve import improve
from shardplan._search.packing import Packing
from shardplan._search.recut import recut
from shardplan._sharding import Shardings
from shardplan._sharding.base import Cutting
from shardplan._space.space import Prices, Space

# Gaps are parts of the latency that is at stake: the bound, less this part of the gather that every
# placement pays, which would make any gap look small.
_GATHER_DISCOUNT = 0.8
# The search stops at this gap to its bound,
_GAP = 0.003
# and with each build that is made, construction accepts a gap that is this much wider.
_GAP_PER_BUILD = 0.01
# A build's target makespan is the relaxation's times this, plus a part of the gap to the best so
# far. That gap counts for at most this part of the relaxation's makespan.
_TARGET_MARGIN, _WIDEST_GAP = 1.002, 0.6
# Builds that are made before `_Effort.searches` can end construction.
_FEWEST_BUILDS = 2
# A placement that was made only to fit gets this many times the steps of local search.
_STEPS_AFTER_FIT = 20
# For each build: which guide it follows, its part of the gap, and its order.
_ATTEMPTS = (
    (0, 0.0, Order.LARGEST),
    (0, 0.4, Order.HOTTEST),
    (0, 0.15, Order.TIGHTEST),
    (0, 0.2, Order.WHOLE_FIRST),
    (1, 0.1, Order.HOTTEST),
    (1, 0.3, Order.LARGEST),
    (0, 0.7, Order.LARGEST),
    (2, 0.05, Order.TIGHTEST),
    (2, 0.5, Order.HOTTEST),
    (0, 0.05, Order.HOTTEST),
    (1, 0.6, Order.TIGHTEST),
    (2, 0.25, Order.LARGEST),
    (1, 0.5, Order.WHOLE_FIRST),
    (1, 0.0, Order.LARGEST),
    (2, 0.9, Order.HOTTEST),
)


class _Restart(NamedTuple):
    """Another relaxation to build from. It is never a bound, so it may leave placements out."""

    #: Whether tables may be cut in this way.
    cuts: Callable[[Cutting], bool]
    #: The part of the memory that it may fill.
    memory: float
    branchings: int


# Greedy construction cannot follow every relaxation, and each of these avoids one way to fail.
_RESTARTS = (
    # Branching can end where memory is full and yet has no price, so a build gives it away.
    _Restart(lambda _: True, memory=1.0, branchings=0),
    # With none to spare, what whole shards waste pushes the last tables onto slow ranks.
    _Restart(lambda cutting: not cutting.replicates, memory=0.97, branchings=4),
    # The table that is to fill the last gaps may pay far more for its shards than was priced.
    _Restart(lambda cutting: not cutting.fills_gaps, memory=1.0, branchings=0),
    # Coarse shards that are cheapest for one table may leave gaps that no other can use.
    _Restart(lambda cutting: cutting.fills_gaps, memory=1.0, branchings=4),
    _Restart(lambda _: False, memory=1.0, branchings=4),
)
# The search restarts while the latency is over this many times the bound,
_WIDE_GAP = 1.1
# from each relaxation that promises to divide the latency by at least this, with so many builds.
_LEAST_PROMISE, _RESTART_BUILDS = 1.04, 3


class _Effort(NamedTuple):
    """How much work each step gets, for requests of some size."""

    #: Branchings of the bound, before construction and after improvement.
    branchings: tuple[int, int]
    guides: int
    builds: int
    #: No more builds start once this many units were searched for a cut.
    searches: int
    #: How many of the builds are improved, and by about how many steps of each kind.
    improved: int
    steps: int


# Beyond this many units the relaxation is tight and the first build good, and each try is slower.
# Beyond this many ranks each branching is slower too.
_FEW_UNITS, _FEW_RANKS = 100, 16
_SMALL = _Effort(branchings=(10, 8), guides=3, builds=15, searches=300, improved=2, steps=24)
_MANY_RANKS = _Effort(branchings=(6, 0), guides=2, builds=6, searches=80, improved=1, steps=12)
_MANY_UNITS = _Effort(branchings=(3, 1), guides=1, builds=4, searches=50, improved=1, steps=16)


class Found(NamedTuple):
    """The result of a search that found a placement: the best one, and the lower bound."""

    packing: Packing
    bound_us: float
    #: What time and memory are worth near this placement.
    prices: Prices


def search(shardings: Shardings) -> Found | Fit:
    """The best placement found, or else how close it came to fitting."""
    space = shardings.space
    if space.room.min() < 0:
        return Fit(None, impossible=True)
    bound, effort = Bound(shardings), _effort(space)
    bound.refine(np.inf, effort.branchings[0])
    if bound.value_us == np.inf:
        return fit(shardings, QUICK)._replace(impossible=True)
    guides = bound.guides(effort.guides)
    zero = space.uniform_prices(0.0, 0.0)
    prices = floored(space, guides[0].prices if guides else zero, bound.value_us)
    best = _follow(shardings, shardings, bound, guides, effort)
    if best is None:
        fitted = fit(shardings, THOROUGH)
        if fitted.found is None:
            return fitted
        steps = _STEPS_AFTER_FIT * effort.steps
        best = improve(fitted.found, _polish(space, prices, bound), _enough_us(bound), steps)
    bound.refine(best.latency_us / (1 + _GAP), effort.branchings[1])
    bound_us = bound.value_us
    if best.latency_us > bound_us * (1 + 1e-9):
        solved = exact.optimise(best, bound.least_gather_us, bound_us)
        best, bound_us = solved.packing or best, max(bound_us, solved.bound_us)
    brief = effort._replace(builds=_RESTART_BUILDS, improved=1)
    for restart in _RESTARTS:
        if best.latency_us > _WIDE_GAP * bound_us:
            best = _restart(best, restart, brief)
    even_out(best)
    return Found(best, bound_us, prices)


def lower_bound(shardings: Shardings, most_us: float) -> float:
    """The lower bound without a search, capped at `most_us`."""
    bound = Bound(shardings)
    bound.refine(most_us, sum(_effort(shardings.space).branchings))
    return min(bound.value_us, most_us)


def _effort(space: Space) -> _Effort:
    if len(space.members) > _FEW_UNITS:
        return _MANY_UNITS
    return _SMALL if len(space.room) <= _FEW_RANKS else _MANY_RANKS


def _restart(best: Packing, restart: _Restart, effort: _Effort) -> Packing:
    """The better of `best` and what is built from another relaxation."""
    narrower = best.shardings.only(list(filter(restart.cuts, best.shardings.cuttings)))
    relaxed, worthwhile_us = Bound(narrower, restart.memory), best.latency_us / _LEAST_PROMISE
    relaxed.refine(worthwhile_us, min(restart.branchings, effort.branchings[0]))
    if relaxed.value_us >= worthwhile_us:
        return best
    found = _follow(best.shardings, narrower, relaxed, relaxed.guides(1), effort, best.latency_us)
    return found if found and found.latency_us < best.latency_us else best


def _follow(
    shardings: Shardings,
    narrower: Shardings,
    bound: Bound,
    guides: list[Guide],
    effort: _Effort,
    known_us: float = np.inf,
) -> Packing | None:
    """Build from the guides with the types in `narrower`, and improve with all types.

    Local search takes most of the time, so a build that is the `known` one again gets none.
    """
    builders = [Builder(narrower, guide) for guide in guides]
    improved = []
    for packing in _construct(builders, bound, effort)[: effort.improved]:
        if isclose(packing.latency_us, known_us):
            continue
        packing.shardings = shardings
        prices = _polish(shardings.space, guides[0].prices, bound)
        improved.append(improve(packing, prices, _enough_us(bound), effort.steps))
    return min(improved, key=lambda packing: packing.latency_us, default=None)


def _polish(space: Space, prices: Prices, bound: Bound) -> Prices:
    """The prices for the last improvement. Once all units are placed, memory that is left over is
    worth nothing."""
    return floored(space, Prices(prices.time, 0 * prices.bytes), bound.value_us)


def _enough_us(bound: Bound, gap: float = _GAP) -> float:
    """The latency at this gap to the bound."""
    return bound.value_us + gap * (bound.value_us - _GATHER_DISCOUNT * bound.least_gather_us)


def _construct(builders: list[Builder], bound: Bound, effort: _Effort) -> list[Packing]:
    """Distinct placements, best first. The LP's makespan may be out of reach, so targets vary."""
    built: dict[float, Packing] = {}
    for made, (index, part, order) in enumerate(_ATTEMPTS[: effort.builds if builders else 0]):
        builder = builders[index % len(builders)]
        guide, best_us = builder.guide, min(built, default=np.inf)
        if best_us <= _enough_us(bound, _GAP + _GAP_PER_BUILD * made):
            return [built[best_us]]
        searches = sum(each.searches for each in builders)
        if made >= _FEWEST_BUILDS and built and searches > effort.searches:
            break
        if guide.bound_us < best_us:
            gap_us = min(best_us - guide.bound_us, _WIDEST_GAP * guide.makespan_us)
            packing = builder.build(guide.makespan_us * _TARGET_MARGIN + part * gap_us, order)
            if packing is not None:
                recut(packing)
                built[packing.latency_us] = packing
    return [built[latency_us] for latency_us in sorted(built)]
