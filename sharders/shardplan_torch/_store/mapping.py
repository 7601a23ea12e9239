"""A checkpoint's rows in place, through a memory map, so that processes share their pages."""

import mmap
import os
import shlex
from collections import defaultdict

import numpy as np
import torch

from shardplan import WeightsError
from shardplan._schema import Shard, Table
from shardplan_torch._sources.source import Advance, chunks
from shardplan_torch._store import stamp
from shardplan_torch._store.checkpoint import Checkpoint
from shardplan_torch._store.pages import Pages

# Without it the system refuses a writable mapping that is larger than its memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class MappedCheckpoint:
    """A private mapping of the weights file: a write copies its page, and never reaches the file.

    Rows are verified as they are asked for, unless the file has a `stamp`.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._file = checkpoint, checkpoint.file
        self._state = stamp.state_of(self._file.descriptor)
        self._is_verified = stamp.has_stamp(self._file.descriptor)
        self._verified: dict[tuple[str, str], set[tuple[int, int]]] = defaultdict(set)
        try:
            memory = mmap.mmap(self._file.descriptor, 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError as error:
            raise WeightsError(f"cannot map {self._file.path}: {error.strerror}") from None
        self._bytes = np.frombuffer(memory, np.uint8)
        self.pages = Pages(memory)

    def check(self, module_path: str, table: Table) -> None:
        stored = self._file.extent(module_path, table).table
        if stored.data_type != table.data_type:
            folder = shlex.quote(os.fspath(self._file.path.parent))
            raise WeightsError(
                f"{stored} cannot be read in place: the checkpoint has it as {stored.data_type}, "
                f"and the plan as {table.data_type}. `shardplan convert {folder} FOLDER "
                "--model PLAN` writes one that can be"
            )

    def rows(self, table: Table, shard: Shard, on_disk: bool, advance: Advance) -> torch.Tensor:
        """The whole rows that a shard is a part of, with what was published."""
        extent = self._file.extent(shard.module, table)
        top, height, width = shard.offsets[0], shard.sizes[0], extent.table.row_bytes
        if not self._is_verified and (top, height) not in self._verified[shard.module, table.name]:
            for start, stop in chunks(table, top, top + height):
                advance(self._file.read(shard.module, table, start, stop).numel())
            self.count_as_verified(shard)
        first = self._file.data_start + extent.start + top * width
        rows = self._bytes[first : first + height * width].reshape(height, width)
        ids, new = (part.numpy() for part in self._checkpoint.published_rows(shard.module, table))
        mine = slice(*np.searchsorted(ids, [top, top + height]))
        if on_disk:
            self.pages.read_at_random(rows)
            self.pages.ask_for(rows, ids[mine] - top)
        rows[ids[mine] - top] = new[mine]
        with torch.inference_mode(False):
            return torch.from_numpy(rows)

    def count_as_verified(self, shard: Shard) -> None:
        """For a shard whose rows have been read from the file, which verifies them."""
        self._verified[shard.module, shard.table].add((shard.offsets[0], shard.sizes[0]))

    def finish(self) -> None:
        """If all of the file was verified, the next process need not do that again."""
        if not self._is_verified and all(
            sum(height for _, height in self._verified[module.path, table.name])
            == table.num_embeddings
            for module, table in self._file.model().tables()
        ):
            stamp.stamp(self._file.descriptor, self._state)
