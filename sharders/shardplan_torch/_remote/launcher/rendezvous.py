"""A rendezvous: the port at which workers tell a launcher where they listen."""

import gc
from threading import Lock
from time import monotonic

from shardplan import InvalidRequestError
from shardplan_torch._remote.address import Address, parse_address, reserved_rendezvous
from shardplan_torch._remote.launcher.links import Links
from shardplan_torch._remote.listener import Listener
from shardplan_torch._remote.wire import Announcement, Greeting
from shardplan_torch._store.credentials import Identity

_FORGET_S = 30.0  # a worker that has not announced itself again


class Rendezvous:
    """The server that workers announce themselves to. It hands their addresses to its `Links`, of
    which there are two during a reload."""

    def __init__(self, address: Address, bind: str | None, links: Links) -> None:
        try:
            reservation = reserved_rendezvous(address, bind)
        except InvalidRequestError:
            gc.collect()  # a model that nobody uses any more may still hold the port
            reservation = reserved_rendezvous(address, bind)
        self.is_closed = False
        self._links, self._lock = [links], Lock()
        self._workers: dict[Address, tuple[list[str], float]] = {}  # their names, and when heard
        self._listener = Listener(reservation, self._identities, self._greet, is_worker=False)

    def add(self, links: Links) -> None:
        with self._lock:
            self._links = [links, *self._open()]
            self._tell()

    def close(self) -> None:
        self.is_closed = True
        self._listener.close()

    def _open(self) -> list[Links]:
        return [links for links in self._links if not links.closed.is_set()]

    def _identities(self) -> tuple[Identity, ...]:
        held = (x for links in reversed(self._open()) for x in links.credentials.current())
        return tuple(dict.fromkeys(held))

    def _greet(self, request: bytes) -> Greeting:
        worker, now = Announcement.model_validate_json(request), monotonic()
        address = parse_address(worker.address, "address")
        with self._lock:
            self._workers = {at: x for at, x in self._workers.items() if x[1] > now - _FORGET_S}
            self._workers[address] = [*worker.names, address.host], now
            self._tell()
        return Greeting()

    def _tell(self) -> None:
        for links in self._open():
            links.dial({None: {address: names for address, (names, _) in self._workers.items()}})
