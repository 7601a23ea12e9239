"""A checkpoint at one version: its weights file, and the changes published up to that version."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

import numpy as np
import torch

from shardplan import WeightsError
from shardplan._schema import Module, Table
from shardplan_torch._fused.row_order import RowOrder, rising_rows
from shardplan_torch._rows.new_rows import last_of_each, quantized_like
from shardplan_torch._rows.quantize import FLOAT_DTYPES, quantize_table
from shardplan_torch._sources.source import StateTensor, WeightSource
from shardplan_torch._store.changes import Change, change_error, digest_in, read_change
from shardplan_torch._store.file_format import Version, file_in
from shardplan_torch._store.folder import change_file, published, replaced_files
from shardplan_torch._store.weights_file import WeightsFile

_Rows = tuple[torch.Tensor, torch.Tensor]  # rising ids or stored rows, and their whole rows


class Checkpoint(WeightSource):
    """A folder written by `save_weights`. While it is open, the folder keeps what it needs.

    By default it is the folder's newest version. Another lineage, or an earlier version, can be
    opened for as long as some process holds it.
    """

    lineage: str

    def __init__(
        self, folder: str | os.PathLike[str], lineage: str | None = None, version: int | None = None
    ) -> None:
        path = file_in(folder)
        # A symbolic link may come to point elsewhere.
        self.named_folder, self.folder = path.parent.absolute(), path.parent.resolve()
        self.file = newest_file(path, lineage, version)
        self.lineage, self.version = self.file.lineage, self.file.version
        self._versions: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._last_table: tuple[tuple[str, Table], _Rows] | None = None
        self._orders: dict[tuple[str, str], RowOrder | None] = {}
        try:
            last = self.newest() if version is None else version
            for change in self.changes_after(self.version, last):
                self._versions[change.module, change.table].append(change.version.number)
                self.version = change.version
        except BaseException:
            self.close()
            raise

    def check(self, module: Module) -> None:
        for table in module.tables:
            self.file.extent(module.path, table)

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        rows = self.file.read(module_path, table, start, stop)
        if (module_path, table.name) in self._versions:
            ids, new = self.published_rows(module_path, table)
            first, last = np.searchsorted(ids.numpy(), [start, stop])
            rows.numpy()[ids.numpy()[first:last] - start] = new.numpy()[first:last]
        if (stored := self.file.extent(module_path, table).table.data_type) == table.data_type:
            return rows
        order = self.order(module_path, table.name)
        return quantize_table(rows.view(FLOAT_DTYPES[stored]), module_path, table, start, order)

    def order(self, module_path: str, table: str, in_place: bool = True) -> RowOrder | None:
        if not in_place:
            return self.file.order(module_path, table, False)
        if (module_path, table) not in self._orders:
            self._orders[module_path, table] = self.file.order(module_path, table, True)
        return self._orders[module_path, table]

    def step_state(self, module_path: str) -> dict[str, StateTensor]:
        return self.file.step_state(module_path)

    def close(self) -> None:
        self.file.close()
        self._last_table, self._orders = None, {}

    def published_rows(self, module_path: str, table: Table) -> _Rows:
        """The stored rows of a table that differ from the file's, in the file's type."""
        if (known := self._last_table) is None or known[0] != (module_path, table):
            width = self.file.extent(module_path, table).table.row_bytes
            ids, rows = np.empty(0, np.int64), np.empty((0, width), np.uint8)
            if numbers := self._versions.get((module_path, table.name)):
                change = self._merged(numbers)
                ids, rising = rising_rows(self.order(module_path, table.name), change.ids.numpy())
                rows = change.rows.numpy()[rising]
            found = torch.from_numpy(ids), torch.from_numpy(rows)
            self._last_table = known = (module_path, table), found
        return known[1]

    def newest(self) -> int:
        """The last version that has been published."""
        try:
            return max(self.file.version.number, 0, *published(self.folder, self.lineage))
        except OSError as error:
            raise WeightsError(f"cannot list {error.filename}: {error.strerror}") from None

    def changes_after(self, version: Version, last: int | None = None) -> Iterator[Change]:
        """The verified changes in order, up to `last` or for as long as there is a next one."""
        number = version.number + 1
        while last is None or number <= last:
            path = change_file(self.folder, self.lineage, number)
            if (change := read_change(path) if last is None else self._change(number)) is None:
                return
            if change.parent != version.digest:
                raise change_error(path, f"does not follow from version {version.number}")
            yield change
            version, number = change.version, number + 1

    def merged_changes(self, last: int) -> Iterator[Change]:
        """What was published after its version and up to `last`, as one change for each table."""
        numbers = defaultdict(list)
        for change in self.changes_after(self.version, last):
            numbers[change.module, change.table].append(change.version.number)
        return map(self._merged, numbers.values())

    def still_has(self, version: Version) -> bool:
        """For one that was read from it. A folder that was put back from a backup may not."""
        if version == self.file.version:
            return file_in(self.folder).exists()
        return digest_in(change_file(self.folder, self.lineage, version.number)) == version.digest

    def is_current_in(self, folder: Path) -> bool:
        """Whether it is from this folder, and no new checkpoint has been saved there since."""
        with suppress(WeightsError), closing(WeightsFile(file_in(folder))) as file:
            return folder.resolve() == self.folder and file.lineage == self.lineage
        return False

    def rows_of(self, change: Change, table: Table) -> torch.Tensor:
        """A change's rows in the plan's type."""
        stored = self.file.extent(change.module, table).table
        return quantized_like(change.ids, change.rows, stored.data_type, table)

    def reopened(self, version: int | None = None) -> Self:
        """The same lineage, from its newest weights file."""
        again = type(self)(self.folder, self.lineage, version)
        again.named_folder = self.named_folder
        return again

    def _merged(self, numbers: list[int]) -> Change:
        """The last of some changes to one table, with the newest of all their rows."""
        parts: list[_Rows] = []
        waiting = 0
        for change in map(self._change, numbers):
            parts.append((change.ids, change.rows))
            # Hot rows are published again and again, and only the last of each is kept.
            if (waiting := waiting + len(change.ids)) > len(parts[0][0]):
                parts, waiting = [_newest(parts)], 0
        ids, rows = _newest(parts)
        return change._replace(ids=ids, rows=rows)

    def _change(self, number: int) -> Change:
        path = change_file(self.folder, self.lineage, number)
        if (change := read_change(path)) is None:
            raise change_error(path, "is missing")
        return change


def newest_file(path: Path, lineage: str | None, version: int | None = None) -> WeightsFile:
    """The folder's weights file, or the newest replaced one of a lineage up to a version."""
    file = WeightsFile(path)
    if lineage in (None, file.lineage) and (version is None or file.version.number <= version):
        return file
    file.close()
    for other, its_lineage, number in sorted(replaced_files(path.parent), key=lambda x: -x[2]):
        if its_lineage == lineage and (version is None or number <= version):
            with suppress(WeightsError):  # it may just have been removed
                return WeightsFile(other)
    raise NotInFolderError(file.lineage, file.version.number)


class NotInFolderError(WeightsError):
    """A folder does not have the lineage or the version that was asked for."""

    def __init__(self, lineage: str, version: int) -> None:
        super().__init__(f"the folder now starts at version {version} of weights {lineage}")
        self.lineage = lineage


def _newest(parts: list[_Rows]) -> _Rows:
    ids, rows = (np.concatenate([x.numpy() for x in xs]) for xs in zip(*parts, strict=True))
    return last_of_each(torch.from_numpy(ids), torch.from_numpy(rows))
