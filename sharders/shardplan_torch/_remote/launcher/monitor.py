"""The launcher's thread for one remote rank. It finds a worker, and notices when it is gone."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from threading import Event, Thread

import torch
from pydantic import ValidationError
from torch._C._distributed_c10d import TCPStore

from shardplan import RankDownError
from shardplan_torch._remote.address import Address
from shardplan_torch._remote.handshake import VACANT, Claim, Identity, refused_key, seat_key
from shardplan_torch._remote.launcher.calls import Caller
from shardplan_torch._remote.launcher.remote_rank import RemoteRank
from shardplan_torch._remote.link import HANDSHAKE, LAUNCHER, Link, cause_of
from shardplan_torch._remote.wire import Kind

_LOG = logging.getLogger("shardplan.remote")
_HEARTBEAT_S = 0.25


@dataclass(frozen=True)
class MonitorSettings:
    """What all monitors of one launcher share."""

    identity: Identity
    store: Address
    bind: str
    timeout_s: float
    poll_s: float
    closed: Event


class RankMonitor(Thread):
    """The thread that keeps one `RemoteRank` connected: handshake, heartbeats, reconnection."""

    def __init__(self, rank: RemoteRank, limit_bytes: int, settings: MonitorSettings) -> None:
        super().__init__(name=f"shardplan: {rank.layout.place}", daemon=True)
        self.rank = rank
        self.has_refused = False
        self._place = rank.layout.place
        self._limit_bytes = limit_bytes
        self._settings = settings
        self._history: str | None = None

    def run(self) -> None:
        while not self._settings.closed.is_set():
            try:
                self._join()
            except (RuntimeError, RankDownError, ValidationError) as error:
                cause = error.reason if isinstance(error, RankDownError) else cause_of(error)
                self._lose(f"the handshake with its worker failed: {cause}")
                self._settings.closed.wait(self._settings.poll_s)
            else:
                self._watch()

    def _join(self) -> None:
        store = TCPStore(*self._settings.store, timeout=HANDSHAKE)
        if (claim := self._await_claim(store)) is None:
            return
        try:
            link = Link(store, claim.link, LAUNCHER, self._settings.bind)
            caller = Caller(link, self._place, self._settings.timeout_s, self._limit_bytes)
            # An unknown worker may hold updates from an earlier launcher, or from before another
            # worker took its place. The other ranks do not, so it goes back to the checkpoint.
            restored = claim.history != self._history
            caller.start(Kind.PING).collect()
            while restored and caller.start(Kind.RESTORE, (), [((1, 1), torch.int64)]).collect()[0]:
                pass
        finally:
            for key in store.list_keys():
                if key.startswith(f"{claim.link}/"):
                    store.delete_key(key)
        self._history = claim.link if restored else self._history
        self.rank.adopt(caller, restored)
        if fault := self.rank.fault():
            _LOG.warning("%s is connected, but %s", self._place, fault)
        else:
            _LOG.info("%s is up", self._place)

    def _await_claim(self, store: TCPStore) -> Claim | None:
        seat, refused = seat_key(self._place), refused_key(self._place)
        store.set(seat, VACANT)
        while not self._settings.closed.wait(self._settings.poll_s):
            if (text := store.get(seat)) != VACANT.encode():
                claim = Claim.model_validate_json(text)
                if self._admits(claim.identity):
                    return claim
                store.set(seat, VACANT)
            elif store.check([refused]):
                text = store.get(refused)
                store.delete_key(refused)
                self._admits(Identity.model_validate_json(text))
        return None

    def _admits(self, worker: Identity) -> bool:
        if refusal := self._settings.identity.refusal(worker):
            self._lose(refusal)
        self.has_refused = refusal is not None
        return refusal is None

    def _watch(self) -> None:
        """Returns when the link has failed. An idle link is tried, so that no lookup has to."""
        if (caller := self.rank.caller) is None:
            return
        with suppress(RankDownError):
            received = caller.received
            while not self._settings.closed.wait(_HEARTBEAT_S) and caller.failure is None:
                if caller.received == received:
                    caller.start(Kind.PING).collect()
                received = caller.received
        self._lose(caller.fail("the launcher has closed").reason)

    def _lose(self, reason: str) -> None:
        if not self._settings.closed.is_set():
            if reason != self.rank.absence:
                _LOG.warning("%s is down: %s", self._place, reason)
            self.rank.absence = reason
        self.rank.caller = None
