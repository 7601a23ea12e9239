"""The routes of the HTTP API. Their docstrings appear in the OpenAPI document."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from shardplan import ServiceError, Topology
from shardplan_api._examples import FOR_FLEETS, examples
from shardplan_api._http.openapi import errors, json_reply, link_to, request_body, schema
from shardplan_api._http.uploads import Uploads
from shardplan_api._metrics import Metrics
from shardplan_api._planning.planning import Planning
from shardplan_api._planning.topologies import TopologyFolder
from shardplan_api._store.store import PlanPage, Store
from shardplan_api._store.stored import AnyStored, Stored, StoredFleet, StoredPlan


@dataclass(frozen=True)
class Service:
    """The parts of a running service that its routes use."""

    store: Store
    topologies: TopologyFolder
    planning: Planning
    uploads: Uploads
    metrics: Metrics


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ThisService = Annotated[Service, Depends(_service)]


async def _find(kind: type[AnyStored], digits: str, service: Service) -> AnyStored:
    """The one plan, or fleet, whose id starts so."""
    if not re.fullmatch("[0-9a-f]{12,64}", start := digits.strip().lower()):
        message = f"A {kind.kind}'s address has the first 12 to 64 hexadecimal digits of its id."
        raise ServiceError(message, code="not_found")
    found: list[AnyStored] = await service.planning.ask_store(
        service.store.starting_with, kind, start
    )
    if len(found) == 1:
        return found[0]
    if found:
        message = f"The ids of several {kind.kind}s start with {start}. Give more digits."
        raise ServiceError(message, code="not_found")
    message = f"This service's store has no {kind.kind} {start}. Send its request to make it."
    raise ServiceError(message, code="not_found")


async def find_plan(plan_id: str, service: ThisService) -> StoredPlan:
    return await _find(StoredPlan, plan_id, service)


async def _find_fleet(fleet_id: str, service: ThisService) -> StoredFleet:
    return await _find(StoredFleet, fleet_id, service)


FoundPlan = Annotated[StoredPlan, Depends(find_plan)]
FoundFleet = Annotated[StoredFleet, Depends(_find_fleet)]

_PLAN, _FLEET = json_reply(schema("Plan")), json_reply(schema("Fleet"))
_REFUSALS = errors(403, 408, 413, 422, 503, 504)
_TOPOLOGIES = json_reply({"type": "object", "additionalProperties": schema("Topology-Output")})

router = APIRouter()


@router.post(
    "/v1/plans",
    responses={200: _PLAN | link_to("plan"), **_REFUSALS},
    openapi_extra=request_body("PlanRequest", examples()),
)
async def make_plan(request: Request, service: ThisService) -> Response:
    """Plan a request, given as JSON or YAML. The plan is stored before it is returned."""
    return await _answer(StoredPlan, request, service)


@router.get("/v1/plans", responses=errors(422, 503))
async def list_plans(
    service: ThisService,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    before: Annotated[int | None, Query(ge=1, le=2**53, description="A page's `next`.")] = None,
) -> PlanPage:
    """Stored plans, newest first."""
    return await service.planning.ask_store(service.store.recent, limit, before)


@router.get("/v1/plans/{plan_id}", responses={200: _PLAN, **errors(404, 503)})
async def get_plan(request: Request, plan: FoundPlan) -> Response:
    """A stored plan, exactly as it was first returned. The first 12 digits of its id will do."""
    return await _response(request, plan)


@router.post(
    "/v1/fleets",
    responses={200: _FLEET | link_to("fleet"), **_REFUSALS},
    openapi_extra=request_body("FleetRequest-Input", examples(FOR_FLEETS)),
)
async def size_fleet(request: Request, service: ThisService) -> Response:
    """The cheapest fleet for a request, given as JSON or YAML. It is stored, and so is its plan."""
    return await _answer(StoredFleet, request, service)


@router.get("/v1/fleets/{fleet_id}", responses={200: _FLEET, **errors(404, 503)})
async def get_fleet(request: Request, fleet: FoundFleet) -> Response:
    """A stored fleet, exactly as it was first returned. The first 12 digits of its id will do."""
    return await _response(request, fleet)


@router.get("/v1/topologies", response_model=None, responses={200: _TOPOLOGIES})
async def list_topologies(service: ThisService) -> dict[str, Any]:
    """The topologies that a request may name."""
    named = service.topologies.current().named
    return {name: t.model_dump(mode="json") for name, t in named.items() if isinstance(t, Topology)}


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def health() -> dict[str, str]:
    """Whether this process serves. It needs no token, and does not ask the store."""
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(service: ThisService) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _answer(kind: type[Stored], request: Request, service: Service) -> Response:
    stored = await service.planning.answer(
        kind, await service.uploads.receive(request), service.topologies.current()
    )
    return await _response(request, stored)


async def _response(request: Request, stored: Stored) -> Response:
    setattr(request.state, f"{stored.kind}_id", stored.id)
    headers = {"Content-Location": f"/v1/{stored.kind}s/{stored.id}", "Vary": "Accept-Encoding"}
    if "gzip" in re.split(r"\s*,\s*", request.headers.get("accept-encoding", "")):
        content, headers["Content-Encoding"] = stored.json_gzip, "gzip"
    else:
        content = await run_in_threadpool(stored.json)
    return Response(content, headers=headers, media_type="application/json")
