"""A weight source with its rows in another order, for writing a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch

from shardplan._schema import Module, Table, row_bytes
from shardplan_torch._fused.row_order import RowOrder, stored_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._sources.source import WeightSource, chunks

_IDS_AT_ONCE = 1 << 20

#: Every table's order, or None for that of its ids, by module path and name.
NewOrders = Mapping[tuple[str, str], RowOrder | None]


class Reordered(WeightSource):
    """`source`, in other orders. It is to be read table after table.

    A source gives only runs of rows. So a table's rows that move are first copied to a temporary
    file, in `folder` if given, in one pass, and then laid over the source's rows as those are read.
    """

    def __init__(self, source: WeightSource, orders: NewOrders, folder: Path | None) -> None:
        self._source, self._orders, self._folder = source, orders, folder
        self._moves: tuple[tuple[str, str], Array, Array, Array] | None = None

    def check(self, module: Module) -> None:
        self._source.check(module)

    def order(self, module_path: str, table: str, in_place: bool = True) -> RowOrder | None:
        return self._orders[module_path, table]

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        if self._moves is None or self._moves[0] != (module_path, table.name):
            self._moves = None  # so that two tables' are never held at once
            self._moves = (module_path, table.name), *self._gather(module_path, table)
        _, targets, places, copied = self._moves
        first, last = targets.searchsorted([start, stop])
        if last - first == stop - start:
            return torch.from_numpy(copied[places[first:last]])
        rows = self._source.read(module_path, table, start, stop).cpu()
        if first < last:
            rows = rows.clone()  # they may be the model's own
            rows.numpy()[targets[first:last] - start] = copied[places[first:last]]
        return rows

    def _gather(self, module_path: str, table: Table) -> tuple[Array, Array, Array]:
        """The rising stored rows that change, where each is among the copied rows, and those."""
        origins, targets = _moves(*(x.order(module_path, table.name) for x in (self._source, self)))
        width = row_bytes(table.data_type, table.embedding_dim, "cpu")
        if not len(origins):
            return targets, targets, np.empty((0, width), np.uint8)
        with TemporaryFile(dir=self._folder) as file:
            for run in chunks(table, 0, table.num_embeddings):
                if len(rows := origins[slice(*origins.searchsorted(run))]):
                    read = self._source.read(module_path, table, int(rows[0]), int(rows[-1]) + 1)
                    file.write(read.cpu().numpy()[rows - rows[0]].tobytes())
            file.flush()
            copied = np.asarray(np.memmap(file, np.uint8, "r", shape=(len(origins), width)))
        del origins
        places = targets.argsort()
        return targets[places], places, copied


def _moves(old: RowOrder | None, new: RowOrder | None) -> tuple[Array, Array]:
    """The rising rows of the old order that move, and where each goes."""
    ids = np.concatenate([np.empty(0, np.int64), *(x.moved.items()[0] for x in (old, new) if x)])
    ids.sort()
    ids = ids[np.diff(ids, prepend=-1) > 0]
    parts = []
    for part in np.array_split(ids, len(ids) // _IDS_AT_ONCE + 1):
        origins, targets = stored_rows(old, part), stored_rows(new, part)
        parts.append((origins[origins != targets], targets[origins != targets]))
    del ids, part
    origins, targets = map(np.concatenate, zip(*parts, strict=True))
    del parts
    rising = origins.argsort()
    return origins[rising], targets[rising]
