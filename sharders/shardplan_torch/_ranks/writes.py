"""Cuts a table's new rows into writes for the shards that hold them."""

from collections.abc import Iterable
from typing import TypeVar

import torch

from shardplan import BatchError
from shardplan_torch._fused.row_order import RowOrder, rising_rows
from shardplan_torch._layout import StoredShard
from shardplan_torch._ranks.protocol import Rank, RowWrite
from shardplan_torch._rows.quantize import copy_columns, cuda_fault
from shardplan_torch._transfer import HOST

AnyRank = TypeVar("AnyRank", bound=Rank)


def writes_for(
    shards: Iterable[tuple[AnyRank, StoredShard]],
    order: RowOrder | None,
    ids: torch.Tensor,
    rows: torch.Tensor,
) -> dict[AnyRank, list[RowWrite]]:
    """Whole rows at distinct ids, for each of these shards. With no `order`, the ids rise."""
    writes: dict[AnyRank, list[RowWrite]] = {}
    places, rising = rising_rows(order, ids.numpy())
    ids, rows = (torch.from_numpy(values.numpy()[rising]) for values in (ids, rows))
    for rank, stored in shards:
        (top, left), (height, width), table = stored.shard.offsets, stored.shard.sizes, stored.table
        first, last = places.searchsorted([top, top + height]).tolist()
        if first < last:
            on_cuda = rank.layout.compute_device == "cuda"
            if on_cuda and (fault := cuda_fault(rows[first:last], table.data_type)):
                raise BatchError(
                    f"the new row for id {int(ids[first + fault[0]])} of table {table.name!r} "
                    f"of module {stored.shard.module!r} {fault[1]}"
                )
            data = torch.empty(last - first, stored.row_bytes, dtype=torch.uint8, device=HOST)
            copy_columns(rows[first:last], table.data_type, left, width, data)
            own = torch.from_numpy(places[first:last] - top)
            writes.setdefault(rank, []).append(RowWrite(stored.index, own, data))
    return writes
