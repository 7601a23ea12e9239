"""The address at which a launcher listens for workers that dial it."""

import gc
import socket

from shardplan import InvalidRequestError
from shardplan_torch._remote.accepting import Acceptor
from shardplan_torch._remote.address import Address, bound_rendezvous
from shardplan_torch._remote.handshake import Handshake, Offer
from shardplan_torch._remote.launcher.links import Links


class Rendezvous:
    """Hands each worker to the links that need it. During a reload there are two sets of them."""

    def __init__(self, address: Address, bind: str | None) -> None:
        try:
            listener = bound_rendezvous(address, bind)
        except InvalidRequestError:
            gc.collect()  # a model that nobody uses any more may still hold the port
            listener = bound_rendezvous(address, bind)
        self._address = Address(*listener.getsockname()[:2])
        self._links: list[Links] = []
        self.is_closed = False
        self._acceptor = Acceptor(listener, self._attend)
        self._acceptor.start()

    def add(self, links: Links) -> None:
        for rank in links.ranks.values():
            rank.absence = f"no worker has come to {self._address}"
        self._links = [links, *(x for x in self._links if not x.closed.is_set())]

    def close(self) -> None:
        self.is_closed = True
        self._acceptor.close()

    def _attend(self, connection: socket.socket) -> None:
        handshake = Handshake(connection)
        offer = handshake.receive(Offer)
        if candidates := [links for links in self._links if not links.closed.is_set()]:
            links = max(candidates, key=lambda x: (x.needs(offer), x.matches(offer)))
            links.admit(handshake, offer, connection.getpeername()[0])
