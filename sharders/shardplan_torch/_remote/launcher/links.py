"""A launcher's links to the workers of one plan and checkpoint: admitting and watching them."""

import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Event, Lock, Thread, current_thread
from time import monotonic, sleep
from typing import NamedTuple
from weakref import ref

import torch

from shardplan import RankDownError
from shardplan._schema import RankId
from shardplan_torch._layout import RankLayout
from shardplan_torch._remote.handshake import SHARDPLAN, Demand, Handshake, Offer, Reply
from shardplan_torch._remote.launcher.calls import Caller
from shardplan_torch._remote.launcher.replicas import Replicas
from shardplan_torch._remote.link import HANDSHAKE, LAUNCHER, cause_of
from shardplan_torch._remote.wire import MOST_OFFERED, Kind
from shardplan_torch._replica.choose_version import choose_version
from shardplan_torch._store.bookmark import Bookmark
from shardplan_torch._store.catalog import UNVERSIONED, Version

_LOG = logging.getLogger("shardplan.remote")
_HEARTBEAT_S = 0.25
_POLL_S = 0.01
_ASKS = 6  # before a launcher goes on without a replica that lags


class LinkSettings(NamedTuple):
    """What all links of one launcher share."""

    follows: bool  # if not, it stays at its version
    bind: str | None
    timeout_s: float
    errors: dict[RankId, int]  # of calls, by rank


class Admission(NamedTuple):
    """How a handshake ended: with a link, with a refusal, or with no need of this worker."""

    place: RankId
    # Weakly, so that a link is destroyed in a thread that `close` waits for.
    caller: Callable[[], Caller | None] = lambda: None
    ended: Event | None = None
    refusal: str | None = None


class Links:
    """The `Replicas` of each remote rank. Whoever meets a worker hands it to `admit`."""

    def __init__(
        self,
        plan_id: str,
        layouts: Sequence[RankLayout],
        bookmark: Bookmark | None,
        settings: LinkSettings,
    ) -> None:
        self.closed, self.settings = Event(), settings
        self._checkpoint = bookmark.checkpoint.version if bookmark else UNVERSIONED
        self._asked_for = version = bookmark.version if bookmark else UNVERSIONED
        self.ranks = {x.place: Replicas(x, version, settings.errors) for x in layouts}
        #: Whether some worker's first handshake is still to come.
        self.is_searching: Callable[[], bool] = lambda: False
        #: Why no worker will come for a rank, if that is known.
        self.why_unserved: Callable[[Replicas], str | None] = lambda _: None
        self._plan_id = plan_id
        self._name = uuid.uuid4().hex
        self._lock = Lock()
        self._joining: list[Offer] = []
        self._admitting: set[Thread] = set()
        self._watchers: list[Thread] = []

    def are_for(self, layouts: Sequence[RankLayout]) -> bool:
        """Whether the links are open, and to ranks with exactly these layouts."""
        own = {rank.fingerprint for rank in self.ranks.values()}
        return not self.closed.is_set() and own == {layout.fingerprint for layout in layouts}

    def matches(self, offer: Offer) -> bool:
        rank = self.ranks.get(_place(offer))
        return rank is not None and rank.fingerprint == offer.layout

    def needs(self, offer: Offer) -> bool:
        if not self.matches(offer) or self.closed.is_set():
            return False
        held = [caller.worker for caller in self.ranks[_place(offer)].connected()]
        held += [other.worker for other in self._joining if _place(other) == _place(offer)]
        return offer.worker not in held

    def admit(self, handshake: Handshake, offer: Offer, peer: str) -> Admission:
        """The rest of a handshake. It waits while the worker loads the weights."""
        with self._lock:
            if needed := self.needs(offer):
                self._joining.append(offer)
            self._admitting.add(current_thread())
        try:
            return self._admit(handshake, offer, peer, needed)
        except (OSError, RankDownError) as error:
            cause = error.reason if isinstance(error, RankDownError) else cause_of(error)
            if needed:
                self._lose(self.ranks[_place(offer)], f"the handshake with {peer} failed: {cause}")
            raise ConnectionError(cause) from None
        finally:
            with self._lock:
                self._admitting.discard(current_thread())
                if needed:
                    self._joining.remove(offer)

    def agree_on(self, own: Sequence[Version]) -> Version | None:
        """Asks the workers what they have, and gives the last of these versions to move to.

        It waits a moment for all replicas, so that calls can go on being spread over them.
        """
        own = own[:MOST_OFFERED]
        for _ in range(1 if own[-1] == self._asked_for else _ASKS):
            callers = self._ask_for_offers()
            if all(own[-1] in caller.offered or caller.fault for caller in callers):
                break
            sleep(_POLL_S / 2)
        self._asked_for = own[-1]
        # Calls do without a rank that has only copies, and that is down.
        ranks = (rank for rank in self.ranks.values() if rank.is_needed or rank.connected())
        return choose_version(own, [[x.offered for x in rank.connected()] for rank in ranks])

    def serve(self, version: Version) -> None:
        """Between calls: the version that the next ones ask for."""
        for rank in self.ranks.values():
            rank.version = version
            for caller in rank.callers:
                caller.serves = version if version in caller.offered else caller.serves

    def wait(self, timeout_s: float) -> None:
        """Returns when every rank has a worker, and raises as soon as one never will."""
        deadline = monotonic() + timeout_s
        while True:
            is_searching = self.is_searching()
            absent = [rank for rank in self.ranks.values() if not rank.serving()]
            late = monotonic() > deadline
            if not absent and (late or not is_searching):
                return
            for rank in absent:
                if self.closed.is_set():
                    raise rank.down()
                if not is_searching and (cause := self._hopeless(rank)):
                    raise RankDownError(*rank.place, cause)
            if late:
                others = f". {len(absent)} ranks in all have no worker" if len(absent) > 1 else ""
                reason = f"{absent[0].down().reason}, after a wait of {timeout_s:g} s{others}"
                raise RankDownError(*absent[0].place, reason)
            sleep(_POLL_S)

    def close(self, reason: str) -> None:
        """Takes no lock: the garbage collector may call it, in any thread."""
        self.closed.set()
        for rank in self.ranks.values():
            rank.absence, rank.refusal = reason, None
            for caller in rank.callers:
                caller.fail(reason)
        # A thread that comes back from gloo while Python shuts down would abort the process.
        deadline = monotonic() + 6 * HANDSHAKE.total_seconds()
        while self._admitting - {current_thread()} and monotonic() < deadline:
            sleep(_POLL_S)
        for watcher in set(self._watchers) - {current_thread()}:
            watcher.join(max(deadline - monotonic(), 0))

    def _ask_for_offers(self) -> list[Caller]:
        """Gives those that have answered."""
        calls, answered = [], []
        for rank in self.ranks.values():
            for caller in rank.connected():
                with suppress(RankDownError):
                    spec = (MOST_OFFERED, 2), torch.int64
                    calls.append(caller.start(rank.version, Kind.OFFER, (), [spec]))
        for call in calls:
            with suppress(RankDownError):
                offered = call.collect()[0].numpy()
                call.caller.offered = set(map(Version._make, offered[offered[:, 0] >= 0].tolist()))
                answered.append(call.caller)
        return answered

    def _hopeless(self, rank: Replicas) -> str | None:
        if connected := rank.connected():
            return rank.down().reason if all(caller.fault for caller in connected) else None
        return rank.refusal or self.why_unserved(rank)

    def _admit(self, handshake: Handshake, offer: Offer, peer: str, needed: bool) -> Admission:
        rank = self.ranks.get(_place(offer))
        version = rank.version if rank else UNVERSIONED
        handshake.send(
            Demand(
                shardplan=SHARDPLAN,
                plan=self._plan_id,
                layout=rank.fingerprint if rank else "",
                checkpoint=self._checkpoint,
                version=version,
                follows=self.settings.follows,
                needed=needed,
                launcher=self._name,
            )
        )
        reply = handshake.receive(Reply)
        if rank is not None and needed and reply.state in ("loading", "ready"):
            rank.refusal = None  # that was an earlier worker, and this one is worth the wait
        while reply.state == "loading" and not self.closed.is_set():
            reply = handshake.receive(Reply)
        if reply.state == "refused":
            if rank is not None:
                self._note_refusal(rank, reply.reason)
            return Admission(_place(offer), refusal=reply.reason)
        if rank is None or not needed or reply.state != "ready":
            return Admission(_place(offer))
        link = handshake.link(LAUNCHER, self.settings.bind)
        caller = Caller(link, rank.place, offer, self.settings.timeout_s)
        caller.start(rank.version, Kind.PING).collect()
        with self._lock:
            rank.refusal = None
            rank.callers += (caller,)
            watcher = Thread(target=self._watch, args=(rank, caller, peer), daemon=True)
            watcher.start()
            self._watchers = [watcher, *(x for x in self._watchers if x.is_alive())]
        if self.closed.is_set():
            caller.fail(rank.absence)
        _LOG.info("%s is up at %s", rank.place, peer)
        return Admission(rank.place, ref(caller), caller.ended)

    def _note_refusal(self, rank: Replicas, reason: str) -> None:
        for caller in rank.connected():  # it may stand in for one that has died unnoticed
            with suppress(RankDownError):
                caller.start(rank.version, Kind.PING).collect()
                return
        self._lose(rank, reason)
        rank.refusal = reason

    def _watch(self, rank: Replicas, caller: Caller, peer: str) -> None:
        """Returns when the link has ended. An idle link is tried, so that no lookup has to."""
        with suppress(RankDownError):
            received = caller.received
            while not (self.closed.is_set() or caller.ended.wait(_HEARTBEAT_S)):
                # A worker answers in order, so after a ping no earlier call is left.
                is_draining = caller.is_draining
                if caller.received == received or is_draining:
                    caller.start(rank.version, Kind.PING).collect()
                if is_draining:
                    break
                received = caller.received
        reason = caller.fail(rank.absence if self.closed.is_set() else "it was stopped").reason
        if rank.connected() and not self.closed.is_set():
            _LOG.warning("%s has lost its worker at %s: %s", rank.place, peer, reason)
        else:
            self._lose(rank, reason)
        with self._lock:
            rank.callers = tuple(other for other in rank.callers if other is not caller)

    def _lose(self, rank: Replicas, reason: str) -> None:
        if not self.closed.is_set():
            if reason != rank.absence and not rank.connected():
                _LOG.warning("%s is down: %s", rank.place, reason)
            rank.absence = reason


def _place(offer: Offer) -> RankId:
    return RankId(offer.device_group, offer.rank)
