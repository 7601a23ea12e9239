"""Reads and writes a sharded module's rows, wherever the plan put them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from shardplan import RankDownError
from shardplan._schema import RankId, Table, row_bytes, scale_bias_bytes
from shardplan_torch._fused.row_order import Orders, stored_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import KernelLayout, StoredShard
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._ranks.protocol import Rank, RowWrite
from shardplan_torch._ranks.writes import writes_for


class Update(NamedTuple):
    """New rows of one table, checked and cut for its ranks. Nothing has been written yet."""

    writes: Mapping[Rank, list[RowWrite]]
    copied: bool  # each rank has the whole table


class TableRows:
    """One module's tables as whole rows. `gate` keeps updates apart from the model's lookups."""

    def __init__(
        self,
        kernels: Sequence[KernelLayout],
        ranks: Mapping[RankId, Rank],
        orders: Orders,
        gate: Gate,
    ) -> None:
        self.orders, self.gate = orders, gate
        self._shards: dict[str, list[tuple[Rank, StoredShard]]] = {}
        for kernel in kernels:
            for stored in (stored for stack in kernel.stacks for stored in stack.shards):
                self._shards.setdefault(stored.table.name, []).append((ranks[kernel.place], stored))

    def is_local(self, name: str) -> bool:
        """Whether all of a table's shards are in this process."""
        return not any(rank.remote for rank, _ in self._shards[name])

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
        return self.read_stored(name, stored_rows(self.orders.get(name), np.arange(start, stop)))

    def read_stored(self, name: str, wanted: Array) -> torch.Tensor:
        """Whole stored rows. One copy of a data-parallel table is read, from a rank that is up."""
        table = self._shards[name][0][1].table
        header = scale_bias_bytes(table.data_type)
        bytes_of = partial(row_bytes, table.data_type, compute_device="cpu")
        rows = np.empty((len(wanted), bytes_of(table.embedding_dim)), np.uint8)
        copies: dict[tuple[int, int], list[tuple[Rank, StoredShard]]] = {}
        for rank, stored in self._shards[name]:
            copies.setdefault(stored.shard.offsets, []).append((rank, stored))
        with self.gate.reading():
            for (top, left), held in copies.items():
                height, width = held[0][1].shard.sizes
                mine = np.flatnonzero((wanted >= top) & (wanted < top + height))
                if len(mine):
                    part = _read_any(held, wanted[mine] - top)
                    rows[mine, :header] = part[:, :header]
                    columns = slice(bytes_of(left), bytes_of(left + width))
                    rows[mine, columns] = part[:, header : bytes_of(width)]
        return torch.from_numpy(rows)

    def prepare(self, table: Table, ids: torch.Tensor, rows: torch.Tensor) -> Update:
        """Whole rows at distinct, rising ids, for every shard and copy that holds them."""
        shards = self._shards[table.name]
        writes = writes_for(shards, self.orders.get(table.name), ids, rows)
        copied = len({stored.shard.offsets for _, stored in shards}) < len(shards)
        # Workers are asked first, so that one which is already down leaves every rank unchanged.
        _write_all([(rank, []) for rank in writes if rank.remote], copied)
        return Update(writes, copied)

    def write(self, *updates: Update) -> None:
        """Writes updates of any of the model's tables, so that a lookup sees all or none of them.

        Call it inside `uninterrupted`.
        """
        with self.gate.alone(), ExitStack() as every:  # it goes on after one that raises
            for writes, copied in updates:
                every.callback(_write_all, writes.items(), copied)


def _read_any(copies: list[tuple[Rank, StoredShard]], rows: Array) -> Array:
    for rank, stored in copies[:-1]:
        with suppress(RankDownError):
            return _take(rank, stored, rows)
    return _take(*copies[-1], rows)


def _take(rank: Rank, stored: StoredShard, rows: Array) -> Array:
    """Some of a shard's padded rows. A worker gives only runs of rows."""
    if isinstance(rank, LocalRank):
        return rank.take_rows(stored.index, rows).numpy()
    taken, rising = np.empty((len(rows), stored.row_bytes), np.uint8), rows.argsort()
    gaps = np.flatnonzero(np.diff(rows[rising]) > 1)
    for run in np.split(rising, gaps + 1):
        taken[run] = rank.read_rows(stored.index, int(rows[run[0]]), int(rows[run[-1]]) + 1).numpy()
    return taken


def _write_all(writes: Collection[tuple[Rank, list[RowWrite]]], copied: bool) -> None:
    """Goes on past a rank that is down, which then serves no lookup until it has caught up.

    That is no error while another rank has a copy of the table.
    """
    errors = []
    for rank, mine in writes:
        try:
            rank.write_rows(mine)
        except RankDownError as error:
            errors.append(error)
    if errors and (not copied or len(errors) == len(writes)):
        raise errors[0]
