"""Which rows `update_rows` has written to a remote rank, and which of those its worker lacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from threading import Lock

import numpy as np

from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import RankLayout, StoredShard
from shardplan_torch._ranks.protocol import RowWrite


class MissedRows:
    """It takes two bits a row, and none of their data."""

    def __init__(self, layout: RankLayout) -> None:
        self.behind = 0  # the rows missed, as counted between writes. Lookups read it with no lock
        self._layout = layout
        self._lock = Lock()  # keeps a new worker from being adopted during a write
        self._updated = _RowSet(layout)  # rows that are no longer the checkpoint's
        self._missed = _RowSet(layout)  # rows whose last write the worker may not have

    def reason(self) -> str:
        rows = "1 row" if self.behind == 1 else f"{self.behind:,} rows"
        return (
            f"its worker missed updates of {rows}. Replay workers(model).missed_rows() with "
            "update_rows, or call workers(model).accept_loss(). Rows from publish_rows last"
        )

    @contextmanager
    def adopting(self, has_rows: bool) -> Iterator[None]:
        """Around showing a new worker's link. Unless it `has_rows`, it has the checkpoint's."""
        with self._lock:
            if not has_rows:
                self._missed = self._updated.copy()
                self.behind = self._missed.count
            yield

    @contextmanager
    def writing(self, writes: Sequence[RowWrite]) -> Iterator[Callable[[int, Array], None]]:
        """The rows count as missed until the function that this gives is told that they arrived."""
        with self._lock:
            for shard, rows, _ in writes:
                self._updated.add(shard, rows.numpy())
                self._missed.add(shard, rows.numpy())
            try:
                yield self._missed.remove
            finally:
                self.behind = self._missed.count

    def ids(self) -> list[tuple[StoredShard, Array]]:
        with self._lock:
            return list(self._missed.ids())

    def mark_restored(self, module: str, table: str, ids: Array) -> None:
        """These rows are the checkpoint's again, so a new worker will not have missed them."""
        with self._lock:
            for stored in self._layout.shards:
                if (stored.shard.module, stored.table.name) == (module, table):
                    rows = ids - stored.shard.offsets[0]
                    held = (rows >= 0) & (rows < stored.shard.sizes[0])
                    self._updated.remove(stored.index, rows[held])


class _RowSet:
    """A set of rows of one rank's shards, as bitmaps. The rows of one call must be distinct."""

    def __init__(self, layout: RankLayout) -> None:
        self.count = 0
        self._layout = layout
        self._bits: dict[int, Array] = {}

    def add(self, shard: int, rows: Array) -> None:
        if shard not in self._bits:
            height = self._layout.shards[shard].shard.sizes[0]
            self._bits[shard] = np.zeros(height // 8 + 1, np.uint8)
        self.count += self._flip(shard, rows, held=False)

    def remove(self, shard: int, rows: Array) -> None:
        if shard in self._bits:
            self.count -= self._flip(shard, rows, held=True)

    def copy(self) -> "_RowSet":
        other = _RowSet(self._layout)
        other.count, other._bits = self.count, deepcopy(self._bits)
        return other

    def ids(self) -> Iterator[tuple[StoredShard, Array]]:
        """Each shard that has some, and their ids in its table."""
        for shard, bits in self._bits.items():
            if len(used := np.flatnonzero(bits)):
                byte, bit = np.unpackbits(bits[used, None], axis=1, bitorder="little").nonzero()
                stored = self._layout.shards[shard]
                yield stored, used[byte] * 8 + bit + stored.shard.offsets[0]

    def _flip(self, shard: int, rows: Array, held: bool) -> int:
        bits, where, masks = self._bits[shard], rows >> 3, (1 << (rows & 7)).astype(np.uint8)
        chosen = (bits[where] & masks).astype(bool) == held
        np.bitwise_xor.at(bits, where[chosen], masks[chosen])
        return int(chosen.sum())
