"""The search from end to end: bound, construct, improve, and for small requests, prove."""

from typing import NamedTuple

import numpy as np

from shardplan._search import exact
from shardplan._search.bound.branching import Bound
from shardplan._search.construct import Builder, Order, floored
from shardplan._search.fit import Fit, fit
from shardplan._search.improve import improve
from shardplan._search.packing import Packing
from shardplan._search.recut import recut
from shardplan._sharding import Shardings
from shardplan._space.space import Prices

# The search stops this close to its bound.
_GAP = 0.003
# Each build's guide, the part of the gap to the bound that its level is raised by, and its order.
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
# With each build that is made, the gap that is good enough grows by this.
_RESIGNATION = 0.006


class _Effort(NamedTuple):
    first_cuts: int
    later_cuts: int
    guides: int
    builds: int
    #: After two builds, no more start once this many units were searched for a cut.
    searches: int
    improved: int
    steps: int


# With many tables the relaxation is tight and the first packing good, and each try is dearer.
_MOST_SMALL = 100
_SMALL = _Effort(
    first_cuts=10, later_cuts=8, guides=3, builds=15, searches=300, improved=3, steps=24
)
# On many ranks each cut is dearer too.
_FEW_RANKS = 16
_WIDE = _Effort(first_cuts=6, later_cuts=0, guides=2, builds=6, searches=80, improved=1, steps=12)
_LARGE = _Effort(first_cuts=3, later_cuts=1, guides=1, builds=4, searches=50, improved=1, steps=16)


class Found(NamedTuple):
    packing: Packing
    bound_us: float
    #: What time and memory are worth near this placement.
    prices: Prices


def search(shardings: Shardings) -> Found | Fit:
    """The best placement found, or else how close it came to fitting."""
    if shardings.space.room.min() < 0:
        return Fit(None, impossible=True)
    bound = Bound(shardings)
    effort = _SMALL if len(shardings.space.room) <= _FEW_RANKS else _WIDE
    effort = effort if len(shardings.space.members) <= _MOST_SMALL else _LARGE
    bound.refine(np.inf, effort.first_cuts)
    if bound.value_us == np.inf:
        return fit(shardings, thorough=False)._replace(impossible=True)
    guides = bound.guides(effort.guides)
    zeros = np.zeros(len(shardings.space.pool_size))
    prices = floored(
        shardings, guides[0].prices if guides else Prices(zeros, zeros), bound.value_us
    )
    # Once all units are placed, memory that is left over is worth nothing.
    polish = floored(shardings, Prices(prices.time, zeros), bound.value_us)
    # What all placements pay anyway must not make a gap look small.
    at_stake_us = bound.value_us - 0.8 * bound.least_gather_us
    enough_us = bound.value_us + _GAP * at_stake_us
    builders = [Builder(shardings, guide) for guide in guides]
    built = _construct(builders, enough_us, at_stake_us, effort)
    improved = [
        improve(packing, polish, enough_us, effort.steps) for packing in built[: effort.improved]
    ]
    if not improved:
        fitted = fit(shardings)
        if fitted.found is None:
            return fitted
        improved = [improve(fitted.found, polish, enough_us, 20 * effort.steps)]
    best = min(improved, key=lambda packing: packing.latency_us)
    bound.refine(best.latency_us / (1 + _GAP), effort.later_cuts)
    bound_us = bound.value_us
    if best.latency_us > bound_us * (1 + 1e-9):
        solved = exact.optimise(best, bound.least_gather_us, bound_us)
        best, bound_us = solved.packing or best, max(bound_us, solved.bound_us)
    return Found(best, bound_us, prices)


def _construct(
    builders: list[Builder], enough_us: float, at_stake_us: float, effort: _Effort
) -> list[Packing]:
    """Distinct placements, the best first. The LP's level is a hope, so higher ones are tried."""
    built: dict[float, Packing] = {}
    for made, (index, part, order) in enumerate(_ATTEMPTS[: effort.builds if builders else 0]):
        builder = builders[index % len(builders)]
        guide, best_us = builder.guide, min(built, default=np.inf)
        if best_us <= enough_us + _RESIGNATION * made * at_stake_us:
            return [built[best_us]]
        if made >= 2 and built and sum(each.searches for each in builders) > effort.searches:
            break
        if guide.bound_us < best_us:
            gap_us = min(best_us - guide.bound_us, 0.6 * guide.level_us)
            packing = builder.build(guide.level_us * 1.002 + part * gap_us, order)
            if packing is not None:
                recut(packing)
                built[packing.latency_us] = packing
    return [built[latency_us] for latency_us in sorted(built)]
