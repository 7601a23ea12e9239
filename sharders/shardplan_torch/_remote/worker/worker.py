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
from shardplan_torch._remote.worker.inventory import Inventory, Session
from shardplan_torch._remote.worker.server import Server, ServerSettings

#: Each takes three threads, four files, and up to 72 MiB besides one answer.
MOST_LINKS = 256

_LOG = logging.getLogger("shardplan.remote")


class Worker:
    """Serves one rank to each launcher that it meets."""

    def __init__(
        self, plan: Plan, layout: RankLayout, inventory: Inventory, bind: str | None, listens: bool
    ) -> None:
        self.inventory, self.tally, self.draining = inventory, Tally(), Event()
        self.is_started = self.has_served = False
        self.link_ended = Event()
        self._bind = bind
        limit, (group, rank) = limit_bytes(plan, layout.place), layout.place
        # A hung launcher must give up its link where others want one.
        silence = timedelta(minutes=1) if listens else timedelta(days=1)
        self._settings = ServerSettings(limit, silence, self.tally, self.draining)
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
            session = Session(demand.launcher, demand.checkpoint, demand.version, demand.follows)
            if not demand.needed or self.draining.is_set():
                self.inventory.check(session)
                handshake.send(Reply(state="standing by"))
                return
            self._admit(session, lambda: handshake.send(Reply(state="loading")))
        except RefusedError as error:
            handshake.send(Reply(state="refused", reason=str(error)))
            raise
        try:
            for other in list(self.inventory.sessions):
                if other.launcher == session.launcher and other.link is not None:
                    other.link.close()
            handshake.send(Reply(state="ready"))
            session.link = handshake.link(WORKER, self._bind)
            peer, own = connection.getpeername()[0], self._bind or connection.getsockname()[0]
            Thread(target=self._serve, args=(session.link, session), daemon=True).start()
        except BaseException:
            self.inventory.sessions.discard(session)
            raise
        self.has_served = True
        _LOG.info("serving the launcher at %s from %s", peer, own)

    def _check(self, demand: Demand) -> None:
        if demand.shardplan != SHARDPLAN:
            raise RefusedError(refusal("shardplan", SHARDPLAN, demand.shardplan))
        if demand.layout != self._offer.layout:
            differ = refusal("plan", self._offer.plan, demand.plan)
            raise RefusedError(f"{differ}, and the two differ on this rank")
        if len(self.inventory.sessions) >= MOST_LINKS:
            raise RefusedError(f"refused at the handshake: it has {MOST_LINKS} launchers already")

    def _admit(self, session: Session, still_loading: Callable[[], None]) -> None:
        admitted: Future[None] = Future()

        def load() -> None:
            try:
                self.inventory.admit(session)
                admitted.set_result(None)
            except Exception as error:
                admitted.set_exception(error)

        Thread(target=load, daemon=True).start()
        try:
            while not wait([admitted], 1).done:
                still_loading()
        except OSError:
            admitted.add_done_callback(lambda _: self.inventory.sessions.discard(session))
            raise
        admitted.result()

    def _serve(self, link: Link, session: Session) -> None:
        try:
            Server(link, session, self.inventory, self._settings).serve()
        except RuntimeError as error:
            _LOG.warning("the link to the launcher ended: %s", cause_of(error))
        finally:
            link.close()
            self.inventory.sessions.discard(session)
            self.link_ended.set()
