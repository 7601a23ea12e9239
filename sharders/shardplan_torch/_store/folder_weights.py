"""One version of a folder as a weight source: a weights file, and the rows published on top."""

from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from shardplan import WeightsError
from shardplan._schema import Module, Table, row_bytes
from shardplan_torch._fused.id_map import Array
from shardplan_torch._fused.row_order import RowOrder, rising_rows
from shardplan_torch._rows.new_rows import last_of_each
from shardplan_torch._rows.quantize import FLOAT_DTYPES, quantize_table
from shardplan_torch._sources.source import Key, StateTensor, Ties, WeightSource
from shardplan_torch._store.bookmark import Bookmark
from shardplan_torch._store.catalog import Span, Version
from shardplan_torch._store.entry import ID, NO_STEP, STEP, VERSION, Entry, Part, decode_rows
from shardplan_torch._store.file_format import DENSE, LEDGER, STATE
from shardplan_torch._store.folder import open_log
from shardplan_torch._store.leases import Claim, Lease
from shardplan_torch._store.log import Head, Log
from shardplan_torch._store.weights_file import WeightsFile

NO_LINES = np.empty((0, 4), np.int64)
_MERGED_BYTES = 32 << 20  # hot rows are published again and again, and only the last of each stays


#: A part that has been read: its entry's version and step, the fields of a `Part`, and its bytes.
_Waiting = tuple[int | None, int, Sequence[Any], bytes]


class _Published(NamedTuple):
    """What entries have made of one table: a ledger by rising id, and the rows of its lines."""

    ledger: Array
    data: Array


class FolderWeights(Bookmark, WeightSource):
    """A version, from its weights file and its entries. `open_version` makes one.

    While it lives, a lease keeps those. Where none can be written, it reads its changes at once.
    """

    is_shared = True

    def __init__(self, log: Log, head: Head, number: int, path: Path) -> None:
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
        self._overlay: tuple[Key, Array, Array] | None = None
        if not self._lease.is_written:
            self._read = {key: self._published(key) for key in self._parts}

    def check(self, module: Module) -> None:
        for table in module.tables:
            self.file.extent(module.path, table)

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        rows = self.file.read(module_path, table, start, stop)
        if (module_path, table.name) in self._parts:
            ids, new = self.overlay(module_path, table.name)
            first, last = np.searchsorted(ids, [start, stop])
            rows.numpy()[ids[first:last] - start] = new[first:last]
        if (stored := self.file.extent(module_path, table).table.data_type) == table.data_type:
            return rows
        order = self.order(module_path, table.name)
        return quantize_table(rows.view(FLOAT_DTYPES[stored]), module_path, table, start, order)

    def order(self, module_path: str, table: str, in_place: bool = True) -> RowOrder | None:
        return self.file.order(module_path, table, in_place)

    def step_state(self, module_path: str) -> dict[str, StateTensor]:
        state = self.file.tensors(STATE)
        return {name: tensor for (module, name), tensor in state.items() if module == module_path}

    def dense(self) -> dict[str, StateTensor]:
        return {
            key[1]: self.file.as_dense(key, self._published(key).data) if key in self._parts else x
            for key, x in self.file.tensors(DENSE).items()
        }

    def ties(self) -> Ties:
        return self.file.ties

    def overlay(self, module_path: str, table: str) -> tuple[Array, Array]:
        """The rising stored rows of a table that differ from the file's, and their contents."""
        if (known := self._overlay) is None or known[0] != (module_path, table):
            ledger, data = self._published((module_path, table))
            rows, rising = rising_rows(self.order(module_path, table), ledger[:, ID].copy())
            self._overlay = known = (module_path, table), rows, data[rising]
        return known[1:]

    def rows_at(self, key: Key, ids: Array) -> Array:
        """The rows of some rising ids, in the checkpoint's type."""
        ledger, data = self._published(key)
        if np.isin(ids, ledger[:, ID]).all():
            return data[ledger[:, ID].searchsorted(ids)]
        if key[0] is None:
            return self.file.tensors(DENSE)[key].whole().view(-1).view(torch.uint8).numpy()[None]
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

    def _published(self, key: Key) -> _Published:
        if key in self._read:
            return self._read[key]
        merged: list[_Published] = []
        waiting: list[_Waiting] = []
        room = _MERGED_BYTES
        parts = self._parts.get(key, [])
        for entry, fields in parts[-1:] if key[0] is None else parts:
            part = Part._make(fields)
            content, step = self.log.content(entry, part), entry.step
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
    log: Log, path: Path, number: int | None = None, head: Head | None = None
) -> FolderWeights:
    """That very version, or by default the current one."""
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
        part = Part._make(fields)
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
