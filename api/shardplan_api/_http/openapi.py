"""The OpenAPI document.

The plan routes take and give raw bytes, so FastAPI cannot infer their schemas; they are added here.
"""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from shardplan import Plan, Request, Topology
from shardplan._documents.document import read_source
from shardplan_api._examples import examples
from shardplan_api._http.problems import (
    MEDIA_TYPE,
    STATUS,
    InvalidRequestDocument,
    NoPlanDocument,
    ProblemDocument,
)

_SCHEMAS = "#/components/schemas/"
_REPLIES = (Plan, Topology, ProblemDocument, InvalidRequestDocument, NoPlanDocument)
_ERROR_STATUSES = {
    "make_plan": (403, 408, 413, 422, 503, 504),
    "list_plans": (422, 503),
    "get_plan": (404, 503),
}


def describe_api(app: FastAPI, *, secured: bool) -> dict[str, Any]:
    spec = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    found, definitions = models_json_schema(
        [(Request, "validation"), *((model, "serialization") for model in _REPLIES)],
        ref_template=_SCHEMAS + "{model}",
    )
    reference = {model: schema for (model, _), schema in found.items()}
    schemas = spec["components"]["schemas"] | definitions["$defs"]
    # FastAPI's own form of 422, which is never sent.
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    schemas["PlanRequest"] = _with_named_topology(schemas, reference[Request])
    spec["components"] = {"schemas": schemas}

    operations = {o["operationId"]: o for path in spec["paths"].values() for o in path.values()}
    operations["make_plan"]["requestBody"] = _request_body()
    topologies = {"type": "object", "additionalProperties": reference[Topology]}
    for name, schema in [
        ("make_plan", reference[Plan]),
        ("get_plan", reference[Plan]),
        ("list_topologies", topologies),
    ]:
        operations[name]["responses"]["200"]["content"] = {"application/json": {"schema": schema}}
    operations["make_plan"]["responses"]["200"]["links"] = {
        "stored": {"operationId": "get_plan", "parameters": {"plan_id": "$response.body#/id"}}
    }
    operations["metrics"]["responses"]["200"]["content"] = {"text/plain": {}}

    for name, operation in operations.items():
        operation["responses"].pop("422", None)
        statuses = _ERROR_STATUSES.get(name, ())
        if secured and name != "health":
            operation["security"], statuses = [{"token": []}], (401, *statuses)
        for status in statuses:
            operation["responses"][str(status)] = _error_response(status, reference)
    if secured:
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return spec


def _with_named_topology(schemas: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    schema = schemas[request["$ref"].removeprefix(_SCHEMAS)]
    name = {"type": "string", "description": "A name from GET /v1/topologies."}
    topology = {"anyOf": [schema["properties"]["topology"], name]}
    properties = {**schema["properties"], "topology": topology}
    return {**schema, "title": "PlanRequest", "properties": properties}


def _request_body() -> dict[str, Any]:
    content = {
        "schema": {"$ref": _SCHEMAS + "PlanRequest"},
        "examples": {
            name: {"summary": example.title, "value": read_source(example.text, name).data}
            for name, example in examples().items()
        },
    }
    return {"required": True, "content": {"application/json": content, "application/yaml": content}}


def _error_response(status: int, reference: dict[Any, Any]) -> dict[str, Any]:
    codes = " or ".join(f"`{code}`" for code in STATUS if STATUS[code] == status)
    schema = reference[ProblemDocument]
    if status == 422:
        schema = {"oneOf": [reference[InvalidRequestDocument], reference[NoPlanDocument]]}
    response: dict[str, Any] = {
        "description": f"{HTTPStatus(status).phrase}: {codes}",
        "content": {MEDIA_TYPE: {"schema": schema}},
    }
    if status == 503:
        seconds = {"description": "Seconds.", "required": True, "schema": {"type": "integer"}}
        response["headers"] = {"Retry-After": seconds}
    return response
