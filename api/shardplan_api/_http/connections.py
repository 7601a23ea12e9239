"""Limits on connections: how many may be open, and how long one may take over its headers.

uvicorn has an option for neither. Its keep-alive timeout ends with a request's first byte, and its
`limit_concurrency` closes nothing, so stalled connections would get everyone else a 503.
"""

import asyncio
import resource
import socket
from functools import partial
from typing import Any

import h11
import uvicorn
from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from shardplan import ServiceError
from shardplan_api._http.log import log
from shardplan_api._http.problems import problem_response

BACKLOG = 2048
_HEADERS_S = 10
_FEWEST_CONNECTIONS, _MOST_CONNECTIONS = 16, 10_000
# asyncio accepts this many in one pass of its loop, and they hold files before they are counted.
_ACCEPTED_AT_ONCE = 8
# For those, the store, the log and the pipes to the workers.
_SPARE_FILES, _FILES_PER_WORKER = 80, 8


def connection_limit(workers: int) -> int:
    """The connections that leave the service enough of the files that it may open."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    left = files - _SPARE_FILES - _FILES_PER_WORKER * workers
    return max(_FEWEST_CONNECTIONS, min(left, _MOST_CONNECTIONS))


class LimitedServer(uvicorn.Server):
    """A uvicorn server with at most `limit` connections. `options` are those of its `Config`."""

    def __init__(self, app: ASGIApp, limit: int, **options: Any) -> None:
        protocol: Any = partial(_Connection, limit, {})
        super().__init__(uvicorn.Config(app, http=protocol, backlog=_ACCEPTED_AT_ONCE, **options))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has set the system's queue from the same number.
        for listener in sockets or ():
            listener.listen(BACKLOG)


class _Connection(H11Protocol):
    """One connection. At the limit, it takes the place of the one that has stalled longest."""

    def __init__(self, limit: int, everyone: dict["_Connection", None], **options: Any) -> None:
        super().__init__(**options)
        self._limit = limit
        # The server's connections, from the one that has been silent longest.
        self._everyone = everyone
        self._headers_due = self.loop.call_later(_HEADERS_S, self._close_if_idle)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self._everyone) >= self._limit:
            log.warning("%d connections are open, which is the limit", self._limit)
            if stalled := next((c for c in self._everyone if c._waits_for_client()), None):
                del self._everyone[stalled]
                stalled.transport.abort()
        if len(self._everyone) >= self._limit:
            self.app = partial(self._serve_if_room, self.app)
        self._everyone[self] = None

    def data_received(self, data: bytes) -> None:
        self._everyone[self] = self._everyone.pop(self)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._headers_due.cancel()
        self._headers_due = self.loop.call_later(_HEADERS_S, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._headers_due.cancel()
        self._everyone.pop(self, None)
        super().connection_lost(exc)

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _waits_for_client(self) -> bool:
        """For its headers, for its body, or for it to read a reply."""
        return self._is_idle() or self.conn.their_state is h11.SEND_BODY or self.flow.write_paused

    def _close_if_idle(self) -> None:
        if self._is_idle():
            self.transport.close()

    async def _serve_if_room(
        self, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Answer 503 for as long as this connection is beyond the limit, but for a health check."""
        if len(self._everyone) > self._limit and scope["path"] != "/healthz":
            message = "Every connection that the service may have waits for a reply. Try again."
            app = problem_response(Request(scope), ServiceError(message, code="busy"))
            app.headers["Connection"] = "close"
        await app(scope, receive, send)
