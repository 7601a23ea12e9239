"""What a worker has loaded: its rank, once for each checkpoint that some launcher serves."""

import logging
import uuid
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from threading import Lock
from time import monotonic

from shardplan import ShardplanError
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._ranks.follower import STEPS_BYTES, Follower
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._remote.handshake import Demand, refusal
from shardplan_torch._remote.link import Link
from shardplan_torch._remote.wire import RefusedError
from shardplan_torch._remote.worker.shards import Shards
from shardplan_torch._weights.checkpoint import Checkpoint, NotInFolderError
from shardplan_torch._weights.source import WeightSource

#: Opens the worker's folder at a lineage and a version, or at its newest.
Opener = Callable[[str | None, int | None], WeightSource]

_LOG = logging.getLogger("shardplan.remote")
_RENEW_AGAIN_S = 10.0


class Loaded:
    """The worker's shards of one lineage. A lookup holds `gate` for reading."""

    def __init__(self, source: WeightSource, load: Callable[[WeightSource], LocalRank]) -> None:
        self.lineage, self.gate = source.lineage, Gate()
        self.follows = True  # unless its launcher stays at one version
        self.history: str | None = None  # of the rows that a launcher has written to it
        self._load, self._renew_at = load, 0.0
        self.follower, self.shards = self._loaded(source)

    def suits(self, demand: Demand) -> bool:
        if self.lineage != demand.lineage or self.history not in (None, demand.history):
            return False
        return demand.follows or self.follower.oldest.number <= demand.version

    def catch_up(self, version: int) -> None:
        if version > self.follower.newest.number:
            with self.gate.updating:
                if version > self.follower.newest.number:
                    self.follower.read(version)

    def follow(self, needed: float, mapped: bool) -> None:
        """Reads new changes, and gives up the versions before the one that is `needed`."""
        with self.gate.updating:
            follower = self.follower
            if self.follows:
                follower.read()
            oldest = int(min(needed, follower.newest.number))
            if follower.size_bytes > STEPS_BYTES:  # a launcher that lags so far must catch up
                oldest = max(oldest, (follower.oldest.number + follower.newest.number + 1) // 2)
            if follower.version.number < oldest:
                with self.gate.alone():
                    follower.move(oldest)
            follower.forget(oldest)
            version = follower.renewal(mapped) if self.follows else None
        if version is not None and monotonic() > self._renew_at:
            self._renew(version)

    def _renew(self, version: int) -> None:
        old = self.follower
        assert old.checkpoint is not None
        try:
            follower, shards = self._loaded(old.checkpoint.reopened(version))
        except ShardplanError as error:
            _LOG.warning("cannot take up the compacted checkpoint: %s", error)
            self._renew_at = monotonic() + _RENEW_AGAIN_S
            return
        follower.read()
        with self.gate.alone():
            self.follower, self.shards = follower, shards
        old.close()

    def _loaded(self, source: WeightSource) -> tuple[Follower, Shards]:
        try:
            rank = self._load(source)
        except BaseException:
            source.close()
            raise
        return Follower(
            source if isinstance(source, Checkpoint) else None, {rank.layout.place: rank}
        ), Shards(rank)


@dataclass(eq=False)
class Lease:
    """One launcher's use of what is loaded. `version` is the last that it asked for."""

    loaded: Loaded
    launcher: str
    history: str
    version: int
    link: Link | None = None


class Inventory:
    """Loads a checkpoint when a launcher asks for it, and drops it when none uses it any more."""

    def __init__(
        self, opener: Opener, load: Callable[[WeightSource], LocalRank], mapped: bool
    ) -> None:
        self._open, self._load, self._mapped = opener, load, mapped
        self._lock, self._loading = Lock(), Lock()
        self.loaded: list[Loaded] = []  # the newest last
        self.leases: list[Lease] = []

    def load_newest(self) -> None:
        self.loaded = [Loaded(self._open(None, None), self._load)]

    def check(self, demand: Demand) -> None:
        """Refuses a demand that the folder cannot meet. It loads nothing."""
        if not any(loaded.suits(demand) for loaded in self.loaded):
            self._source(demand).close()

    def lease(self, demand: Demand) -> Lease:
        """It may take as long as a load."""
        if (lease := self._lease(demand)) is None:
            with self._loading:
                lease = self._lease(demand) or self._load_for(demand)
        lease.loaded.catch_up(demand.version)
        with lease.loaded.gate.updating:
            version = lease.loaded.follower.version_at(demand.version)
        if version is not None and version.digest != demand.digest:
            self.release(lease)
            what = f"at version {demand.version} the changes"
            raise RefusedError(refusal(what, version.digest, demand.digest))
        return lease

    def release(self, lease: Lease) -> None:
        with self._lock:
            self.leases = [other for other in self.leases if other is not lease]

    def follow(self) -> None:
        with self._lock:
            # With no launcher, the last one is kept for the next.
            self._drop_unused(but=None if self.leases or not self.loaded else self.loaded[-1])
        for loaded in self.loaded:
            versions = [lease.version for lease in self.leases if lease.loaded is loaded]
            stays = loaded.follower.version.number if not loaded.follows else float("inf")
            loaded.follow(min(versions, default=stays), self._mapped)

    def _lease(self, demand: Demand, new: Loaded | None = None) -> Lease | None:
        with self._lock:
            self.loaded = self.loaded if new is None else [*self.loaded, new]
            if not (suitable := [loaded for loaded in self.loaded if loaded.suits(demand)]):
                return None
            loaded = max(suitable, key=lambda x: x.history is not None)
            loaded.follows = demand.follows
            history = loaded.history or uuid.uuid4().hex
            lease = Lease(loaded, demand.launcher, history, demand.version)
            self.leases = [*self.leases, lease]
            return lease

    def _load_for(self, demand: Demand) -> Lease:
        source = self._source(demand)
        if any(x.history and x.lineage == demand.lineage for x in self.loaded):
            _LOG.warning("setting rows that were updated earlier back to the checkpoint's")
        with self._lock:
            self._drop_unused(but=None)
        try:
            lease = self._lease(demand, Loaded(source, self._load))
        except ShardplanError as error:
            raise RefusedError(f"refused at the handshake: {error}") from None
        assert lease is not None
        return lease

    def _source(self, demand: Demand) -> WeightSource:
        try:
            source = self._open(demand.lineage, None if demand.follows else demand.version)
        except NotInFolderError as error:
            if error.lineage == demand.lineage:
                raise RefusedError(f"refused at the handshake: {error}") from None
            raise RefusedError(refusal("weights", error.lineage, demand.lineage)) from None
        except ShardplanError as error:
            raise RefusedError(f"refused at the handshake: {error}") from None
        if source.lineage != demand.lineage:
            with closing(source):
                raise RefusedError(refusal("weights", str(source.lineage), demand.lineage))
        return source

    def _drop_unused(self, but: Loaded | None) -> None:
        used = [but, *(lease.loaded for lease in self.leases)]
        for loaded in self.loaded:
            if loaded not in used:
                with loaded.gate.updating:
                    loaded.follower.close()
        self.loaded = [loaded for loaded in self.loaded if loaded in used]
