"""One version of a folder as a weight source: a weights file, and the rows published on top."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from shardplan import WeightsError
from shardplan._schema import Table, row_bytes
from shardplan_torch._bucket.place import BucketPath, Place, read_ahead
from shardplan_torch._fused.id_map import Array
from shardplan_torch._fused.row_order import rising_rows
from shardplan_torch._rows.new_rows import last_of_each
from shardplan_torch._sources.source import Key, StateTensor
from shardplan_torch._sources.step_state import owners_in
from shardplan_torch._steps.collision import MAPS, rows_name
from shardplan_torch._store.bookmark import Bookmark
from shardplan_torch._store.catalog import Span, Version
from shardplan_torch._store.entry import (
    ID,
    NO_STEP,
    STEP,
    VERSION,
    Entry,
    Part,
    decode_rows,
    state_key,
    state_name,
)
from shardplan_torch._store.file_format import DENSE, LEDGER
from shardplan_torch._store.file_weights import FileWeights
from shardplan_torch._store.folder import open_log
from shardplan_torch._store.leases import Claim, Lease
from shardplan_torch._store.log import Head, Log
from shardplan_torch._store.weights_file import WeightsFile

NO_LINES = np.empty((0, 4), np.int64)
_ALL = range(2**63 - 1)
_MERGED_BYTES = 32 << 20  # hot rows are published again and again, and only the last of each stays


#: A part that has been read: its entry's version and step, the fields of a `Part`, and its bytes.
_Waiting = tuple[int | None, int, Sequence[Any], bytes]


class _Published(NamedTuple):
    """What entries have made of one table: a ledger by rising id, and the rows of its lines."""

    ledger: Array
    data: Array


class FolderWeights(Bookmark, FileWeights):
    """A version, from its weights file and its entries. `open_version` makes one.

    While it lives, a lease keeps those. Where none can be written in a file system, it holds its
    file open, and reads its changes at once.
    """

    is_shared = True

    def __init__(self, log: Log, head: Head, number: int, path: Place) -> None:
        stored, start, versions = head.catalog.recipe(number)
        checkpoint, self._lease = head.catalog.checkpoint_of(number), Lease(log.storage)
        span = Span(checkpoint.version.number, start, number)
        self._lease.hold(Claim(versions=span, files=(stored.name,)))
        if log.head(head).catalog_at != head.catalog_at:
            raise WeightsError("retention may have missed the lease")  # so it is opened again
        file = WeightsFile(log.storage, stored.name, stored.digest)
        file.checksums  # noqa: B018
        digest, trail = int(file.history[-1, 1]) if len(file.history) else 0, array("q")
        self._parts: dict[Key, list[tuple[Entry, Sequence[Any]]]] = {}
        for entry in log.entries(head, versions):
            if entry.base != digest:
                raise log.fault(entry.name, "does not follow from the version before it")
            trail.extend((entry.version or 0, digest := entry.digest))
            for part in entry.parts:
                self._parts.setdefault((part[0], part[1]), []).append((entry, part))
        version = Version(number, digest)
        super().__init__(log, path, checkpoint, file, start, version, trail, len(trail))
        self._read: dict[Key, _Published] = {}
        self.place, self.quantizer = log.storage.root, file.quantizer
        self._overlay: tuple[Key, range, Array, Array] | None = None
        self._state: tuple[Key, StateTensor] | None = None
        if not (self._lease.is_written or isinstance(self.place, BucketPath)):
            self._read = {key: self._published(key) for key in self._parts}

    def runs(
        self, module_path: str, table: Table, start: int, stop: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        if (module_path, table.name) in self._parts:  # before several threads need it
            self.overlay(module_path, table.name, range(start, stop))
        yield from super().runs(module_path, table, start, stop)

    def _stored_rows(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        rows = self.file.read(module_path, table, start, stop)
        if (module_path, table.name) in self._parts:
            ids, new = self.overlay(module_path, table.name, range(start, stop), or_all=True)
            first, last = np.searchsorted(ids, [start, stop])
            rows.numpy()[ids[first:last] - start] = new[first:last]
        return rows

    def dense(self) -> dict[str, StateTensor]:
        return {
            key[1]: self.file.as_tensor(key, self._published(key).data) if key in self._parts else x
            for key, x in self.file.tensors(DENSE).items()
        }

    def step_state(self, module_path: str) -> dict[str, StateTensor]:
        state = dict(super().step_state(module_path))
        for name in [x for x in state if state_key(module_path, x) in self._parts]:
            state[name] = state[name]._replace(read=partial(self._state_run, module_path, name))
            if rows := rows_name(name):
                state[rows] = state[rows]._replace(read=partial(torch.arange, device="cpu"))
        return state

    def state_rows(self, key: Key, rows: range | None = None) -> Array:
        """All rows of a dense tensor or of a `state_key`, or these rows of an id map."""
        ledger, data = self._published(key, rows or _ALL)
        name = state_name(key)
        state = super().step_state(key[0]) if name and key[0] is not None else super().dense()
        if name and name.endswith(MAPS):
            found = owners_in(state, name, rows)
        else:
            found = state[name or key[1]].whole().view(-1).view(torch.uint8).numpy()[None]
        ids = ledger[:, ID] - (rows.start if rows else 0)
        if (is_asked := (ids >= 0) & (ids < len(found))).any():
            found[ids[is_asked]] = data[is_asked]
        return found

    def overlay(
        self, module_path: str, table: str, rows: range, or_all: bool = False
    ) -> tuple[Array, Array]:
        """The rising stored rows of a table that differ from the file's, and their contents: at
        least those among `rows`. `or_all` is for a caller that will go on to ask for others."""
        key, known = (module_path, table), self._overlay
        if not (
            known and known[0] == key and rows.start in known[1] and rows.stop <= known[1].stop
        ):
            order = self.order(module_path, table)
            rows, self._overlay = _ALL if or_all or order else rows, None
            ledger, data = self._published(key, rows)
            places, rising = rising_rows(order, ledger[:, ID].copy())
            self._overlay = known = key, rows, places, data[rising]
        return known[2:]

    def rows_at(self, key: Key, ids: Array) -> Array:
        """The rows of some rising ids, in the checkpoint's type."""
        ledger, data = self._published(key)
        if np.isin(ids, ledger[:, ID]).all():
            return data[ledger[:, ID].searchsorted(ids)]
        if key[0] is None or state_name(key):
            return self.state_rows(key)[ids]
        return self.read_ids(key[0], self.file.tables[key], ids).numpy()

    def ledgers(
        self, after: int = -1, is_wanted: Callable[[Key], bool] = lambda _: True
    ) -> dict[Key, Array]:
        """For each table, a line for each row that was last published after this version. Rows that
        were folded into the file count too."""
        folded, found = self.file.tensors(LEDGER) if after < self.start else {}, {}
        later = {key for key, parts in self._parts.items() if (parts[-1][0].version or 0) > after}
        for key in sorted(later.union(folded), key=str):
            if is_wanted(key):
                old = folded[key].whole().numpy() if key in folded else NO_LINES
                lines = np.concatenate([old, self._published(key).ledger])
                _, lines = last_of_each(lines[:, ID], lines)
                found[key] = lines[lines[:, VERSION] > after]
        return {key: lines for key, lines in found.items() if len(lines)}

    def count_unfolded(self) -> int:
        """How many of its entries have rows."""
        return len({entry.position for parts in self._parts.values() for entry, _ in parts})

    def _state_run(self, module_path: str, name: str, start: int, stop: int) -> torch.Tensor:
        key = state_key(module_path, name)
        if self._state is None or self._state[0] != key:
            self._state = key, self.file.as_tensor(key, self.state_rows(key))
        return self._state[1].read(start, stop)

    def _published(self, key: Key, ids: range = _ALL) -> _Published:
        """What was published of a table: at least the rows of `ids`."""
        if key in self._read:
            return self._read[key]
        merged: list[_Published] = []
        waiting: list[_Waiting] = []
        room, parts = _MERGED_BYTES, self._parts.get(key, [])
        if key[0] is None:
            parts = parts[-1:]
        elif ids is not _ALL:
            parts = [(entry, fields) for entry, fields in parts if Part(*fields).reaches(ids)]
        contents = read_ahead(self.place, lambda x: self.log.content(x[0], Part(*x[1])), parts)
        for (entry, fields), content in zip(parts, contents, strict=True):
            step = entry.step
            waiting.append((entry.version, NO_STEP if step is None else step, fields, content))
            if (room := room - len(content)) < 0:
                merged, waiting = [_merge(merged, waiting)], []
                room = max(_MERGED_BYTES, merged[0].data.nbytes)
        if waiting:
            merged = [_merge(merged, waiting)]
        table = self.file.tables.get(key)
        width = row_bytes(table.data_type, table.embedding_dim, "cpu") if table else 0
        return merged[0] if merged else _Published(NO_LINES, np.empty((0, width), np.uint8))


def open_version(
    log: Log, path: Place, number: int | None = None, head: Head | None = None
) -> FolderWeights:
    """Opens that very version, or by default the current one."""
    head = log.head(head)
    while True:
        if number is None and head.damage:
            raise WeightsError(head.damage)
        if number is None and head.catalog.current.number < 0:
            staged = " `shardplan promote` makes a staged one current" * bool(head.catalog.runs)
            raise WeightsError(f"{log.storage.root} has no current checkpoint.{staged}")
        try:
            return FolderWeights(
                log, head, head.catalog.current.number if number is None else number, path
            )
        except WeightsError:
            before, head = head, log.head()
            if head.catalog_at == before.catalog_at:  # or else retention may have been quicker
                raise


def reopened(bookmark: Bookmark) -> FolderWeights:
    """The rows of that very version."""
    root, number = bookmark.log.storage.root, bookmark.version.number
    again = open_version(open_log(root), bookmark.path, number)
    if again.version != bookmark.version:
        raise WeightsError(f"{root} has other rows at version {number} now")
    return again


def has_landed(log: Log, version: Version) -> bool | None:
    """Whether the folder folded that version in, or another of its number. None if neither."""
    catalog = log.head().catalog
    for checkpoint in reversed(catalog.checkpoints):
        if checkpoint.version.number <= version.number <= (last := catalog.last_of(checkpoint)):
            history = open_version(log, log.storage.root, last).history()
            if len(found := history[history[:, 0] == version.number]):
                return bool(found[0, 1] == version.digest)
    return None


def _merge(merged: list[_Published], waiting: list[_Waiting]) -> _Published:
    """The last of each row. There may be 100,000 small parts, so no array is made for each."""
    ids, data, heights, carried = bytearray(), bytearray(), [], {}
    for _, _, fields, content in waiting:
        part = Part(*fields)
        if part.is_marked:
            carried[len(ids) // 8] = decode_rows(part, content).marks
        ids += content[: 8 * part.height]
        data += content[-part.height * part.row_bytes :]
        heights.append(part.height)
    lines = [(0, version, step, 0) for version, step, _, _ in waiting]
    ledger = np.array(lines, np.int64).repeat(heights, 0)
    ledger[:, ID] = np.frombuffer(ids, "<i8")
    for first, marks in carried.items():
        assert marks is not None
        ledger[first : first + len(marks), STEP:] = marks
    every = [*merged, _Published(ledger, np.frombuffer(data, np.uint8).reshape(len(ledger), -1))]
    ledger, rows = (np.concatenate(each) for each in zip(*every, strict=True))
    _, last = last_of_each(ledger[:, ID], np.arange(len(ledger)))
    return _Published(ledger[last], rows[last])
