"""What a worker has loaded: its rank, once for each checkpoint that some launcher serves."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from threading import Lock
from time import monotonic, sleep

from shardplan import ShardplanError, WeightsError
from shardplan_torch._bucket.place import Place
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._remote.notes import LOG
from shardplan_torch._remote.wire import RefusedError, refusal
from shardplan_torch._remote.worker.shards import Shards
from shardplan_torch._replica.follower import FURTHEST_BACK, Follower
from shardplan_torch._replica.owner import Owner, retry_time
from shardplan_torch._replica.replica import Replica, bookmark_of
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.catalog import UNVERSIONED, Version
from shardplan_torch._store.folder import open_log, root_of
from shardplan_torch._store.folder_weights import FolderWeights, open_version
from shardplan_torch._store.leases import claims

_TEND_S = 0.25
_FIRST_LAUNCHERS_S = 3.0  # in which all launchers have found a new worker
_CATCH_UP_S = 2.0  # for which a request waits for a version that another replica had first
_MOST_SEEKING_S = 1.0
_LINGER_S = 3.0  # for which a launcher's version is kept after its link has ended


@dataclass(eq=False)
class Session:
    """One launcher's use of the worker. `version` is the last that it asked for."""

    launcher: int
    checkpoint: Version
    version: Version
    follows: bool
    is_served: bool = False  # its shards have been loaded
    ends_at: float = math.inf  # once its link has ended
    seeking_s: float = 0.0  # spent in going back to it from far ahead


class Loaded:
    """One replica of the worker's rank, whose owner follows the folder for its launchers."""

    def __init__(self, source: WeightSource, rank: LocalRank, inventory: "Inventory") -> None:
        self.shards, self.owner, self._inventory = Shards(rank), Owner(), inventory
        self.replica = Replica([rank], Gate(), bookmark := bookmark_of(source))
        self.follower = Follower(self.replica) if bookmark else None
        self.checkpoint = self.follower.checkpoint if self.follower else UNVERSIONED
        self.damage: str | None = None  # why its rows cannot be trusted any more
        self.is_renewed = False  # another has taken its place

    @property
    def fault(self) -> str | None:
        return self.damage or (self.follower and self.follower.fault) or None

    def follow(self) -> None:
        """Reads new changes, and gives up the versions before those that its launchers serve."""
        replica, sessions = self.replica, self._inventory.sessions_at(self)
        if self.follower is None:
            return
        if is_moving := not sessions or any(session.follows for session in sessions):
            self.follower.read()
        sessions = self._inventory.sessions_at(self)
        needed = min((session.version for session in sessions), default=replica.newest.version)
        if needed > replica.oldest.version and replica.has(needed) and self._inventory.may_forget():
            with replica.gate.alone():
                replica.forget_before(needed)
        self.follower.hold(is_moving)

    def provide(self, version: Version) -> bool:
        """Whether the replica has that version now, or may come to have it by following."""
        replica, follower, turn = self.replica, self.follower, self.owner.turn
        while not turn.acquire(timeout=_TEND_S):
            if replica.has(version):  # its owner waits for storage, and will then see the launcher
                return True
        with ExitStack() as held:
            held.callback(turn.release)
            if follower and not replica.has(version):
                follower.retry()
                follower.read()
            if replica.has(version) or follower is None:
                return replica.has(version)
            if version.number > replica.newest.version.number:
                return not (follower.is_stopped or replica.is_full)
            with suppress(ShardplanError):
                return follower.rewind(version)
        return False


class Inventory:
    """Loads what a launcher asks for, and drops what none uses any more. A request goes to the
    first of `loaded` that has its version."""

    def __init__(
        self, weights: Place | WeightSource, load: Callable[[WeightSource], LocalRank]
    ) -> None:
        self._weights, self._load, self._owner = weights, load, Owner()
        self.loaded: list[Loaded] = []
        self._sessions: dict[int, Session] = {}  # by launcher. It is replaced, and never changed
        self._lock = Lock()
        self._keeps_all_until, self._retry_at, self._said = math.inf, 0.0, ""

    def start(self) -> None:
        """Loads the folder's current version, and those that running launchers will ask for."""
        errors: list[ShardplanError] = []
        for number in self._first_versions():
            try:
                self._add(self._open_near(number))
            except ShardplanError as error:
                errors.append(error)
        if not self.loaded:
            raise errors[-1]
        for failure in errors:
            LOG.warning("one of the folder's checkpoints cannot be loaded: %s", failure)
        self._keeps_all_until = monotonic() + _FIRST_LAUNCHERS_S
        self._owner.start(self._tend, _TEND_S)

    def may_forget(self) -> bool:
        return monotonic() > self._keeps_all_until

    def find(self, version: Version) -> Loaded | None:
        return next((x for x in self.loaded if x.replica.has(version) and not x.damage), None)

    def find_soon(
        self, launcher: int, version: Version, seconds: float = _CATCH_UP_S
    ) -> Loaded | None:
        deadline = monotonic() + seconds
        while (loaded := self.find(version)) is None and monotonic() < deadline:
            session = self.session_of(launcher)
            if not (main := session and self.main_of(session.checkpoint)) or main.fault:
                break
            if main.follower:
                main.follower.retry()
            main.owner.wake()
            sleep(0.002)
        return loaded

    def main_of(self, checkpoint: Version) -> Loaded | None:
        """The replica of a checkpoint that its launchers are meant to share."""
        own = [x for x in self.loaded if x.checkpoint == checkpoint and not x.is_renewed]
        return min(own, key=lambda x: bool(x.follower and x.follower.is_stopped), default=None)

    def sessions_at(self, loaded: Loaded) -> list[Session]:
        return [session for session in self.sessions() if self.find(session.version) is loaded]

    def versions_from(self, session: Session) -> list[Version]:
        """The versions at which the worker could answer that launcher."""
        own = (x for x in self.loaded if x.checkpoint == session.checkpoint and not x.damage)
        last = session.version.number - 1
        return sorted({version for x in own for version in x.replica.versions_after(last)})

    def sessions(self) -> list[Session]:
        """The live sessions, and those that may come back after a renewal of credentials or a lost
        connection."""
        now = monotonic()
        return [session for session in self._sessions.values() if session.ends_at > now]

    def attached(self) -> list[Session]:
        return [session for session in self._sessions.values() if session.ends_at == math.inf]

    def session_of(self, launcher: int) -> Session | None:
        return self._sessions.get(launcher)

    def enter(self, session: Session) -> None:
        """Adds a session, in the place of its launcher's last."""
        with self._lock:
            self._sessions = {each.launcher: each for each in (*self.sessions(), session)}

    def leave(self, session: Session) -> None:
        session.ends_at = monotonic() + _LINGER_S * session.is_served

    def provide(self, session: Session) -> None:
        """Makes sure that a session's version is loaded. It may take as long as a load. Raises
        `RefusedError` if the folder lacks its version."""
        if not self._has_or_will_have(session):
            with self._owner.turn:
                self._provide(session)

    def _has_or_will_have(self, session: Session) -> bool:
        main = self.main_of(session.checkpoint)
        own = (x for x in (self.find(session.version), main) if x and not x.damage)
        return any(loaded.provide(session.version) for loaded in own)

    def _provide(self, session: Session) -> None:
        if not self._has_or_will_have(session):
            source = self._source_for(session)
            self._drop_unused(self.attached())
            try:
                self._add(source)
            except ShardplanError as error:
                raise RefusedError(str(error)) from None

    def _tend(self) -> None:
        if self.may_forget() and self.sessions():  # with none, the last ones are kept for the next
            self._drop_unused(self.sessions())
        elif self.may_forget():
            self._drop(self.loaded[:-1])
        if (start := monotonic()) < self._retry_at:
            return
        try:
            for loaded in [x for x in self.loaded if x.follower and not x.is_renewed]:
                self._renew(loaded)
                self._relieve(loaded)
            for session in self.attached():
                if session.is_served and self.find(session.version) is None:
                    self._provide(session)
        except (ShardplanError, RefusedError) as error:
            if str(error) != self._said:
                LOG.warning("cannot load the shards anew: %s", error)
            self._retry_at, self._said = retry_time(start, error), str(error)

    def _renew(self, old: Loaded) -> None:
        assert old.follower is not None
        try:
            with old.owner.turn:
                source = old.follower.open_for_reloading()
            if source is not None:
                self._add(source, before=old)
                old.is_renewed = True
        except ShardplanError as error:
            if old.follower.was_written_into():
                old.damage = f"another program has written into the file that is mapped: {error}"
            raise
        if source is not None and old.follower.was_written_into():
            old.damage = "another program has written into the file that is mapped"

    def _relieve(self, loaded: Loaded) -> None:
        """Gives a launcher that stays far behind a replica of its own, lest it hold others up."""
        sessions = [x for x in self.sessions_at(loaded) if x.ends_at == math.inf]
        replica = loaded.replica
        versions = sorted({session.version for session in sessions})
        is_costly = any(session.seeking_s > _MOST_SEEKING_S for session in sessions)
        if len(versions) > 1 and (
            is_costly or (replica.is_full and versions[-1] == replica.newest.version)
        ):
            last = min(sessions, key=lambda session: session.version)
            self._add(self._source_for(last))
            with loaded.owner.turn, replica.gate.alone():
                if replica.has(versions[1]):
                    replica.forget_before(versions[1])
            for session in sessions:
                session.seeking_s = 0.0

    def _add(self, source: WeightSource, before: Loaded | None = None) -> None:
        loaded = Loaded(source, self._load(source), self)
        if loaded.follower:
            loaded.follower.read()
        place = self.loaded.index(before) if before else len(self.loaded)
        self.loaded = [*self.loaded[:place], loaded, *self.loaded[place:]]
        loaded.owner.start(loaded.follow)

    def _drop_unused(self, sessions: list[Session]) -> None:
        used = [self.find(x.version) for x in sessions] + [
            self.main_of(x.checkpoint) for x in sessions
        ]
        self._drop([loaded for loaded in self.loaded if loaded not in used])

    def _drop(self, unused: list[Loaded]) -> None:
        self.loaded = [loaded for loaded in self.loaded if loaded not in unused]
        for loaded in unused:
            loaded.owner.stop()

    def _first_versions(self) -> list[int | None]:
        """The versions to load at the start. None stands for the current one, which comes last."""
        if isinstance(self._weights, WeightSource):
            return [None]
        log = open_log(root_of(self._weights))
        catalog = log.head().catalog
        chosen = [catalog.current.number] if catalog.current.number >= 0 else []
        for claim in claims(log.storage):
            if (
                claim.has_workers
                and claim.versions
                and (own := catalog.versions_in(claim.versions))
            ):
                number, checkpoint = own[-1][-1], claim.versions.checkpoint
                same = [x for x in chosen if catalog.run_of(x).checkpoint == checkpoint]
                chosen += [] if any(abs(x - number) <= FURTHEST_BACK for x in same) else [number]
        return [*(x for x in chosen if x != catalog.current.number), None]

    def _open_near(self, number: int | None) -> WeightSource:
        """Opens a version. If a change is damaged, it starts before that, and follows as far as it
        can."""
        if isinstance(self._weights, WeightSource):
            return self._weights
        log = open_log(root_of(self._weights))
        try:
            return open_version(log, self._weights, number)
        except WeightsError:
            if (catalog := log.head().catalog).current.number < 0:
                raise
            start = catalog.recipe(catalog.current.number if number is None else number).start
            return open_version(log, self._weights, start)

    def _source_for(self, session: Session) -> WeightSource:
        """The launcher's version, or if this copy of the folder lags, the last before it."""
        if isinstance(self._weights, WeightSource):
            raise RefusedError(refusal("weights", "that are made up", str(session.version)))
        number, own = session.version.number, "of no checkpoint"
        # Where the folder is a link that has been switched, a launcher may serve the one before.
        roots = [
            root_of(self._weights),
            *(x.follower.log.storage.root for x in self.loaded if x.follower),
        ]
        try:
            for log in map(open_log, dict.fromkeys(roots)):
                catalog = log.head().catalog
                if found := [x for x in catalog.checkpoints if x.version == session.checkpoint]:
                    source = open_version(
                        log, self._weights, min(number, catalog.last_of(found[0]))
                    )
                    return _unless_other(source, session.version)
                if catalog.current.number >= 0:
                    own = f"of {catalog.checkpoint_of(catalog.current.number).version}"
        except ShardplanError as error:
            raise RefusedError(str(error)) from None
        raise RefusedError(refusal("weights", own, f"of {session.checkpoint}"))


def _unless_other(source: FolderWeights, version: Version) -> FolderWeights:
    if source.version.number == version.number and source.version != version:
        raise RefusedError(refusal("the changes up to", str(source.version), str(version)))
    return source
