"""A replica: the shards that one process holds, and the versions that it can put into them.

A launcher names its version in every request, and a worker answers at exactly that one. Launchers
follow the folder each at their own pace, so a worker must also go back, and keeps an undo for that.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardplan_torch._layout import StoredShard
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._replica.writes import Write
from shardplan_torch._sources.source import Key, WeightSource
from shardplan_torch._store.bookmark import Bookmark
from shardplan_torch._store.catalog import UNVERSIONED, Version
from shardplan_torch._store.entry import Rows

#: The most that the moves in memory may take, beyond the last one read.
MOVES_BYTES = 256 << 20
_BYTES_PER_MOVE = 2048  # of Python's objects


@dataclass(eq=False)
class VersionMove:
    """What takes the shards to a version from the one before it, read and checked."""

    bookmark: Bookmark | None  # None for weights that are in no folder
    previous: "VersionMove | None" = None
    writes: list[Write] = field(default_factory=list)
    #: Its dense tensors and state, and its rows of tables that the model also holds in another
    #: form.
    others: Sequence[tuple[Key, Rows]] = ()
    adds_dense: bool = False  # and does not only take a change of dense layers back
    undo: list[Write] | None = None  # from when it was first made

    def __post_init__(self) -> None:
        self.version = self.bookmark.version if self.bookmark else UNVERSIONED
        size = sum(write.rows.nbytes + write.data.nbytes for write in self.writes)
        self.size_bytes = 2 * size + sum(x.data.nbytes for _, x in self.others)
        self.size_bytes += _BYTES_PER_MOVE


class Replica:
    """One process's shards, and the moves between their versions. Only its owner adds and forgets
    moves. Any thread that holds the gate alone may `move`."""

    def __init__(self, ranks: Iterable[LocalRank], gate: Gate, bookmark: Bookmark | None) -> None:
        self.ranks, self.gate = list(ranks), gate
        self.shards: dict[Key, list[tuple[LocalRank, StoredShard]]] = defaultdict(list)
        for rank in self.ranks:
            for stored in rank.layout.shards:
                self.shards[stored.shard.module, stored.table.name].append((rank, stored))
        self.shards = dict(self.shards)
        self.mappings = {x.mapping for rank in self.ranks for x in rank.shards if x.mapping}
        self.oldest = self.here = self.newest = VersionMove(bookmark)
        self.size_bytes = 0
        self._moves = {self.here.version: self.here}

    @property
    def version(self) -> Version:
        """The one that the shards hold."""
        return self.here.version

    @property
    def is_full(self) -> bool:
        return self.size_bytes > MOVES_BYTES

    def has(self, version: Version) -> bool:
        return version in self._moves

    def versions_after(self, number: int) -> list[Version]:
        return [version for version in list(self._moves) if version.number > number]

    def add(self, move: VersionMove) -> None:
        self._moves[move.version] = self.newest = move
        self.size_bytes += move.size_bytes

    def way_to(self, version: Version) -> list[VersionMove]:
        """The moves to make in turn, or for an earlier version, to undo in turn."""
        target = self._moves[version]
        low, high = sorted((self.here, target), key=lambda move: move.version)
        way: list[VersionMove] = []
        while high is not low:
            way.append(high)
            assert high.previous is not None
            high = high.previous
        return way[::-1] if low is self.here else way

    def move(self, version: Version) -> None:
        """Puts a version's rows into the shards. After an error they are as they were."""
        is_back, done = version < self.version, list[list[Write]]()
        try:
            for move in self.way_to(version):
                # Shards may share memory, so all are read before any is written.
                undo = move.undo = move.undo or [write.undoing() for write in move.writes]
                done.append(move.writes if is_back else undo)
                for write in undo if is_back else move.writes:
                    write.apply()
        except BaseException:
            for writes in reversed(done):
                for write in writes:
                    write.apply()
            raise
        self.here = self._moves[version]

    def prepare(self, version: Version) -> None:
        """Reads the rows that `forget_before(version)` will replace, so that calls need not wait
        for that. It is for a launcher, which never goes back but after an error."""
        for move in self.way_to(version):
            move.undo = [write.undoing() for write in move.writes]

    def forget_before(self, version: Version) -> None:
        """Drops the moves before a version. The caller holds the gate alone."""
        if self.version < version:
            self.move(version)
        self.oldest = self._moves[version]
        self.oldest.previous, self.oldest.writes, self.oldest.undo = None, [], None
        self.oldest.others = ()
        self._keep({key: move for key, move in self._moves.items() if key >= version})

    def forget_after(self, version: Version) -> None:
        """Drops the moves after a version, which the shards must not have passed."""
        self.newest = self._moves[version]
        self._keep({key: move for key, move in self._moves.items() if key <= version})

    def prepend(self, back: list[Write], moves: list[VersionMove]) -> None:
        """Adds earlier versions: `back` takes its oldest to the first of `moves`, and those lead to
        its oldest again. The caller holds the gate alone."""
        self.move(self.oldest.version)
        first, *_, last = moves
        self.oldest.previous, self.oldest.writes = last.previous, last.writes
        self.oldest.size_bytes = last.size_bytes
        for write in back:
            write.apply()
        self.oldest = self.here = first
        self._keep({move.version: move for move in moves[:-1]} | self._moves)

    def _keep(self, moves: dict[Version, VersionMove]) -> None:
        self._moves = moves
        self.size_bytes = sum(move.size_bytes for move in moves.values() if move.previous)


def bookmark_of(source: WeightSource) -> Bookmark | None:
    return source.after() if isinstance(source, Bookmark) else None
