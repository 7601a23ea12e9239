"""Cuts a table's new rows into writes for the shards that hold them."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import torch

from shardplan import BatchError
from shardplan_torch._layout import StoredShard
from shardplan_torch._ranks.protocol import Rank, RowWrite
from shardplan_torch._transfer import HOST
from shardplan_torch._weights.quantize import copy_columns, cuda_fault

AnyRank = TypeVar("AnyRank", bound=Rank)


def writes_for(
    shards: Iterable[tuple[AnyRank, StoredShard]], ids: torch.Tensor, rows: torch.Tensor
) -> dict[AnyRank, list[RowWrite]]:
    """Whole rows at distinct, rising ids, for each of these shards of their table."""
    writes: dict[AnyRank, list[RowWrite]] = {}
    for rank, stored in shards:
        (top, left), (height, width), table = stored.shard.offsets, stored.shard.sizes, stored.table
        first, last = np.searchsorted(ids.numpy(), [top, top + height]).tolist()
        if first < last:
            on_cuda = rank.layout.compute_device == "cuda"
            if on_cuda and (fault := cuda_fault(rows[first:last], table.data_type)):
                raise BatchError(
                    f"the new row for id {int(ids[first + fault[0]])} of table {table.name!r} "
                    f"of module {stored.shard.module!r} {fault[1]}"
                )
            data = torch.empty(last - first, stored.row_bytes, dtype=torch.uint8, device=HOST)
            copy_columns(rows[first:last], table.data_type, left, width, data)
            writes.setdefault(rank, []).append(RowWrite(stored.index, ids[first:last] - top, data))
    return writes
