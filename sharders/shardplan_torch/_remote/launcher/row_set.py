"""A set of updated rows. It takes a bit a row, and none of their data."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np

from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import RankLayout, StoredShard


class RowSet:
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

    def copy(self) -> "RowSet":
        other = RowSet(self._layout)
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
