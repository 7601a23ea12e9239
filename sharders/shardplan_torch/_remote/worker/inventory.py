"""What a worker has loaded: its rank, once for each checkpoint that some launcher serves."""

import logging
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from threading import Lock
from time import monotonic

from shardplan import ShardplanError
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._ranks.follower import RENEW_AGAIN_S, STEPS_BYTES, Follower
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._remote.handshake import Demand, refusal
from shardplan_torch._remote.link import Link
from shardplan_torch._remote.wire import RefusedError
from shardplan_torch._remote.worker.shards import Shards
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.checkpoint import Checkpoint, NotInFolderError
from shardplan_torch._store.file_format import UNVERSIONED

#: Opens the worker's folder at a lineage and a version, or at its newest.
Opener = Callable[[str | None, int | None], WeightSource]

_LOG = logging.getLogger("shardplan.remote")
_FIRST_LAUNCHERS_S = 3.0  # in which all launchers have found a new worker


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
        with self.gate.updating:
            follower = self.follower
            if own := follower.version_at(demand.version):
                return own.digest == demand.digest
        return not follower.has_diverged and (
            demand.version > follower.newest.number or not demand.is_exact
        )

    def catch_up(self, version: int) -> None:
        if version > self.follower.newest.number:
            with self.gate.updating:
                if version > self.follower.newest.number:
                    self.follower.read(version)

    def follow(self, asked: list[int], mapped: bool) -> None:
        """Reads new changes, and gives up the versions before those that launchers `asked` for."""
        with self.gate.updating:
            follower = self.follower
            if self.follows:
                follower.read()
            last = follower.newest.number if self.follows else follower.version.number
            oldest = min(min(asked, default=last), follower.newest.number)
            if follower.size_bytes > STEPS_BYTES and max(asked, default=0) >= last:
                # One launcher waits for more changes, so another that lags so far must catch up.
                oldest = max(oldest, (follower.oldest.number + last + 1) // 2)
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
            self._renew_at = monotonic() + RENEW_AGAIN_S
            return
        follower.read()
        with self.gate.alone():
            follower.read()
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
        self._keeps_all_until = 0.0

    def load_first(self, still_served: Iterable[str]) -> None:
        """Loads the folder's checkpoint, and the replaced ones that launchers will ask for."""
        errors = []
        for lineage in [*still_served, None]:
            try:
                source = self._open(lineage, None)
                if any(loaded.lineage == source.lineage for loaded in self.loaded):
                    source.close()
                else:
                    self.loaded.append(Loaded(source, self._load))
            except ShardplanError as error:
                errors.append(error)
        if not self.loaded:
            raise errors[-1]
        for failure in errors:
            _LOG.warning("one of the folder's checkpoints cannot be loaded: %s", failure)
        self._keeps_all_until = monotonic() + _FIRST_LAUNCHERS_S

    def check(self, demand: Demand) -> None:
        """Refuses a demand that the folder cannot meet. It loads nothing."""
        if not any(loaded.suits(demand) for loaded in self.loaded):
            self._source(demand).close()

    def lease(self, demand: Demand) -> Lease:
        """It may take as long as a load."""
        for loaded in self.loaded:
            if loaded.lineage == demand.lineage:
                loaded.catch_up(demand.version)
        if (lease := self._lease(demand)) is None:
            with self._loading:
                lease = self._lease(demand) or self._load_for(demand)
        return lease

    def release(self, lease: Lease) -> None:
        with self._lock:
            self.leases = [other for other in self.leases if other is not lease]

    def follow(self) -> None:
        with self._lock:
            if monotonic() > self._keeps_all_until:
                # With no launcher, the last one is kept for the next.
                self._drop_unused(but=[] if self.leases else self.loaded[-1:])
        for loaded in self.loaded:
            loaded.follow([x.version for x in self.leases if x.loaded is loaded], self._mapped)

    def _lease(self, demand: Demand, new: Loaded | None = None) -> Lease | None:
        with self._lock:
            self.loaded = self.loaded if new is None else [*self.loaded, new]
            if not (suitable := [loaded for loaded in self.loaded if loaded.suits(demand)]):
                return None
            loaded = max(suitable, key=lambda x: (x.history is not None, x.follower.newest.number))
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
            self._drop_unused(but=[])
        try:
            lease = self._lease(demand, Loaded(source, self._load))
        except ShardplanError as error:
            raise RefusedError(f"refused at the handshake: {error}") from None
        if lease is None:
            raise RefusedError("refused at the handshake: its folder changed during the load")
        return lease

    def _source(self, demand: Demand) -> WeightSource:
        try:
            source = self._open_near(demand)
        except NotInFolderError as error:
            if error.lineage == demand.lineage:
                raise RefusedError(f"refused at the handshake: {error}") from None
            raise RefusedError(refusal("weights", error.lineage, demand.lineage)) from None
        except ShardplanError as error:
            raise RefusedError(f"refused at the handshake: {error}") from None
        own = source.version if isinstance(source, Checkpoint) else UNVERSIONED
        if source.lineage != demand.lineage:
            differ = "weights", str(source.lineage), demand.lineage
        elif own.number == demand.version and own.digest != demand.digest:
            differ = f"at version {own.number} the changes", own.digest, demand.digest
        else:
            return source
        source.close()
        raise RefusedError(refusal(*differ))

    def _open_near(self, demand: Demand) -> WeightSource:
        """At the launcher's version. If the folder lacks that, one of the two may yet catch up."""
        try:
            return self._open(demand.lineage, demand.version)
        except ShardplanError:
            if demand.is_exact:
                raise
        return self._open(demand.lineage, None)

    def _drop_unused(self, but: list[Loaded]) -> None:
        used = but + [lease.loaded for lease in self.leases]
        for loaded in self.loaded:
            if loaded not in used:
                with loaded.gate.updating:
                    loaded.follower.close()
        self.loaded = [loaded for loaded in self.loaded if loaded in used]
