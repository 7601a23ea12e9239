"""The server process: its socket, its checks at start, and uvicorn."""

import contextlib
import gc
import ipaddress
import logging
import signal
import socket

from shardplan import InvalidRequestError, ServiceError
from shardplan_api._http.app import create_app
from shardplan_api._http.connections import BACKLOG, LimitedServer, connection_limit
from shardplan_api._http.log import JsonLines, Throttle, log
from shardplan_api._settings import Settings
from shardplan_api._store.store import Store


def run(settings: Settings, host: str, port: int, *, allow_unauthenticated: bool) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in hand and return."""
    family, address = _resolve(host, port)
    if not (settings.token or allow_unauthenticated or _is_loopback(address[0])):
        raise InvalidRequestError.at(
            "--host",
            f"{host!r} can be reached from other machines, and there is no token. Set "
            "SHARDPLAN_TOKEN, or pass --allow-unauthenticated on a network that you trust.",
        )
    app = create_app(settings)
    with _listen(family, address) as listener:
        outage = _check_store(app.state.service.store)
        _log_as_json(settings.token)
        if outage:
            log.warning("%s. Requests get 503 until it answers.", outage)
        limit = connection_limit(settings.workers)
        server = LimitedServer(
            app,
            limit,
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            # A request in hand may wait for one deadline, and search for another.
            timeout_graceful_shutdown=round(2 * settings.deadline_s) + 10,
        )
        bound, port = listener.getsockname()[:2]
        url = f"http://{f'[{bound}]' if ':' in bound else bound}:{port}"
        # A full collection over all that is imported would stall every request in hand.
        gc.freeze()
        # uvicorn raises the signal again once it has stopped; this makes that a clean exit.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            log.info("serving on %s", url, extra={"fields": {"url": url, "connections": limit}})
            server.run([listener])
        log.info("stopped")


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidRequestError.at("--host", f"{host!r} is not a known address") from None
    # `localhost` is often IPv6 first, where clients that say 127.0.0.1 would not find it.
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, (str(address[0]), port)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _listen(family: socket.AddressFamily, address: tuple[str, int]) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise ServiceError(
            f"Cannot listen: {error.strerror}. Choose another --host or --port.",
            code="cannot_listen",
        ) from None
    # Connections inherit this. asyncio sets it only on sockets of its own making, and without it
    # a reply's body waits 40 ms for the acknowledgement of its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _check_store(store: Store) -> ServiceError | None:
    """Return an outage that may pass. Raise any other fault of the store."""
    try:
        store.check()
    except ServiceError as error:
        # A database server may yet come up. A file or a schema that is wrong will stay wrong.
        if store.is_file or error.code != "store_unavailable":
            raise
        return error
    return None


def _log_as_json(token: str | None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines(token))
    handler.addFilter(Throttle())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    log.setLevel(logging.INFO)
