"""The service's log: one JSON line for each request, which is also counted in the metrics."""

import json
import logging
import time
import traceback
import uuid
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPMethod

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardplan import ServiceError
from shardplan_api._http.problems import problem_response
from shardplan_api._metrics import Metrics

log = logging.getLogger("shardplan")

_LONGEST_PATH = 200
# The lines of one kind that may be written in one period.
_PERIOD_S, _MOST_INFO_LINES, _MOST_OTHER_LINES = 10, 2000, 20


@dataclass
class _Allowance:
    """What one kind of line may still write in this period, and what it has lost."""

    ends_at: float = 0.0
    left: int = 0
    dropped: int = 0


class Throttle(logging.Filter):
    """A log filter that bounds the rate of each kind of line: a logger, a level and a `code`.

    A flood of one kind thus hides no other. The kind's next line says how many were `dropped`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kinds: dict[object, _Allowance] = defaultdict(_Allowance)

    def filter(self, record: logging.LogRecord) -> bool:
        fields = getattr(record, "fields", {})
        kind = self._kinds[record.name, record.levelno, fields.get("code")]
        if (now := time.monotonic()) >= kind.ends_at:
            kind.ends_at = now + _PERIOD_S
            kind.left = _MOST_INFO_LINES if record.levelno <= logging.INFO else _MOST_OTHER_LINES
        if not kind.left:
            kind.dropped += 1
            return False
        if kind.dropped:
            record.fields = {**fields, "dropped": kind.dropped}
        kind.left, kind.dropped = kind.left - 1, 0
        return True


class JsonLines(logging.Formatter):
    """A log formatter that writes each record as one line of JSON, with the token masked."""

    def __init__(self, token: str | None) -> None:
        super().__init__()
        self._token = token

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        # Headers and queries are never logged. This is for a token pasted into a path.
        for field in ("path", "traceback"):
            if self._token and field in line:
                line[field] = line[field].replace(self._token, "***")
        if len(line.get("path", "")) > _LONGEST_PATH:
            line["path"] = line["path"][:_LONGEST_PATH] + "..."
        return json.dumps(line)


class RequestLog:
    """The outermost middleware. It logs every reply, and answers 500 to an unexpected error."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, started, status = Request(scope), time.monotonic(), 0
        request.state.request_id = request_id = uuid.uuid4().hex[:16]

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["X-Request-Id"] = request_id
                headers["X-Content-Type-Options"] = "nosniff"
                # Back, or a proxy, would otherwise show an answer to someone who has no token.
                headers["Cache-Control"] = "no-store"
            await send(message)

        try:
            await self._app(scope, receive, sending)
        except Exception:
            request.state.traceback = traceback.format_exc()
            if not status:
                text = f"A fault in shardplan itself. The log has it under request {request_id}."
                error = ServiceError(text, code="internal_error")
                await problem_response(request, error)(scope, receive, sending)
        finally:
            self._record(request, status, time.monotonic() - started)

    def _record(self, request: Request, status: int, seconds: float) -> None:
        noted = request.scope["state"]
        method = request.method if request.method in HTTPMethod.__members__ else "other"
        route = getattr(request.scope.get("route"), "path", "other")
        self._metrics.requests.labels(method, route, status, noted.get("code", "")).inc()
        self._metrics.request_seconds.labels(route).observe(seconds)
        fields = {
            "method": method,
            "path": request.scope["path"],
            "status": status,
            "duration_ms": round(seconds * 1000, 1),
            "client": request.client.host if request.client else None,
        }
        for name in ("request_id", "plan_id", "fleet_id", "code", "detail", "traceback"):
            if name in noted:
                fields[name] = noted[name]
        level = logging.INFO if status < 500 else logging.ERROR
        log.log(level, "request", extra={"fields": fields})
