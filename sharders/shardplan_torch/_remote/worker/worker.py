"""A worker's side of its links: the handshake, a thread for each link, and draining."""

import logging
import socket
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from threading import Event, Thread

from shardplan import Plan
from shardplan_torch._counters import Tally
from shardplan_torch._layout import RankLayout
from shardplan_torch._remote.handshake import SHARDPLAN, Demand, Handshake, Offer, Reply, refusal
from shardplan_torch._remote.link import WORKER, Link, cause_of
from shardplan_torch._remote.wire import RefusedError, limit_bytes
from shardplan_torch._remote.worker.inventory import Inventory, Lease
from shardplan_torch._remote.worker.server import Server, ServerSettings

#: Each takes three threads, four files, and up to 72 MiB besides one answer.
MOST_LINKS = 256

_LOG = logging.getLogger("shardplan.remote")


class Worker:
    """Serves one rank to each launcher that it meets. One that `listens` takes no writes."""

    def __init__(
        self, plan: Plan, layout: RankLayout, inventory: Inventory, bind: str | None, listens: bool
    ) -> None:
        self.inventory, self.tally, self.draining = inventory, Tally(), Event()
        self.is_started = self.has_served = False
        self.link_ended = Event()
        self._bind, self._listens = bind, listens
        limit, (group, rank) = limit_bytes(plan, layout.place), layout.place
        # A hung launcher must give up its link where others want one.
        silence = timedelta(minutes=1) if listens else timedelta(days=1)
        self._settings = ServerSettings(limit, not listens, silence, self.tally, self.draining)
        self._offer = Offer(
            shardplan=SHARDPLAN,
            plan=plan.id,
            device_group=group,
            rank=rank,
            layout=layout.fingerprint,
            worker=uuid.uuid4().hex,
            limit_bytes=limit,
        )

    def attend(self, connection: socket.socket) -> None:
        """A handshake, after which a thread serves the link. Raises `RefusedError` for a launcher
        that it cannot serve, and `OSError` for any other fault."""
        handshake = Handshake(connection)
        handshake.send(self._offer)
        demand = handshake.receive(Demand)
        try:
            self._check(demand)
            if not demand.needed or self.draining.is_set():
                self.inventory.check(demand)
                handshake.send(Reply(state="standing by"))
                return
            lease = self._lease(demand, lambda: handshake.send(Reply(state="loading")))
        except RefusedError as error:
            handshake.send(Reply(state="refused", reason=str(error)))
            raise
        try:
            for other in self.inventory.leases:
                if other.launcher == lease.launcher and other.link is not None:
                    other.link.close()
            handshake.send(Reply(state="ready", history=lease.history))
            lease.link = handshake.link(WORKER, self._bind)
            peer, own = connection.getpeername()[0], self._bind or connection.getsockname()[0]
            Thread(target=self._serve, args=(lease.link, lease), daemon=True).start()
        except BaseException:
            self.inventory.release(lease)
            raise
        self.has_served = True
        _LOG.info("serving the launcher at %s from %s", peer, own)

    def _check(self, demand: Demand) -> None:
        if demand.shardplan != SHARDPLAN:
            raise RefusedError(refusal("shardplan", SHARDPLAN, demand.shardplan))
        if demand.layout != self._offer.layout:
            differ = refusal("plan", self._offer.plan, demand.plan)
            raise RefusedError(f"{differ}, and the two differ on this rank")
        if self._listens and not demand.follows:
            raise RefusedError("refused at the handshake: the launcher does not follow the folder")
        if len(self.inventory.leases) >= MOST_LINKS:
            raise RefusedError(f"refused at the handshake: it has {MOST_LINKS} launchers already")

    def _lease(self, demand: Demand, still_loading: Callable[[], None]) -> Lease:
        lease: Future[Lease] = Future()

        def load() -> None:
            try:
                lease.set_result(self.inventory.lease(demand))
            except Exception as error:
                lease.set_exception(error)

        def give_up(done: Future[Lease]) -> None:
            if done.exception() is None:
                self.inventory.release(done.result())

        Thread(target=load, daemon=True).start()
        try:
            while not wait([lease], 1).done:
                still_loading()
        except OSError:
            lease.add_done_callback(give_up)
            raise
        return lease.result()

    def _serve(self, link: Link, lease: Lease) -> None:
        try:
            Server(link, lease, self._settings).serve()
        except RuntimeError as error:
            _LOG.warning("the link to the launcher ended: %s", cause_of(error))
        finally:
            link.close()
            self.inventory.release(lease)
            self.link_ended.set()
