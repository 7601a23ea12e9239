"""Reads a sharded module's rows, wherever the plan put them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from shardplan import RankDownError, WeightsError
from shardplan._schema import RankId, row_bytes, scale_bias_bytes
from shardplan_torch._fused.row_order import Orders, RowOrder, stored_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import KernelLayout, StoredShard
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._ranks.protocol import Rank


class TableRows:
    """One module's tables as whole rows. `gate` keeps writes apart from each read."""

    def __init__(
        self,
        kernels: Sequence[KernelLayout],
        ranks: Mapping[RankId, Rank],
        orders: Orders,
        gate: Gate,
    ) -> None:
        self.orders, self._gate = orders, gate
        self._inverse: tuple[str, RowOrder] | None = None
        self._shards: dict[str, list[tuple[Rank, StoredShard]]] = {}
        for kernel in kernels:
            for stored in (stored for stack in kernel.stacks for stored in stack.shards):
                self._shards.setdefault(stored.table.name, []).append((ranks[kernel.place], stored))

    def is_local(self, name: str) -> bool:
        """Whether all of a table's shards are in this process."""
        return not any(rank.remote for rank, _ in self._shards[name])

    def is_by_id(self, name: str) -> bool:
        """Whether a table that has an order is held without it."""
        rank, stored = self._shards[name][0]
        return isinstance(rank, LocalRank) and (stored.shard.module, name) in rank.by_id

    def views(self, prefix: str) -> dict[str, torch.Tensor]:
        """The padded rows of each shard in this process, by a name that says where they are."""
        views = {}
        for table, shards in self._shards.items():
            for rank, stored in shards:
                if isinstance(rank, LocalRank):
                    (group, number), (row, column) = rank.layout.place, stored.shard.offsets
                    name = f"{prefix}shards.{table}.{group}.{number}.{row}_{column}"
                    views[name] = rank.shards[stored.index].rows
        return views

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """The whole rows of a run of ids."""
        return self.read_ids(name, np.arange(start, stop))

    def read_ids(self, name: str, ids: Array) -> torch.Tensor:
        order = None if self.is_by_id(name) else self.orders.get(name)
        return self._read(name, stored_rows(order, ids))

    def read_stored(self, name: str, rows: Array) -> torch.Tensor:
        """The whole rows at these places in the table's order."""
        if not self.is_by_id(name):
            return self._read(name, rows)
        if (known := self._inverse) is None or known[0] != name:
            known = self._inverse = name, self.orders[name].inverse()
        if len(rows) and rows[-1] == self._shards[name][0][1].table.num_embeddings - 1:
            self._inverse = None  # a save has come to its end
        return self._read(name, stored_rows(known[1], rows))

    def _read(self, name: str, wanted: Array) -> torch.Tensor:
        """Reads whole stored rows. One copy of a data-parallel table is read, from a rank that is
        up."""
        table = self._shards[name][0][1].table
        header = scale_bias_bytes(table.data_type)
        bytes_of = partial(row_bytes, table.data_type, compute_device="cpu")
        rows = np.empty((len(wanted), bytes_of(table.embedding_dim)), np.uint8)
        copies: dict[tuple[int, int], list[tuple[Rank, StoredShard]]] = {}
        for rank, stored in self._shards[name]:
            copies.setdefault(stored.shard.offsets, []).append((rank, stored))
        with self._gate.lookups.enter():
            for (top, left), held in copies.items():
                height, width = held[0][1].shard.sizes
                mine = np.flatnonzero((wanted >= top) & (wanted < top + height))
                if len(mine):
                    part = _read_any(held, wanted[mine] - top)
                    rows[mine, :header] = part[:, :header]
                    columns = slice(bytes_of(left), bytes_of(left + width))
                    rows[mine, columns] = part[:, header : bytes_of(width)]
        return torch.from_numpy(rows)


def _read_any(copies: list[tuple[Rank, StoredShard]], rows: Array) -> Array:
    for rank, stored in copies[:-1]:
        with suppress(RankDownError):
            return _take(rank, stored, rows)
    return _take(*copies[-1], rows)


def _take(rank: Rank, stored: StoredShard, rows: Array) -> Array:
    taken = rank.take_rows(stored.index, rows)
    mapping = rank.shards[stored.index].mapping if isinstance(rank, LocalRank) else None
    if mapping and mapping.was_written_into():  # a save would give them good checksums
        raise WeightsError(f"another program has written into {mapping.local.path}")
    return taken
