"""A link: a launcher's connection to one worker, and what it knows of that worker."""

from collections.abc import Callable, Iterator
from threading import Event
from time import monotonic
from typing import Any

import grpc

from shardplan_torch._remote.connection import OpenChannel, cause_of
from shardplan_torch._remote.tls import Credentials
from shardplan_torch._remote.wire import (
    ATTACH,
    LOOK_UP,
    READ,
    SERVICE,
    Demand,
    Offer,
    RefusedError,
    Standing,
)

HEARTBEAT_S = 0.5
# A worker answers a demand in a thread of its own, however long its lookups take.
_SILENT_S = 0.1
# For how long a replica that was late is passed over. It doubles each time in a row.
_FIRST_REST_S, _LONGEST_REST_S = 0.5, 16.0


class WorkerLink:
    """A launcher's connection to one worker. Its dialler's thread calls `run`. Any thread may call
    the rest. It never opens again."""

    def __init__(
        self,
        connection: OpenChannel,
        offer: Offer,
        demand: Callable[[], Demand],
        credentials: Credentials,
        timeout_s: float,
    ) -> None:
        self.offer, self.standing = offer, Standing(is_loading=True)
        self.failure: str | None = None
        self.timed_out = f"it did not answer within {timeout_s:g} s"
        self.under_way: set[object] = set()  # its calls
        self.methods = {
            name: connection.channel.unary_unary(f"/{SERVICE}/{name}") for name in (LOOK_UP, READ)
        }
        self._connection, self._demand = connection, demand
        self._credentials, self._timeout_s = credentials, timeout_s
        self._stream: Any = None
        self._asked_at: float | None = None  # while a demand is not answered
        self._is_due, self._has_ended = Event(), Event()
        self._rests_until, self._rest_s = 0.0, _FIRST_REST_S

    def run(self, on_standing: Callable[[], None]) -> None:
        """Watches the link until it fails. Raises `RefusedError` if the worker refuses it.

        Silence is counted in heartbeats and not by the clock, so that a launcher which was itself
        stopped does not blame its workers.
        """
        attach = self._connection.channel.stream_stream(f"/{SERVICE}/{ATTACH}")
        self._stream = stream = attach(self._converse(on_standing))
        stream.add_done_callback(lambda _: self._has_ended.set())
        self._is_due.set()
        silent_s, asked_at = 0.0, None
        while not self._has_ended.wait(HEARTBEAT_S):
            is_same = asked_at is not None and asked_at == self._asked_at
            silent_s, asked_at = silent_s + HEARTBEAT_S if is_same else 0.0, self._asked_at
            if silent_s >= self._timeout_s:
                self.fail(self.timed_out)
            elif self._connection.identity not in self._credentials.current():
                self.fail("its credentials have been replaced")
            elif self.standing.is_draining and not self.under_way:
                self.fail("it was stopped")
        stream.cancel()
        self.lose(stream)
        if stream.code() is grpc.StatusCode.FAILED_PRECONDITION:
            raise RefusedError(stream.details())

    def ask(self) -> None:
        """Sends a demand now, and not at the next heartbeat, unless one is on its way."""
        if self._asked_at is None:
            self._is_due.set()

    def is_silent(self) -> bool:
        return (asked_at := self._asked_at) is not None and monotonic() > asked_at + _SILENT_S

    def is_slow(self) -> bool:
        return monotonic() < self._rests_until or self.is_silent()

    def was_late(self) -> None:
        """Notes that another replica, which was asked later, has answered first."""
        if (now := monotonic()) >= self._rests_until:
            self._rests_until = now + self._rest_s
            self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)

    def was_prompt(self) -> None:
        self._rest_s = _FIRST_REST_S

    def lose(self, error: grpc.RpcError) -> str:
        return self.fail(f"its connection was lost ({cause_of(error)})")

    def fail(self, reason: str) -> str:
        """Ends the link. It gives the first reason, since the others follow from that."""
        self.failure = self.failure or reason
        self._has_ended.set()
        self._is_due.set()
        return self.failure

    def _converse(self, on_standing: Callable[[], None]) -> Iterator[bytes]:
        """Yields a demand at each heartbeat. gRPC runs this in a thread of its own, which a worker
        that hangs can block anywhere."""
        self._is_due.wait()
        while self.failure is None:
            self._asked_at = monotonic()
            self._is_due.clear()
            yield self._demand().model_dump_json().encode()
            try:
                self.standing = Standing.model_validate_json(next(self._stream))
            except (grpc.RpcError, StopIteration):
                return
            self._asked_at = None
            on_standing()
            if not self.standing.is_loading:
                self._is_due.wait(HEARTBEAT_S)
