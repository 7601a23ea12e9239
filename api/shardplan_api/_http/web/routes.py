"""The pages' routes. Their links are relative, so they work behind a proxy that adds a prefix."""

from functools import cache
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from shardplan import ServiceError
from shardplan._pictures.html import Page, page
from shardplan_api._examples import examples
from shardplan_api._http.routes import FoundPlan, ThisService
from shardplan_api._http.web import drawing
from shardplan_api._planning import jobs

router = APIRouter(include_in_schema=False)


@router.get("/")
async def front_page(service: ThisService) -> Response:
    return _respond(_front_page(tuple(service.topologies)))


@router.get("/plans/{plan_id}")
async def plan_page(stored: FoundPlan, service: ThisService) -> Response:
    return _respond(await service.planning.in_worker(drawing.page_of, stored))


@router.get("/plans/{plan_id}/tables/{index}")
async def table_reasons(stored: FoundPlan, index: int, service: ThisService) -> dict[str, Any]:
    if not 0 <= index < stored.tables:
        raise ServiceError(f"The plan has tables 0 to {stored.tables - 1}.", code="not_found")
    return await service.planning.in_worker(drawing.reasons_of, stored, index)


@router.post("/filled")
async def filled_request(request: Request, service: ThisService) -> Response:
    """The request with its defaults filled in, which is what a remedy's patch applies to."""
    body = await service.uploads.receive(request)
    reading = await service.planning.in_worker(jobs.read, body, service.topologies)
    return Response(reading.request_json, media_type="application/json")


@cache
def _front_page(topologies: tuple[str, ...]) -> Page:
    parts = [
        files("shardplan_api._http.web") / f"front.{suffix}" for suffix in ("html", "css", "js")
    ]
    data = {
        "examples": [vars(example) for example in examples().values()],
        "topologies": topologies,
    }
    return page("shardplan", parts, data, served=True)


def _respond(content: Page) -> Response:
    headers = {
        "Content-Security-Policy": f"{content.policy}; frame-ancestors 'none'",
        "Referrer-Policy": "same-origin",
    }
    return HTMLResponse(content.html, headers=headers)
