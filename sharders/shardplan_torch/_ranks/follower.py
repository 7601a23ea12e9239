"""Takes the shards of this process from one version of a checkpoint to another.

A launcher names its version in every request, and the worker answers at exactly that version, so
a lookup never mixes two. Launchers follow the folder each at their own pace. So a worker must also
step back, and keeps recent changes for that: a step swaps a change's rows with those in the shards.
"""

import logging
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from time import monotonic

from shardplan import ShardplanError, WeightsError
from shardplan._schema import RankId
from shardplan_torch._layout import StoredShard
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._ranks.protocol import RowWrite
from shardplan_torch._ranks.writes import writes_for
from shardplan_torch._store.changes import Change
from shardplan_torch._store.checkpoint import Checkpoint, NotInFolderError, newest_file
from shardplan_torch._store.file_format import UNVERSIONED, Version, file_in

#: How often a follower looks at the folder.
POLL_S = 0.02
#: How long it waits after failing to take up a compaction.
RENEW_AGAIN_S = 10.0
#: The most that the changes in memory may take, beyond the last one read.
STEPS_BYTES = 256 << 20

_LOG = logging.getLogger("shardplan.follow")
_LISTING_S = 1.0
_BYTES_PER_STEP = 2048  # of Python's objects


@dataclass
class _Step:
    """A change's writes, or once it has been applied, the writes that undo it."""

    version: Version
    writes: dict[RankId, list[RowWrite]]
    size_bytes: int


class Follower:
    """Local ranks, the `version` that they hold, and the changes around it that are in memory.

    It takes `checkpoint` over; with none, there is nothing to follow. The caller keeps its methods
    apart, and `move` apart from lookups.
    """

    def __init__(self, checkpoint: Checkpoint | None, ranks: Mapping[RankId, LocalRank]) -> None:
        self.checkpoint, self.ranks = checkpoint, ranks
        #: Raises for a change that the model cannot take.
        self.check: Callable[[Change, Checkpoint], None] = lambda *_: None
        self.version = checkpoint.version if checkpoint else UNVERSIONED
        self.oldest = self.newest = self.version  # the versions that it can move to
        self.published = self.version.number  # the last one that the folder is known to have
        self.fault: str | None = None  # why `newest` is not that one
        self.has_diverged = False  # the folder no longer has `newest`
        self.size_bytes = 0
        self._steps: deque[_Step] = deque()
        self._compacted: Checkpoint | None = None
        self._files_seen: object = None
        self._is_superseded = False  # the folder has another lineage, or its name another folder
        self._listed = monotonic()
        self._cut_for(())

    @property
    def is_replaced(self) -> bool:
        """Whether the folder has other rows now, which only a new load can take."""
        return self._is_superseded or self.has_diverged

    def read(self, last: int | None = None) -> None:
        """Takes in the changes after `newest`, up to `last`. An error becomes its `fault`."""
        if (checkpoint := self.checkpoint) is None:
            return
        fault, before = None, self.newest
        try:
            if last is None and monotonic() > self._listed + _LISTING_S:
                self.published, self._listed = checkpoint.newest(), monotonic()
                folded = self._compacted and self._compacted.version.number >= before.number
                self.has_diverged = not (
                    self._is_superseded or folded or checkpoint.still_has(before)
                )
            if self.has_diverged:
                raise WeightsError(
                    f"{checkpoint.folder} no longer has version {before.number} as it was read. "
                    "Restore it, or take what is there now with reload(model, weights=folder)"
                )
            # A change that is missing shows only by those after it.
            known = self.published if self.published > before.number else None
            changes = checkpoint.changes_after(before, known)
            while self.size_bytes <= STEPS_BYTES and (change := next(changes, None)):
                self._add(change, checkpoint)
                if self.newest.number == last:
                    break
        except ShardplanError as error:
            fault = str(error)
            self.published = max(self.published, self.newest.number + 1)
        if self.newest != before:
            self.published, self._listed = max(self.published, self.newest.number), monotonic()
        if fault and fault != self.fault:
            _LOG.warning("behind, and staying at version %d: %s", self.newest.number, fault)
        self.fault = fault

    def version_at(self, number: int) -> Version | None:
        if not self.oldest.number <= number <= self.newest.number:
            return None
        steps = number - self.oldest.number
        return self._steps[steps - 1].version if steps else self.oldest

    def move(self, number: int) -> None:
        """Puts the rows of a version from `oldest` to `newest` in the shards."""
        first, here = self.oldest.number + 1, self.version.number
        for each in range(here + 1, number + 1) if number > here else range(here, number, -1):
            step = self._steps[each - first]
            # Shards may share memory, so all are read before any is written.
            undoing = {p: self.ranks[p].undoing(writes) for p, writes in step.writes.items()}
            for place, writes in step.writes.items():
                self.ranks[place].write_rows(writes)
            step.writes = undoing
        version = self.version_at(number)
        assert version is not None
        self.version = version

    def forget(self, number: int) -> None:
        """Gives up the versions before this one, or before the one that the shards hold."""
        while self.oldest.number < min(number, self.version.number):
            step = self._steps.popleft()
            self.oldest, self.size_bytes = step.version, self.size_bytes - step.size_bytes

    def catch_up_with(self, other: "Follower") -> None:
        """Moves to the version of a follower that has taken the shards which they share there."""
        self._cut_for(other.ranks.values())
        while self.version.number < other.version.number:
            self.read(other.version.number)
            if self.newest == self.version:
                raise WeightsError(self.fault or f"change {self.version.number + 1} is gone")
            self.move(self.newest.number)
            self.forget(self.newest.number)
        self._cut_for(())

    def renewal(self, mapped: bool) -> int | None:
        """Looks for a compaction. Gives the version at which to load the shards anew from it: to
        get past a change that cannot be read, or to give back the private pages of a mapping."""
        self._look_at_file()
        if self.checkpoint is None or self._compacted is None:
            return None
        start = self._compacted.version.number
        if self.newest.number < start:
            self.published = max(self.published, start)
            return start if self.fault else None
        if self.oldest.number < start:
            return None
        if mapped:
            return self.oldest.number
        self.checkpoint.close()  # which lets the folder drop the old file and its changes
        self.checkpoint, self._compacted = self._compacted, None
        return None

    def close(self) -> None:
        for checkpoint in (self.checkpoint, self._compacted):
            if checkpoint is not None:
                checkpoint.close()

    def _cut_for(self, shared: Iterable[LocalRank]) -> None:
        """Chooses the shards that changes are cut for: all but those that these ranks have too."""
        others = {id(rows) for rank in shared for rows in rank.shards}
        self._shards: dict[tuple[str, str], list[tuple[LocalRank, StoredShard]]] = defaultdict(list)
        for rank in self.ranks.values():
            for stored, rows in zip(rank.layout.shards, rank.shards, strict=True):
                if id(rows) not in others:
                    self._shards[stored.shard.module, stored.table.name].append((rank, stored))

    def _add(self, change: Change, checkpoint: Checkpoint) -> None:
        self.published = max(self.published, change.version.number)
        try:
            self.check(change, checkpoint)
            shards, writes = self._shards.get((change.module, change.table)), {}
            if shards:
                rows = checkpoint.rows_of(change, shards[0][1].table)
                cut = writes_for(
                    shards, checkpoint.order(change.module, change.table), change.ids, rows
                )
                writes = {rank.layout.place: own for rank, own in cut.items()}
        except ShardplanError as error:
            raise WeightsError(
                f"change {change.version.number} cannot be applied: {error}. Publish a row that "
                "can be, and run `shardplan compact`"
            ) from None
        size = sum(w.rows.nbytes + w.data.nbytes for each in writes.values() for w in each)
        self._steps.append(_Step(change.version, writes, size + _BYTES_PER_STEP))
        self.newest, self.size_bytes = change.version, self.size_bytes + size + _BYTES_PER_STEP

    def _look_at_file(self) -> None:
        if (checkpoint := self.checkpoint) is None:
            return
        path, named = file_in(checkpoint.folder), file_in(checkpoint.named_folder)
        with suppress(OSError, WeightsError):  # it is tried again
            seen = [(status.st_ino, status.st_mtime_ns) for status in map(os.stat, {path, named})]
            if seen == self._files_seen:
                return
            was_superseded = self._is_superseded
            self._is_superseded = not checkpoint.is_current_in(named.parent)
            if self._is_superseded and not was_superseded:
                _LOG.warning("%s has a new checkpoint, to which reload() switches", named.parent)
            with (
                suppress(NotInFolderError),
                closing(newest_file(path, checkpoint.lineage)) as file,
            ):
                if not os.path.sameopenfile(file.descriptor, checkpoint.file.descriptor):
                    self._compacted = checkpoint.reopened(file.version.number)
            self._files_seen = seen
