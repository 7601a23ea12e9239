"""The pages' routes. Those under /web answer the pages' own scripts, and are no part of the API."""

import contextlib
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import HTMLResponse

from shardplan import ServiceError
from shardplan._documents.limits import MAX_PROBLEMS
from shardplan._pictures.html import ASSETS, Page
from shardplan_api._examples import examples
from shardplan_api._http.pages import Site, assets, html_response
from shardplan_api._http.routes import FoundFleet, FoundPlan, Service, ThisService, find_plan
from shardplan_api._http.web import drawing, editing
from shardplan_api._store.listing import Listing
from shardplan_api._store.stored import StoredPlan

# Plans that an earlier version stored are described when they are first listed.
_DESCRIBED_AT_ONCE, _DESCRIBING_S = 20, 1.0

router = APIRouter(include_in_schema=False)


async def _find_other(other: str, service: ThisService) -> StoredPlan:
    return await find_plan(other, service)


OtherPlan = Annotated[StoredPlan, Depends(_find_other)]


@router.get("/")
async def front_page(request: Request, service: ThisService) -> Response:
    parts = [
        *(ASSETS / "changes.css", ASSETS / "changes.js"),
        *assets("front.html", "front.css", "listing.css", "listing.js"),
        *assets("editor.js", "history.js", "result.js", "front.js"),
    ]
    data = {
        "examples": [vars(example) for example in examples().values()],
        "topologies": list(service.topologies.current().named),
        "mostErrors": MAX_PROBLEMS,
    }
    return html_response(Site.of(request).render(Page("shardplan", parts, data)))


@router.head("/docs")
@router.get("/docs")
async def reference_page(request: Request) -> Response:
    """Swagger UI. FastAPI's own page has no way back, and ignores a proxy's prefix."""
    (page,) = assets("reference.html")
    return HTMLResponse(page.read_text(encoding="utf-8").replace("{root}", Site.of(request).root))


@router.get("/plans")
async def list_page(request: Request) -> Response:
    parts = assets("plans.html", "listing.css", "listing.js", "plans.js")
    return html_response(Site.of(request).render(Page("Plans", parts, {})))


@router.get("/plans/{plan_id}")
async def plan_page(request: Request, stored: FoundPlan, service: ThisService) -> Response:
    site = Site.of(request)
    return html_response(await service.planning.in_worker(drawing.page_of, stored, site))


@router.get("/plans/{plan_id}/diff/{other}")
async def diff_page(
    request: Request, before: FoundPlan, after: OtherPlan, service: ThisService
) -> Response:
    site = Site.of(request)
    html = await service.planning.in_worker(drawing.diff_page_of, before, after, site)
    return html_response(html)


@router.get("/plans/{plan_id}/tables/{index}")
async def table_reasons(stored: FoundPlan, index: int, service: ThisService) -> dict[str, Any]:
    if not 0 <= index < stored.tables:
        raise ServiceError(f"The plan has tables 0 to {stored.tables - 1}.", code="not_found")
    return await service.planning.in_worker(drawing.reasons_of, stored, index)


@router.get("/fleets/{fleet_id}")
async def fleet_page(request: Request, stored: FoundFleet, service: ThisService) -> Response:
    site = Site.of(request)
    return html_response(await service.planning.in_worker(drawing.fleet_page_of, stored, site))


@router.get("/web/plans")
async def listing(
    service: ThisService,
    search: Annotated[str, Query(max_length=600)] = "",
    skip: Annotated[int, Query(ge=0, le=2**53)] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = 25,
) -> Listing:
    # A store that is full, or a service that is busy, still gives its list.
    with contextlib.suppress(ServiceError):
        await _describe_older_plans(service)
    return await service.planning.ask_store(service.store.listing, search, skip, limit)


@router.get("/web/plans/{plan_id}")
async def plan_summary(stored: FoundPlan, service: ThisService) -> dict[str, Any]:
    return await service.planning.in_worker(drawing.summary_of, stored)


@router.get("/web/plans/{plan_id}/request")
async def plan_request(stored: FoundPlan, service: ThisService) -> dict[str, str]:
    return await service.planning.in_worker(drawing.request_of, stored)


@router.get("/web/plans/{plan_id}/diff/{other}")
async def plan_changes(before: FoundPlan, after: OtherPlan, service: ThisService) -> dict[str, Any]:
    return await service.planning.in_worker(drawing.changes_of, before, after)


@router.post("/web/edit")
async def edited_text(request: Request, service: ThisService) -> dict[str, Any]:
    body = await service.uploads.receive(request)
    return await service.planning.in_worker(editing.edit, body, service.topologies.current().named)


@router.post("/web/topology")
async def named_topology(request: Request, service: ThisService) -> dict[str, str | None]:
    body = await service.uploads.receive(request)
    names = list(service.topologies.current().named)
    return {"name": await service.planning.in_worker(editing.topology_name, body, names)}


async def _describe_older_plans(service: Service) -> None:
    planning, store, stop = service.planning, service.store, time.monotonic() + _DESCRIBING_S
    while time.monotonic() < stop:
        if not (plans := await planning.ask_store(store.undescribed, _DESCRIBED_AT_ONCE)):
            return
        named = service.topologies.current().named
        found = await planning.in_worker(drawing.descriptions_of, plans, named)
        await planning.ask_store(store.describe, found)
