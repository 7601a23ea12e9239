"""`size_fleet`: the cheapest fleet of each shape, and the answer or the refusal made of them."""

from math import inf

from shardplan._documents.limits import MAX_MS, MIN_PER_S
from shardplan._documents.messages import shown
from shardplan._errors import Change, InvalidRequestError, NoPlanError, Refusal, Remedy
from shardplan._fleet.counts import Target, to_digits
from shardplan._fleet.designs import CONTEXT_BYTES, SHAPES, Shape
from shardplan._fleet.processes import JITTER, WAKE_US
from shardplan._fleet.search import Miss, Search, Sized
from shardplan._planner import assemble
from shardplan._schema import (
    PROCESS_BYTES,
    Alternative,
    CurvePoint,
    Fleet,
    FleetRequest,
    format_bytes,
)

# The shares of a fleet's capacity at which its curve has points.
_LOADS = 0.05, 0.2, 0.35, 0.5, 0.6, 0.7, 0.78, 0.85, 0.9, 0.93


def size_fleet(request: FleetRequest) -> Fleet:
    """The cheapest fleet of the request's machines that meets its target with `spare` of them lost.

    Raises `NoPlanError` if there is none. Its remedy is the nearest target that can be met.
    """
    if not isinstance(request, FleetRequest):
        name = type(request).__name__
        message = f"expected a FleetRequest, not a {name}: see FleetRequest.parse"
        raise InvalidRequestError.at("", message)
    search, target = Search(request), Target(request.traffic.requests_per_s, request.traffic.p99_ms)
    found = {shape: search.cheapest([shape], target) for shape in SHAPES}
    sized = [each for each in found.values() if isinstance(each, Sized)]
    if not sized:
        raise NoPlanError(_refusal(search, target))
    best = min(sized, key=lambda each: each.price)
    scaling, counts = best.planned.scaling, best.counts
    busiest, full_per_s = scaling.busiest(counts)
    most_per_s = scaling.most_per_s(counts, target)
    rates = {target.per_s, most_per_s, *(to_digits(full_per_s * x, 3, int) for x in _LOADS)}
    curve = {
        rate: CurvePoint(
            requests_per_s=rate,
            p50_ms=scaling.time_ms(counts, rate, 0.5),
            p99_ms=scaling.time_ms(counts, rate),
        )
        for rate in sorted(rates)
    }
    measured, assumed = _sources(request, best)
    others = (_alternative(search, target, *each) for each in found.items() if each[1] is not best)
    return Fleet.sealed(
        request=request,
        shape=str(scaling.design.shape),
        price=best.price,
        pools=search.designs.pools(scaling.design, best.planned.placed, *counts),
        p50_ms=curve[target.per_s].p50_ms,
        p99_ms=curve[target.per_s].p99_ms,
        max_requests_per_s=most_per_s,
        limited_by=busiest.name,
        utilization=round(target.per_s / full_per_s, 4),
        curve=tuple(curve.values()),
        measured=measured,
        assumed=assumed,
        alternatives=tuple(sorted(others, key=lambda other: other.price or inf)),
        plan=assemble(*best.planned.placed),
    )


def _alternative(search: Search, target: Target, shape: Shape, found: Sized | Miss) -> Alternative:
    if isinstance(found, Miss):
        return Alternative(shape=str(shape), reason=found.reason)
    placed, scaling = found.planned
    return Alternative(
        shape=str(shape),
        price=found.price,
        pools=search.designs.pools(scaling.design, placed, *found.counts),
        p99_ms=scaling.time_ms(found.counts, target.per_s),
    )


def _sources(request: FleetRequest, fleet: Sized) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The figures that were measured or given, and those that were assumed."""
    shape, launcher, worker, _ = fleet.planned.scaling.design
    measured, assumed = ["the dense layers' time, as given"], []
    for machine in dict.fromkeys(filter(None, (launcher, worker))):
        figures = [("lookups", machine.hardware)]
        figures += (
            [("GPU lookups", machine.gpus.hardware)]
            if machine.gpus and shape.gpu and machine is launcher
            else []
        )
        for what, hardware in figures:
            text = f"{what} on {shown(machine.name)}"
            if hardware.measured:
                measured.append(text)
            else:
                assumed.append(f"{text}, by the preset {shown(hardware.preset)}")
    assumed += ["the network's latency and bandwidth"] * shape.workers
    assumed += ["dense layers that hold no GIL"] * (not request.traffic.python_ms)
    own = f"{format_bytes(PROCESS_BYTES)} for a process itself"
    assumed.append(own + f", and {format_bytes(CONTEXT_BYTES)} on each GPU" * shape.gpu)
    assumed.append(f"{WAKE_US / 1e3:g} ms to wake an idle core")
    assumed.append(f"random arrivals, Poisson bags, and lookups that vary by {JITTER:.0%}")
    return tuple(measured), tuple(assumed)


def _refusal(search: Search, target: Target) -> Refusal:
    (miss, nearest), remedies = search.nearest(target), []
    may_be_asked = nearest and nearest.per_s >= MIN_PER_S and nearest.p99_ms <= MAX_MS
    if nearest and may_be_asked and isinstance(fleet := search.cheapest(SHAPES, nearest), Sized):
        asked = zip(("requests_per_s", "p99_ms"), target, nearest, strict=True)
        patch = tuple(
            Change(path=f"/traffic/{x}", value=new) for x, old, new in asked if new != old
        )
        text = f"a p99 of {nearest.p99_ms:g} ms at {nearest.per_s:,g} requests a second"
        text += f", for a price of {fleet.price:,g}"
        remedies.append(Remedy(description=text, patch=patch))
    return Refusal(
        wanted="fleet",
        reason=miss.reason,
        proved=False,
        tables=(),
        constraints=(),
        needed_bytes=0,
        available_bytes=0,
        shortfall_bytes=0,
        remedies=tuple(remedies),
    )
