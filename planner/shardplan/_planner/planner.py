"""From a request to a plan: by search, or from a placement that was made elsewhere."""

import hashlib
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shardplan._cost import CostModel, Split, add_up
from shardplan._errors import InvalidRequestError, NoPlanError
from shardplan._planner.assembly import DIGITS, assemble
from shardplan._planner.diagnosis import Diagnosis
from shardplan._planner.preferences import Narrowing
from shardplan._planner.remedies import Remedies
from shardplan._planner.replan.previous import PreviousPlacement
from shardplan._planner.replan.replan import replan
from shardplan._schema import Plan, Preferences, Replan, Request, ShardGroup, parse_groups
from shardplan._search.fit import Fit
from shardplan._search.solve import Found, lower_bound, search
from shardplan._sharding import Shardings
from shardplan._sharding.check import checked_splits
from shardplan._space import torchrec_target
from shardplan._space.space import Space


class Placed(NamedTuple):
    """What the search found, as `assemble` takes it."""

    cost: CostModel
    splits: Mapping[int, Split]
    bound_us: float
    preferences: Preferences | None
    replan: Replan | None


def make_plan(request: Request) -> Plan:
    """The placement with the least predicted latency that the search finds.

    Raises `NoPlanError` if nothing fits.
    """
    if isinstance(placed := place(request), Placed):
        return assemble(*placed)
    raise NoPlanError(placed.refusal.model_copy(update={"remedies": Remedies(placed).found()}))


def place(request: Request) -> Placed | Diagnosis:
    """`make_plan` without its last step, which is to write the plan or to look for remedies."""
    cost = _cost_model(request)
    shardings = Shardings(Space(cost))
    free = _search(shardings)
    if not isinstance(free, Found):
        return Diagnosis(shardings, free)
    found, narrowing = free, Narrowing(shardings)
    if narrowing.preferences and isinstance(preferred := search(narrowing.narrowed()), Found):
        found = preferred
    packing, moves, preferences = found.packing, None, None
    if request.previous is not None:
        previous = PreviousPlacement(cost, request.previous.groups)
        packing = replan(found, previous, found.packing.latency_us * (1 + request.replan_tolerance))
        moves = Replan(
            moved_bytes=previous.total_moved(packing.splits()),
            best_latency_us=round(found.packing.latency_us, DIGITS),
        )
    if narrowing.preferences:
        preferences = Preferences(
            cost_us=round(max(found.packing.latency_us - free.packing.latency_us, 0.0), DIGITS),
            skipped=tuple(narrowing.skipped(packing.splits())),
        )
    return Placed(cost, packing.splits(), free.bound_us, preferences, moves)


def _search(shardings: Shardings) -> Found | Fit:
    """Searches for a placement and its lower bound. The search gives a demanded type two shards,
    but the bound must also hold for one."""
    found = search(shardings)
    if isinstance(found, Found) and (wider := shardings.or_whole()):
        return found._replace(bound_us=lower_bound(wider, found.bound_us))
    return found


def evaluate(
    request: Request, groups: Iterable[Mapping[str, Any] | ShardGroup], bound: bool = True
) -> Plan:
    """The plan of this placement: `groups` as in a plan, with `bytes` optional.

    Its `lower_bound_us` is the one that `make_plan` gives, which takes a search. With
    `bound=False` it is a much weaker one, which takes none. Raises `InvalidRequestError` if the
    placement does not cover each table, fit, or obey the request.
    """
    cost, splits = checked_placement(request, groups)
    best, moves = _best(cost) if bound else _unsearched(cost), None
    if request.previous is not None:
        latency_us = min(best.latency_us, add_up(cost, splits).latency_us)
        moves = Replan(
            moved_bytes=PreviousPlacement(cost, request.previous.groups).total_moved(splits),
            best_latency_us=round(latency_us, DIGITS),
        )
    return assemble(cost, splits, best.bound_us, replan=moves)


def checked_placement(
    request: Request, groups: Iterable[Mapping[str, Any] | ShardGroup]
) -> tuple[CostModel, dict[int, Split]]:
    """The request's cost model, and each table's split. Raises as `evaluate` does."""
    cost = _cost_model(request)
    return cost, checked_splits(cost, parse_groups(groups))


def _cost_model(request: Request) -> CostModel:
    if not isinstance(request, Request):
        name = type(request).__name__
        raise InvalidRequestError.at("", f"expected a Request, not a {name}: see Request.parse")
    if request.target == "torchrec":
        torchrec_target.check_request(request)
    return CostModel(request)


class _Best(NamedTuple):
    """What `evaluate` needs from a search of its request."""

    latency_us: float
    bound_us: float


# Placements are mostly evaluated many to a request, and that request is searched once.
_REMEMBERED = 16
_bests: dict[bytes, _Best] = {}
_bests_lock = threading.Lock()


def _unsearched(cost: CostModel) -> _Best:
    """A lower bound that needs no search. Every placement takes at least one kernel call of each
    module."""
    return _Best(float("inf"), float(cost.call_us.min(axis=1).max()))


def _best(cost: CostModel) -> _Best:
    key = hashlib.sha256(cost.request.model_dump_json(exclude={"previous"}).encode()).digest()
    if (best := _bests.get(key)) is None:
        found = _search(Shardings(Space(cost)))
        if isinstance(found, Found):
            best = _Best(found.packing.latency_us, found.bound_us)
        else:
            best = _unsearched(cost)
        with _bests_lock:
            _bests[key] = best
            if len(_bests) > _REMEMBERED:
                del _bests[next(iter(_bests))]
    return best
