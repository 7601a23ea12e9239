"""A checkpoint's rows in place, through a memory map, so that processes share their pages."""

import mmap
import os
import shlex
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from shardplan import WeightsError
from shardplan._schema import Shard, Table
from shardplan_torch._sources.source import Advance, chunks
from shardplan_torch._store import verified
from shardplan_torch._store.cache import cached_copy
from shardplan_torch._store.folder_weights import FolderWeights
from shardplan_torch._store.pages import Pages
from shardplan_torch._store.storage import LocalFile

# Without it the system refuses a writable mapping that is larger than its memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class MappedFile:
    """A private mapping of a weights file: a write copies its page, and never reaches the file.

    Rows are verified as they are asked for, unless the file is noted as `verified`. Of a file in a
    bucket, it maps a copy of these shards in the cache.
    """

    def __init__(self, weights: FolderWeights, shards: Sequence[tuple[Table, Shard]]) -> None:
        self.file = file = weights.file
        for table, shard in shards:
            self._check(shard.module, table)
        own = file.opened
        self.local = local = own if isinstance(own, LocalFile) else cached_copy(file, shards)
        self._status = verified.settled_status(local.descriptor)
        self._is_verified = local is not own or verified.is_noted(file, self._status)
        self._verified: dict[tuple[str, str], set[tuple[int, int]]] = defaultdict(set)
        try:
            memory = mmap.mmap(local.descriptor, 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except (OSError, ValueError) as error:
            raise WeightsError(f"cannot map {local.path}: {error}") from None
        self._bytes = np.frombuffer(memory, np.uint8)
        self.pages = Pages(memory)

    def was_written_into(self) -> bool:
        """Whether another program may have changed the mapped rows, as `cp` over the file does."""
        try:
            was, now = self._status, os.fstat(self.local.descriptor)
        except OSError:  # NFS has lost the file
            return True
        if (was.st_size, was.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            return True
        if _attributes(was) != _attributes(now):  # which explains a new ctime
            self._status = now
        return self._status.st_ctime_ns != now.st_ctime_ns

    def _check(self, module_path: str, table: Table) -> None:
        stored = self.file.extent(module_path, table).table
        if stored.data_type != table.data_type:
            folder = shlex.quote(str(self.file.storage.root))
            raise WeightsError(
                f"{stored} cannot be read in place: the checkpoint has it as {stored.data_type}, "
                f"and the plan as {table.data_type}. `shardplan convert {folder} FOLDER "
                "--model PLAN` writes one that can be"
            )

    def rows(
        self, weights: FolderWeights, table: Table, shard: Shard, on_disk: bool, advance: Advance
    ) -> torch.Tensor:
        """The whole rows that a shard is a part of, with what was published."""
        extent = self.file.extent(shard.module, table)
        top, height, width = shard.offsets[0], shard.sizes[0], extent.table.row_bytes
        if not self._is_verified and (top, height) not in self._verified[shard.module, table.name]:
            for start, stop in chunks(table, top, top + height):
                advance(self.file.read(shard.module, table, start, stop).numel())
            self.count_as_verified(shard)
        first = self.file.data_start + extent.start + top * width
        rows = self._bytes[first : first + height * width].reshape(height, width)
        ids, new = weights.overlay(shard.module, table.name, range(top, top + height))
        mine = slice(*np.searchsorted(ids, [top, top + height]))
        if on_disk:
            self.pages.read_at_random(rows)
            self.pages.ask_for(rows, ids[mine] - top)
        rows[ids[mine] - top] = new[mine]
        with torch.inference_mode(False):
            return torch.from_numpy(rows)

    def count_as_verified(self, shard: Shard) -> None:
        """Notes that a shard's rows have been read from the file, which verifies them."""
        self._verified[shard.module, shard.table].add((shard.offsets[0], shard.sizes[0]))

    def finish(self) -> None:
        """Leaves a note if all of the file's rows were verified, so that the next process need not
        do that again."""
        if not self._is_verified and all(
            sum(height for _, height in self._verified[module.path, table.name])
            == table.num_embeddings
            for module, table in self.file.model.tables()
        ):
            verified.note(self.file, self._status)


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid
