"""The parts of the OpenAPI document that FastAPI cannot infer from the routes.

The routes of plans and fleets take and give raw bytes, so they declare their bodies with
`responses=` and `openapi_extra=`, by reference to the schemas that `describe_api` adds.
"""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from shardplan import Fleet, FleetRequest, Plan, Request
from shardplan._documents.document import read_source
from shardplan_api._examples import Example
from shardplan_api._http.problems import (
    MEDIA_TYPE,
    STATUS,
    InvalidRequestDocument,
    NoPlanDocument,
    ProblemDocument,
)

_REFERENCE = "#/components/schemas/{model}"
_REQUESTS = (Request, FleetRequest)
_REPLIES = (Plan, Fleet, ProblemDocument, InvalidRequestDocument, NoPlanDocument)


def schema(name: str) -> dict[str, str]:
    """A reference. A model in both requests and replies is `NAME-Input` and `NAME-Output`."""
    return {"$ref": _REFERENCE.format(model=name)}


def json_reply(body: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": body}}}


def link_to(kind: str) -> dict[str, Any]:
    """The part of a reply that says which route gives the same plan or fleet again."""
    parameters = {f"{kind}_id": "$response.body#/id"}
    return {"links": {"stored": {"operationId": f"get_{kind}", "parameters": parameters}}}


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The problem documents with these statuses, for a route's `responses=`."""
    return {str(status): _error_reply(status) for status in statuses}


def request_body(model: str, examples: dict[str, Example]) -> dict[str, Any]:
    """A request as JSON or YAML, with examples, for a route's `openapi_extra=`."""
    values = {
        name: {"summary": example.title, "value": read_source(example.text, name).data}
        for name, example in examples.items()
    }
    body = {"schema": schema(model), "examples": values}
    content = {"application/json": body, "application/yaml": body}
    return {"requestBody": {"required": True, "content": content}}


def describe_api(app: FastAPI, *, secured: bool) -> dict[str, Any]:
    spec = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    schemas = spec["components"]["schemas"]
    schemas |= _model_schemas()
    # FastAPI gives its own 422 to a route that has parameters and declares none. It is never sent.
    for path in ("/v1/plans/{plan_id}", "/v1/fleets/{fleet_id}"):
        del spec["paths"][path]["get"]["responses"]["422"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    if secured:
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path in spec["paths"].keys() - {"/healthz"}:
            for operation in spec["paths"][path].values():
                operation["security"] = [{"token": []}]
                operation["responses"] |= errors(401)
    return spec


def _model_schemas() -> dict[str, Any]:
    # These are not left to `responses={200: {"model": ...}}`. FastAPI would drop each default of
    # null, and it describes a model as input only where it parses the body itself.
    _, found = models_json_schema(
        [
            *((model, "validation") for model in _REQUESTS),
            *((model, "serialization") for model in _REPLIES),
        ],
        ref_template=_REFERENCE,
    )
    request = found["$defs"]["Request-Input"]
    name = {"type": "string", "description": "A name from GET /v1/topologies."}
    topology = {"anyOf": [request["properties"]["topology"], name]}
    properties = {**request["properties"], "topology": topology}
    plan_request = {**request, "title": "PlanRequest", "properties": properties}
    return {**found["$defs"], "PlanRequest": plan_request}


def _error_reply(status: int) -> dict[str, Any]:
    codes = " or ".join(f"`{code}`" for code in STATUS if STATUS[code] == status)
    body: dict[str, Any] = schema("ProblemDocument")
    if status == 422:
        body = {"oneOf": [schema("InvalidRequestDocument"), schema("NoPlanDocument")]}
    reply: dict[str, Any] = {
        "description": f"{HTTPStatus(status).phrase}: {codes}",
        "content": {MEDIA_TYPE: {"schema": body}},
    }
    if status == 503:
        seconds = {"description": "Seconds.", "required": True, "schema": {"type": "integer"}}
        reply["headers"] = {"Retry-After": seconds}
    return reply
