"""Errors as RFC 9457 problem documents, each with a stable `code`. A browser gets a page."""

import json
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from shardplan import InvalidRequestError, NoPlanError, ServiceError, ShardplanError
from shardplan._errors import Problem, Refusal
from shardplan_api._http.pages import error_page, wants_page

MEDIA_TYPE = "application/problem+json"
STATUS = {
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "upload_timeout": 408,
    "too_large": 413,
    "invalid_request": 422,
    "no_plan": 422,
    "internal_error": 500,
    "busy": 503,
    "worker_died": 503,
    "store_unavailable": 503,
    "store_too_new": 503,
    "deadline_exceeded": 504,
}


# These models only describe the replies. They have comments and no docstrings, since pydantic would
# put a docstring into the OpenAPI document.


# The members that every error's reply has.
class ProblemDocument(BaseModel):
    type: str
    title: str
    status: int
    code: str = Field(json_schema_extra={"enum": [*STATUS]})
    detail: str = Field(description="The whole message, for a person.")


# One fault in a request, and where it is.
class Fault(BaseModel):
    path: str = Field(description="The field, such as `model.modules[0].kind`.")
    message: str
    line: int | None = Field(description="Its line in the body, where that is known.")


# The reply to bad input.
class InvalidRequestDocument(ProblemDocument):
    errors: list[Fault]


# The reply to a request that nothing fits.
class NoPlanDocument(Refusal, ProblemDocument):
    pass


def problem_response(request: Request, error: ShardplanError) -> Response:
    members: dict[str, Any] = {}
    if isinstance(error, NoPlanError):
        code, members = "no_plan", error.refusal.model_dump(mode="json")
    elif isinstance(error, InvalidRequestError):
        faults = [{"path": p.path, "message": p.message, "line": p.line} for p in error.problems]
        code, members = "invalid_request", {"errors": faults}
    else:
        code = error.code if isinstance(error, ServiceError) else "internal_error"
    status = STATUS[code]
    request.state.code = code
    if status >= 500:
        request.state.detail = str(error)
    if request.method == "GET" and wants_page(request):
        response = error_page(request, status, str(error))
    else:
        head = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
        # In ASCII, since a fault may quote half of a surrogate pair, which UTF-8 cannot hold.
        text = json.dumps({**head, "code": code, "detail": str(error), **members})
        response = Response(text, status, media_type=MEDIA_TYPE)
    if status == 503 and isinstance(error, ServiceError):
        response.headers["Retry-After"] = str(error.retry_after_s or 1)
    return response


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(ShardplanError)
    async def shardplan_error(request: Request, error: ShardplanError) -> Response:
        return problem_response(request, error)

    @app.exception_handler(RequestValidationError)
    async def bad_parameters(request: Request, error: RequestValidationError) -> Response:
        problems = [Problem(str(item["loc"][-1]), item["msg"]) for item in error.errors()]
        return problem_response(request, InvalidRequestError(problems))

    @app.exception_handler(404)
    @app.exception_handler(405)
    async def no_route(request: Request, error: HTTPException) -> Response:
        code = "not_found" if error.status_code == 404 else "method_not_allowed"
        cause = "Nothing is at this address" if error.status_code == 404 else error.detail
        message = f"{cause}. /docs lists what this service answers."
        response = problem_response(request, ServiceError(message, code=code))
        response.headers.update(error.headers or {})
        # Starlette names the methods of only the first route with this path.
        path = getattr(request.scope.get("route"), "path", None)
        if methods := app.openapi()["paths"].get(path):
            response.headers["Allow"] = ", ".join(sorted(methods)).upper()
        return response
