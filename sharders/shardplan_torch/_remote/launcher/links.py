"""A launcher's links to the workers of one plan and checkpoint, and the version that they serve."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from threading import Event, Lock, current_thread
from time import monotonic, sleep
from typing import NamedTuple

from shardplan import RankDownError
from shardplan._schema import RankId
from shardplan_torch._layout import RankLayout
from shardplan_torch._remote.address import Address
from shardplan_torch._remote.connection import OpenChannel, refused_at
from shardplan_torch._remote.grpc_core import prepare_grpc
from shardplan_torch._remote.launcher.dialler import Dialler
from shardplan_torch._remote.launcher.link import WorkerLink
from shardplan_torch._remote.launcher.replicas import Replicas, behind
from shardplan_torch._remote.notes import LOG
from shardplan_torch._remote.tls import Credentials
from shardplan_torch._remote.wire import MOST_OFFERED, Demand, Offer, RefusedError
from shardplan_torch._replica.choose_version import choose_version
from shardplan_torch._store.bookmark import Bookmark
from shardplan_torch._store.catalog import UNVERSIONED, Version

#: Numeric addresses of workers, each with the names that its certificate may have.
Found = Mapping[Address, Sequence[str]]

_POLL_S = 0.002
_LAGGING_S = 0.05  # before a launcher goes on without a replica that lags
_FIRST_ANSWER_S = 2.0  # before it starts without one that hangs
_MENDING_S = 2.0  # after a lost link, in which calls wait for another
_CLOSING_S = 2.0


class LinkSettings(NamedTuple):
    """What all links of one launcher share."""

    credentials: Credentials
    follows: bool  # if not, it stays at its version
    timeout_s: float
    errors: dict[RankId, int]  # of requests, by rank
    absence: str  # what to say of a rank that has never had a worker
    is_listed: bool  # no worker will come but at the addresses that are first given to `dial`


class Links:
    """The `Replicas` of each remote rank. Whoever finds workers gives their addresses to `dial`."""

    def __init__(
        self,
        plan_id: str,
        layouts: Sequence[RankLayout],
        bookmark: Bookmark | None,
        settings: LinkSettings,
    ) -> None:
        prepare_grpc()
        self.closed, self.name = Event(), secrets.randbits(63)
        self.credentials, self.timeout_s = settings.credentials, settings.timeout_s
        self.errors = settings.errors
        self.ranks = {layout.place: Replicas(layout, settings.absence) for layout in layouts}
        #: The version that calls ask for. It never changes during one.
        self.version = self._wanted = bookmark.version if bookmark else UNVERSIONED
        self._checkpoint = bookmark.checkpoint.version if bookmark else UNVERSIONED
        self._plan_id, self._settings = plan_id, settings
        self._lock, self._heard = Lock(), Event()
        self._found: dict[object, Found] = {}
        self._diallers: tuple[Dialler, ...] = ()

    def are_for(self, layouts: Sequence[RankLayout]) -> bool:
        """Whether the links are open, and to ranks with exactly these layouts."""
        own = {rank.fingerprint for rank in self.ranks.values()}
        return not self.closed.is_set() and own == {layout.fingerprint for layout in layouts}

    def dial(self, found: Mapping[object, Found]) -> None:
        """Takes these addresses in place of those that were last given under the same keys."""
        with self._lock:
            self._found |= found
            wanted = {at: names for own in self._found.values() for at, names in own.items()}
            diallers = [x for x in self._diallers if x.is_wanted or x.thread.is_alive()]
            for dialler in (x for x in diallers if x.is_wanted):
                dialler.is_wanted = dialler.address in wanted
                dialler.names = wanted.pop(dialler.address, dialler.names)
            new = [Dialler(*x, self.credentials, self.timeout_s, self._use) for x in wanted.items()]
            self._diallers = (*diallers, *new)
            for dialler in new:
                dialler.is_wanted = not self.closed.is_set()
                dialler.thread.start()

    def search(
        self, rank: Replicas, tried: Collection[WorkerLink], seconds: float
    ) -> WorkerLink | None:
        """Dials at once wherever the rank may have a worker, and waits for those that answer."""
        deadline, asked = monotonic() + seconds, {x: x.hurry() for x in self._diallers_for(rank)}
        while not self.closed.is_set() and monotonic() < deadline:
            unlinked = [x for x in asked if x.link not in rank.connected()]
            is_over = all(x.finished >= asked[x] for x in unlinked)
            if link := rank.choose(self.version, tried):
                return link
            if is_over:
                # Behind a forwarder, or across a change of credentials, another try may do.
                asked = {x: x.hurry() for x in unlinked if x.outcome.is_open}
                if not asked or monotonic() > rank.lost_at + _MENDING_S:
                    break
            sleep(_POLL_S)
        return None

    def agree_on(self, own: Sequence[Version]) -> Version | None:
        """The last of these versions that every rank has, if any.

        It waits a moment for all prompt replicas, so that calls can go on being spread over them.
        """
        own = own[:MOST_OFFERED]
        deadline = monotonic() + _LAGGING_S * (own[-1] != self._wanted)
        self._wanted = own[-1]
        while True:
            self._heard.clear()
            links = [link for rank in self.ranks.values() for link in rank.connected()]
            lagging = [link for link in links if own[-1] not in link.standing.versions]
            for link in lagging:
                link.ask()
            if all(link.standing.fault or link.is_silent() for link in lagging):
                break
            if (left_s := deadline - monotonic()) <= 0 or not self._heard.wait(left_s):
                break
        # Calls do without a rank that has only copies, and that is down.
        ranks = (rank for rank in self.ranks.values() if rank.is_needed or _heard_from(rank))
        offers = [[link.standing.versions for link in _heard_from(rank)] for rank in ranks]
        return choose_version(own, offers)

    def wait(self, timeout_s: float) -> None:
        """Returns when every rank has a worker, and raises as soon as one never will."""
        deadline = monotonic() + timeout_s
        while True:
            is_searching = any(map(_is_awaited, self._diallers))
            absent = [rank for rank in self.ranks.values() if not rank.serving(self.version)]
            late = monotonic() > deadline
            if not absent and (late or not is_searching):
                return
            for rank in absent:
                if self.closed.is_set():
                    raise RankDownError(*rank.place, rank.absence)
                if not is_searching and (cause := self._hopeless(rank)):
                    raise RankDownError(*rank.place, cause)
            if late:
                others = f". {len(absent)} ranks in all have no worker" if len(absent) > 1 else ""
                waited = f"{self.why_down(absent[0])}, after a wait of {timeout_s:g} s{others}"
                raise RankDownError(*absent[0].place, waited)
            sleep(5 * _POLL_S)

    def why_down(self, rank: Replicas) -> str:
        if connected := rank.connected():
            return behind(self.version, connected[0].standing.fault)
        failures = (link.failure for link in rank.links if link.failure)
        reason = self.refusal_for(rank) or next(failures, rank.absence)
        if reason is self._settings.absence:
            for dialler in self._diallers_for(rank):
                if failure := dialler.outcome.failure:
                    return f"{reason} ({failure})"
        return reason

    def refusal_for(self, rank: Replicas) -> str | None:
        """Why a worker that is, or may be, one of that rank's was refused at the last attempt."""
        outcomes = [x.outcome for x in self._diallers if x.is_wanted and x.outcome.refusal]
        own = (x.refusal for place in (rank.place, None) for x in outcomes if x.place == place)
        return None if rank.connected() else next(own, None)

    def close(self, reason: str) -> None:
        """Ends all links. Takes no lock: the garbage collector may call it, in any thread."""
        self.closed.set()
        for rank in self.ranks.values():
            rank.absence = reason
        ending = []
        for dialler in self._diallers:
            dialler.is_wanted = False
            dialler.hurry()
            if link := dialler.link:
                link.fail(reason)
                ending.append(dialler.thread)
        deadline = monotonic() + _CLOSING_S
        for thread in set(ending) - {current_thread()}:
            thread.join(max(deadline - monotonic(), 0))
        self.credentials.close()

    def _diallers_for(self, rank: Replicas) -> list[Dialler]:
        """The diallers whose address has, or may have, a worker of that rank."""
        return [x for x in self._diallers if x.is_wanted and x.place in (rank.place, None)]

    def _hopeless(self, rank: Replicas) -> str | None:
        if connected := rank.connected():
            is_stuck = all(link.standing.fault for link in connected)
            return self.why_down(rank) if is_stuck else None
        outcomes = [dialler.outcome for dialler in self._diallers if dialler.is_wanted]
        own = [outcome.refusal for outcome in outcomes if outcome.place == rank.place]
        if own:
            return own[0] if all(own) else None
        have_answered = bool(outcomes) and all(outcome.has_answered for outcome in outcomes)
        if have_answered or not any(outcome.place for outcome in outcomes):
            if refusal := self.refusal_for(rank):
                return refusal
            if have_answered and self._settings.is_listed:
                return f"every worker in `connect` serves another rank: {rank.absence}"
        return None

    def _demand(self, rank: Replicas | None) -> Demand:
        return Demand(
            launcher=self.name,
            plan=self._plan_id,
            layout=rank.fingerprint if rank else 0,
            checkpoint=self._checkpoint,
            version=self.version,
            wanted=self._wanted,
            follows=self._settings.follows,
        )

    def _use(self, dialler: Dialler, connection: OpenChannel, offer: Offer) -> str | None:
        """Runs a link until it ends, and gives the reason. Calls get it once it is ready."""
        rank = self.ranks.get(offer.place)
        link = WorkerLink(
            connection, offer, partial(self._demand, rank), self.credentials, self.timeout_s
        )
        with self._lock:
            if any(x.link and x.link.offer.worker == offer.worker for x in self._diallers):
                return None
            dialler.link = link
        try:
            if self.closed.is_set():
                return None
            link.run(partial(self._hear, rank, link, dialler.address))
        except RefusedError as error:
            if rank:  # the reason outlasts a worker that exits for it
                rank.absence = refused_at(dialler.address, error)
            raise
        finally:
            with self._lock:
                dialler.link = None
                if rank and link in rank.links:
                    rank.absence, rank.lost_at = link.failure or rank.absence, monotonic()
                    rank.links = tuple(other for other in rank.links if other is not link)
        return link.failure

    def _hear(self, rank: Replicas | None, link: WorkerLink, address: Address) -> None:
        if rank and link not in rank.links and _is_ready(link):
            with self._lock:
                rank.links = (*rank.connected(), link)
            LOG.info("%s is up at %s", rank.place, address)
        self._heard.set()


def _is_ready(link: WorkerLink | None) -> bool:
    return link is not None and link.failure is None and not link.standing.is_loading


def _is_awaited(dialler: Dialler) -> bool:
    """Whether a dialler's first attempt, which includes the worker's load, is worth waiting for."""
    if dialler.finished or _is_ready(link := dialler.link):
        return False
    return link is not None or monotonic() < dialler.made_at + _FIRST_ANSWER_S


def _heard_from(rank: Replicas) -> list[WorkerLink]:
    """The links whose offers count. What a silent replica once offered counts only if there is no
    other."""
    return [link for link in rank.connected() if not link.is_silent()] or rank.connected()
