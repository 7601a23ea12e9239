"""The pages' routes. Those under /web answer the pages' own scripts, and are no part of the API."""

import contextlib
import re
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from shardplan import ServiceError
from shardplan._documents.limits import MAX_PROBLEMS
from shardplan._pictures.html import ASSETS, Page
from shardplan_api._examples import examples
from shardplan_api._http.pages import Site, assets, html_response
from shardplan_api._http.routes import Service, ThisService
from shardplan_api._http.web import drawing, editing
from shardplan_api._store.listing import Listing
from shardplan_api._store.stored_plan import StoredPlan

# Plans that an earlier version stored are described when they are first listed.
_DESCRIBED_AT_ONCE, _DESCRIBING_S = 20, 1.0

router = APIRouter(include_in_schema=False)


async def _find_plan(plan_id: str, service: ThisService) -> StoredPlan:
    """The one plan whose id starts so."""
    if not re.fullmatch("[0-9a-f]{12,64}", start := plan_id.strip().lower()):
        message = "A plan's address has the first 12 to 64 hexadecimal digits of its id."
        raise ServiceError(message, code="not_found")
    found = await service.planning.ask_store(service.store.starting_with, start)
    if len(found) == 1:
        return found[0]
    if found:
        message = f"The ids of several plans start with {start}. Give more digits."
        raise ServiceError(message, code="not_found")
    raise ServiceError(f"This service's store has no plan {start}.", code="not_found")


async def _find_other(other: str, service: ThisService) -> StoredPlan:
    return await _find_plan(other, service)


FoundPlan = Annotated[StoredPlan, Depends(_find_plan)]
OtherPlan = Annotated[StoredPlan, Depends(_find_other)]


@router.get("/")
async def front_page(request: Request, service: ThisService) -> Response:
    parts = [
        *(ASSETS / "changes.css", ASSETS / "changes.js"),
        *assets("front.html", "front.css", "listing.css", "listing.js"),
        *assets("editor.js", "result.js", "front.js"),
    ]
    data = {
        "examples": [vars(example) for example in examples().values()],
        "topologies": list(service.topologies),
        "mostErrors": MAX_PROBLEMS,
    }
    return html_response(Site.of(request).render(Page("shardplan", parts, data)))


@router.head("/docs")
@router.get("/docs")
async def reference_page() -> Response:
    """Swagger UI. Its addresses are relative too, which those of FastAPI's own page are not."""
    return get_swagger_ui_html(
        title="shardplan's HTTP API",
        openapi_url="openapi.json",
        swagger_js_url="docs/files/swagger-ui-bundle.js",
        swagger_css_url="docs/files/swagger-ui.css",
        swagger_favicon_url="data:,",
    )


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
    return await service.planning.in_worker(editing.edit, body, service.topologies)


async def _describe_older_plans(service: Service) -> None:
    planning, store, stop = service.planning, service.store, time.monotonic() + _DESCRIBING_S
    while time.monotonic() < stop:
        if not (plans := await planning.ask_store(store.undescribed, _DESCRIBED_AT_ONCE)):
            return
        found = await planning.in_worker(drawing.descriptions_of, plans, service.topologies)
        await planning.ask_store(store.describe, found)
