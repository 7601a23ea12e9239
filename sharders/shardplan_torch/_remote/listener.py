"""A gRPC server on one port, which lets in only the holders of its current credentials."""

import resource
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event, Thread, current_thread
from typing import Any

import grpc
from pydantic import ValidationError

from shardplan import InvalidRequestError
from shardplan_torch._remote.address import Address
from shardplan_torch._remote.notes import Notes
from shardplan_torch._remote.tls import PLAIN_TEXT
from shardplan_torch._remote.wire import GREET, PROTOCOL, SERVICE, Greeting, refusal
from shardplan_torch._store.credentials import Identity

#: Calls and streams under way, each with a thread. One more is refused at once.
MOST_CALLS = 640
# Strangers can fill these, so they must leave files and memory for the connections that are open.
_MOST_CONNECTIONS = 1024
_OPTIONS = (
    ("grpc.server_handshake_timeout_ms", 5000),
    ("grpc.max_concurrent_streams", 2 * MOST_CALLS),
    # So a launcher that hangs, or whose host is gone, loses its connection within a minute.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.so_reuseport", 1),
)
_POLL_S = 0.25
_FINISH_S = 1.0


class NewThreads:
    """An executor that runs each task in a daemon thread of its own."""

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(task(*arguments))
            except Exception as error:
                future.set_exception(error)

        Thread(target=run, daemon=True).start()
        return future


class Listener:
    """A gRPC server that follows its credentials. gRPC checks a certificate only when a connection
    opens. So when `identities` change, a new server takes over the port, and the old one closes its
    connections once their calls are done.

    `greet` gets each greeting of our protocol, and gives the reply. `add` adds other services.
    """

    def __init__(
        self,
        reservation: socket.socket,
        identities: Callable[[], tuple[Identity, ...]],
        greet: Callable[[bytes], Greeting],
        *,
        is_worker: bool,
        methods: Mapping[str, Any] = {},
        add: Callable[[grpc.Server], None] = lambda _: None,
        limit_bytes: int = 64 << 10,
    ) -> None:
        self.address = Address(*reservation.getsockname()[:2])
        self._identities, self._greet, self._is_worker = identities, greet, is_worker
        self._methods, self._add, self._limit_bytes = methods, add, limit_bytes
        self._closed, self._grace_s, self._notes = Event(), 0.0, Notes()
        # A pool takes no more work once the main thread has returned, which a launcher's may do.
        self._threads = ThreadPoolExecutor(2 * MOST_CALLS) if is_worker else NewThreads()
        with reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            server = self._start(held := identities())
        self._thread = Thread(target=self._run, args=(server, held), daemon=True)
        self._thread.name = "shardplan: listener"
        self._thread.start()

    def close(self, grace_s: float = 0.0) -> None:
        """Frees the port, and waits for the calls under way. Any thread may call it."""
        self._grace_s = grace_s
        self._closed.set()
        if self._thread is not current_thread():
            self._thread.join(grace_s + 2)

    def _run(self, server: grpc.Server, held: tuple[Identity, ...]) -> None:
        while not self._closed.wait(_POLL_S):
            if (now := self._identities()) and now != held:
                try:
                    old, server, held = server, self._start(now), now
                    old.stop(_FINISH_S)  # a launcher that hangs can keep that from ending
                except InvalidRequestError as error:
                    self._notes.warn(f"cannot take the new credentials: {error}")
        if self._grace_s:
            server.stop(self._grace_s).wait()
        server.stop(None)

    def _start(self, identities: tuple[Identity, ...]) -> grpc.Server:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limits = (
            ("grpc.max_receive_message_length", self._limit_bytes),
            ("grpc.max_allowed_incoming_connections", min(_MOST_CONNECTIONS, files // 2)),
        )
        methods = {GREET: grpc.unary_unary_rpc_method_handler(self._greeted), **self._methods}
        server = grpc.server(
            self._threads,
            [grpc.method_handlers_generic_handler(SERVICE, methods)],
            options=_OPTIONS + limits,
            maximum_concurrent_rpcs=MOST_CALLS,
        )
        self._add(server)
        try:
            if identities == (PLAIN_TEXT,):
                server.add_insecure_port(str(self.address))
            else:
                # Of several certificates, gRPC shows the one whose name the other side asks for.
                pairs = [(identity.key, identity.certificate) for identity in identities]
                trusted = b"".join(dict.fromkeys(identity.authority for identity in identities))
                proof = grpc.ssl_server_credentials(pairs, trusted, require_client_auth=True)
                server.add_secure_port(str(self.address), proof)
        except RuntimeError:
            problem = f"gRPC cannot listen on {self.address}, or cannot use this kind of key"
            raise InvalidRequestError.at("tls", problem) from None
        server.start()
        return server

    def _greeted(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            if (theirs := Greeting.model_validate_json(request).protocol) == PROTOCOL:
                return self._greet(request).model_dump_json().encode()
            numbers = (PROTOCOL, theirs) if self._is_worker else (theirs, PROTOCOL)
            problem = refusal("protocol", *numbers)
        except (ValidationError, InvalidRequestError):
            problem = "its greeting is not shardplan's, or was meant for the other side"
        self._notes.warn(f"refused a {'launcher' if self._is_worker else 'worker'}: {problem}")
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        raise AssertionError
