"""Cuts a table's new rows into writes for the shards that hold them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardplan import BatchError
from shardplan_torch._fused.row_order import RowOrder, rising_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import StoredShard
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._rows.quantize import copy_columns, cuda_fault


class Write(NamedTuple):
    """New contents for some distinct `rows` of `rank.layout.shards[shard]`."""

    rank: LocalRank
    shard: int
    ids: Array  # the model's own, of those rows
    rows: Array
    data: Array  # uint8, padded as the shard's rows are

    def apply(self) -> None:
        self.rank.write_rows(self.shard, self.rows, self.data)

    def undoing(self) -> "Write":
        """The write that would put back what this one replaces."""
        return self._replace(data=self.rank.take_rows(self.shard, self.rows))


def writes_for(
    shards: Sequence[tuple[LocalRank, StoredShard]], order: RowOrder | None, ids: Array, rows: Array
) -> list[Write]:
    """The writes that put whole rows, at rising ids, into each of these shards."""
    writes, (rank, stored) = [], shards[0]
    is_by_id = (stored.shard.module, stored.table.name) in rank.by_id
    places, rising = rising_rows(None if is_by_id else order, ids)
    ids, rows = ids[rising], rows[rising]
    for rank, stored in shards:
        (top, left), (height, width), table = stored.shard.offsets, stored.shard.sizes, stored.table
        first, last = places.searchsorted([top, top + height]).tolist()
        if first == last:
            continue
        data, on_cuda = rows[first:last], rank.layout.compute_device == "cuda"
        if on_cuda or width < table.embedding_dim:
            whole = torch.from_numpy(data.copy())
            if on_cuda and (fault := cuda_fault(whole, table.data_type)):
                raise BatchError(
                    f"the new row for id {ids[first + fault[0]]} of table {table.name!r} "
                    f"of module {stored.shard.module!r} {fault[1]}"
                )
            data = np.empty((last - first, stored.row_bytes), np.uint8)
            copy_columns(whole, table.data_type, left, width, torch.from_numpy(data))
        writes.append(Write(rank, stored.index, ids[first:last], places[first:last] - top, data))
    return writes
