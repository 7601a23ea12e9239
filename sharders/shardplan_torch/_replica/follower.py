"""Reads a folder's log into a replica's moves, and holds the lease on what the replica needs."""

import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import chain
from time import monotonic

import numpy as np

from shardplan import BatchError, ShardplanError, WeightsError
from shardplan_torch._bucket.place import read_ahead
from shardplan_torch._replica.owner import retry_time
from shardplan_torch._replica.replica import MOVES_BYTES, Replica, VersionMove
from shardplan_torch._replica.writes import Write, writes_for
from shardplan_torch._rows.new_rows import requantized
from shardplan_torch._sources.source import Key
from shardplan_torch._store.bookmark import Bookmark
from shardplan_torch._store.catalog import Span, Version
from shardplan_torch._store.entry import ID, Part, Rows, decode_rows
from shardplan_torch._store.folder import open_log, root_of
from shardplan_torch._store.folder_weights import FolderWeights, open_version, reopened
from shardplan_torch._store.leases import Claim, Lease
from shardplan_torch._store.log import Head

#: Raises for a move that the model cannot take.
Check = Callable[[VersionMove], None]
#: A launcher that is more versions than this behind a worker gets shards of its own there.
FURTHEST_BACK = 1024
#: Among the `watched` keys, it stands for all dense tensors.
DENSE_LAYERS: Key = None, ""

_LOG = logging.getLogger("shardplan.follow")
_RETRY_S = 0.2


class ReplacedError(WeightsError):
    """The folder goes on in a way that only a `reload` can take."""


def _take_any(move: VersionMove) -> None:
    pass


class Follower:
    """Reads a folder's log into moves for one replica. It never touches the shards, so an error
    leaves them where they were. Only the replica's owner may call it. It reads the tables that the
    replica holds, and those that are `watched`."""

    def __init__(self, replica: Replica, has_workers: bool = False) -> None:
        self._replica, self._has_workers = replica, has_workers
        self.watched: Collection[Key] = ()
        self.log, self.path = self._tip.log, self._tip.path
        self.checkpoint = self._tip.checkpoint.version
        self.published = replica.version.number  # the folder's current version, when last seen
        self.fault: str | None = None  # why the replica's newest is not that one
        self.is_stopped = False  # by a fault that only a `reload` gets past
        self.has_successor = False  # a later checkpoint is current, or the path leads elsewhere
        self._is_another = False  # some other checkpoint is current
        self._is_elsewhere = False  # the path is a link that has been switched
        self._head: Head | None = None
        self._look_at = self._list_at = self._retry_at = 0.0
        self._load_at: int | None = None
        self._held_on: object = None
        self._lease = Lease(self.log.storage)
        self.hold(is_moving=False)

    @property
    def is_replaced(self) -> bool:
        return self.is_stopped or self._is_another

    @property
    def _tip(self) -> Bookmark:
        assert self._replica.newest.bookmark is not None
        return self._replica.newest.bookmark

    def read(self, check: Check = _take_any) -> None:
        """Adds the versions of its checkpoint that have come since. An error becomes `fault`."""
        start, before, fault = monotonic(), self._head, self.fault
        if start < self._look_at:
            return
        self._look_at = start + self.log.storage.poll_s
        try:
            head = self._look()
            if before is None or head.written != before.written:
                self.retry()
            if start < self._retry_at or (head is before and self._is_at_end()):
                return
            self._take_up_compaction(head)
            self._catch_up(head, check)
            self.fault, self.is_stopped = None, False
        except ShardplanError as error:
            self.fault, self.is_stopped = str(error), isinstance(error, ReplacedError)
            self._list_at, self._retry_at = 0.0, retry_time(start, error, _RETRY_S)
            if self.fault != fault:
                _LOG.warning("staying at version %d: %s", self._tip.version.number, error)

    def retry(self) -> None:
        """Ends the wait for the next look, and that after a fault."""
        self._look_at = self._retry_at = 0.0

    def hold(self, is_moving: bool) -> None:
        """Renews the claim on the replica's versions, and if it is moving, on all later ones."""
        replica, oldest = self._replica, self._replica.oldest
        assert oldest.bookmark is not None
        is_moving = is_moving and not (self.fault or replica.is_full)
        if (grounds := (oldest.bookmark, self._tip, self._head, is_moving)) == self._held_on:
            return
        self._held_on = grounds
        start, catalog = oldest.bookmark.start, self._head and self._head.catalog
        files = {self._tip.file.name, *(mapping.file.name for mapping in replica.mappings)}
        if catalog and catalog.has(oldest.version.number):
            file, start, _ = catalog.recipe(oldest.version.number)
            files.add(file.name)
        span = Span(self.checkpoint.number, start, None if is_moving else self._tip.version.number)
        self._lease.hold(
            Claim(versions=span, files=tuple(sorted(files)), has_workers=self._has_workers)
        )

    def release(self) -> None:
        self._lease.release()

    def open_for_reloading(self) -> FolderWeights | None:
        """What to load the shards anew from, if they should be: because another program has written
        into their file, to give back the private pages of a mapping after a compaction, or to get
        to a version that no move leads to."""
        replica, oldest = self._replica, self._replica.oldest.bookmark
        assert oldest is not None
        if self._load_at is not None:
            return open_version(self.log, self.path, self._load_at)
        names, catalog = {x.file.name for x in replica.mappings}, self._head and self._head.catalog
        if names and catalog and not self.is_stopped and catalog.has(oldest.version.number):
            names -= {catalog.recipe(oldest.version.number).file.name}
            return reopened(oldest) if names or self.was_written_into() else None
        return reopened(oldest) if self.was_written_into() else None

    def was_written_into(self) -> bool:
        return any(mapping.was_written_into() for mapping in self._replica.mappings)

    def rewind(self, version: Version) -> bool:
        """Gives the replica the versions from an earlier one on, if that is near enough."""
        replica, oldest = self._replica, self._replica.oldest.bookmark
        assert oldest is not None
        if not 0 < oldest.version.number - version.number <= FURTHEST_BACK:
            return False
        head = self.log.head()
        target = open_version(self.log, self.path, version.number, head)
        if target.version != version:
            return False
        back, moves = self._jump(oldest, target, replica.oldest), [VersionMove(target.after())]
        for number in chain(*self._later(head, version.number, oldest.version.number)):
            moves.append(self._move(head, moves[-1], number))
            if sum(move.size_bytes for move in moves) > MOVES_BYTES:
                return False
        if moves[-1].version != oldest.version:
            return False
        with replica.gate.alone():
            replica.prepend(back.writes, moves)
        return True

    def _look(self) -> Head:
        """Finds the log's head. Between listings, it only asks for the next entry."""
        known = self._head
        is_due = monotonic() > self._list_at
        if known and not is_due and not self.log.has_entry(known.position + 1):
            return known
        head = None if is_due else self.log.head(known)
        if head is None or known is None or head.position < known.position:
            self._list_at = monotonic() + self.log.storage.listing_s
            self.log = open_log(self.log.storage.root)
            head = self.log.head()
            self._is_elsewhere = root_of(self.path) != self.log.storage.root
        elif head is known:
            return head
        catalog, number = head.catalog, head.catalog.current.number
        is_other = number >= 0 and catalog.checkpoint_of(number).version != self.checkpoint
        if (is_other or self._is_elsewhere) and not self._is_another:
            _LOG.warning("%s has a new checkpoint", self.path)
        self._is_another = is_other or self._is_elsewhere
        self.has_successor = self._is_elsewhere or (is_other and number > self._tip.version.number)
        self._head, self.published = head, number
        return head

    def _is_at_end(self) -> bool:
        assert self._head is not None
        is_there = self._tip.version.number >= self.published or self._replica.is_full
        return self.fault is None and (
            is_there or not self._later(self._head, self._tip.version.number)
        )

    def _later(self, head: Head, number: int, last: int | None = None) -> list[range]:
        return head.catalog.versions_in(Span(self.checkpoint.number, number + 1, last))

    def _take_up_compaction(self, head: Head) -> None:
        """Notes a compaction of the replica's version. The rows stay as they are, but the older
        file and its changes need no longer be kept."""
        catalog, tip = head.catalog, self._tip
        if (
            catalog.has(tip.version.number)
            and catalog.recipe(tip.version.number).file.name != tip.file.name
        ):
            with suppress(WeightsError):
                self._replica.newest.bookmark = reopened(tip).after()

    def _catch_up(self, head: Head, check: Check) -> None:
        catalog, replica, version = head.catalog, self._replica, self._tip.version
        if all(each.version != self.checkpoint for each in catalog.checkpoints):
            if head.damage:
                raise WeightsError(head.damage)
            return
        is_rewritten = catalog.current.number == version.number and catalog.current != version
        if catalog.newest < version.number or (is_rewritten and not head.damage):
            raise self._diverged(version)
        later = self._later(head, version.number)
        try:
            for number in chain(*later):
                if replica.is_full:
                    return
                replica.add(self._move(head, replica.newest, number, check))
        except ShardplanError as error:
            # The last version may be without that change, or have its rows written over.
            if later[-1][-1] == number:
                raise
            try:
                move = self._move(head, replica.newest, later[-1][-1], check)
            except ShardplanError:
                raise error from None
            replica.add(move)
        self._load_at = None
        if head.damage:
            raise WeightsError(head.damage)

    def _move(
        self, head: Head, previous: VersionMove, number: int, check: Check = _take_any
    ) -> VersionMove:
        (entry,), before = self.log.entries(head, [range(number, number + 1)]), previous.bookmark
        assert before is not None
        if entry.base != before.version.digest:
            self._check_not_diverged(head, before.version)
            target = open_version(self.log, self.path, number, head)
            check(move := self._jump(before, target, previous, check))
            return move
        parts = [Part(*fields) for fields in entry.parts]
        rows = read_ahead(
            self.log.storage.root,
            lambda part: (part.key, decode_rows(part, self.log.content(entry, part))),
            [part for part in parts if self._is_needed(part, before)],
        )
        after = before.after(Version(number, entry.digest))
        check(move := self._cut(after, previous, rows, [part.key for part in parts]))
        return move

    def _jump(
        self,
        before: Bookmark,
        target: FolderWeights,
        previous: VersionMove,
        check: Check = _take_any,
    ) -> VersionMove:
        """The rows that either has published since they parted, as `target` has them."""
        numbers, digests = target.history().T
        common = target.last_in_common(before.history())
        if (
            common is None
            or (digests[numbers == before.version.number] != before.version.digest).any()
        ):
            raise self._diverged(before.version)
        added, undone = target.ledgers(common, self._is_wanted), {}
        try:
            if common != before.version.number:
                undone = reopened(before).ledgers(common, self._is_wanted)
        except WeightsError:  # what is to be undone can no longer be told
            self._load_at = None
            check(
                VersionMove(target.after(), adds_dense=any(module is None for module, _ in added))
            )
            self._load_at = target.version.number if previous is self._replica.newest else None
            raise
        rows = []
        for key in added.keys() | undone.keys():
            ids = np.unique(np.concatenate([x[key][:, ID] for x in (added, undone) if key in x]))
            rows.append((key, Rows(ids, target.rows_at(key, ids))))
        return self._cut(target.after(), previous, rows, added)

    def _cut(
        self,
        bookmark: Bookmark,
        previous: VersionMove,
        rows: Iterable[tuple[Key, Rows]],
        added: Collection[Key],
    ) -> VersionMove:
        writes, others = list[Write](), []
        for key, new in rows:
            if key[0] is None or key in self.watched:
                others.append((key, new))
            if not (shards := self._replica.shards.get(key)):
                continue
            first, (ids, data, _) = shards[0][1], new
            try:
                stored, quantizer = bookmark.file.tables[key].data_type, bookmark.file.quantizer
                data = requantized(ids, data, stored, first.table, quantizer)
                order = bookmark.file.order(first.shard.module, first.table.name, True)
                writes += writes_for(shards, order, ids, data)
            except BatchError as error:
                raise refusal_of(bookmark.version, error) from None
        return VersionMove(bookmark, previous, writes, others, any(key[0] is None for key in added))

    def _is_wanted(self, key: Key) -> bool:
        return (
            key in self._replica.shards
            or (key if key[0] is not None else DENSE_LAYERS) in self.watched
        )

    def _is_needed(self, part: Part, bookmark: Bookmark) -> bool:
        """Whether to read a part. A part whose ids all lie in other processes' shards is not
        read."""
        if part.key in self.watched or part.key not in self._replica.shards:
            return self._is_wanted(part.key)
        shards = [stored.shard for _, stored in self._replica.shards[part.key]]
        return bookmark.file.order(shards[0].module, part.name, True) is not None or any(
            part.reaches(range(x.offsets[0], x.offsets[0] + x.sizes[0])) for x in shards
        )

    def _check_not_diverged(self, head: Head, version: Version) -> None:
        digest = version.digest
        with suppress(WeightsError):
            digest = self.log.entries(head, [range(version.number, version.number + 1)])[0].digest
        if digest != version.digest:
            raise self._diverged(version)

    def _diverged(self, version: Version) -> ReplacedError:
        return ReplacedError(
            f"{self.log.storage.root} no longer has version {version.number} as it was read. "
            "Restore it, or save this model there, or take what is there now with "
            "reload(model, weights=folder)"
        )


def refusal_of(version: Version, error: Exception) -> WeightsError:
    return WeightsError(
        f"version {version.number} cannot be served under this plan: {error}. Publish a row that "
        "can be, or go back before it with `shardplan rollback --to VERSION`"
    )
