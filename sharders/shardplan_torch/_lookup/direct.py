"""The direct lookup: tables that are wholly on this process's cpu groups, read with no routing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from shardplan._schema import DataType, RankId
from shardplan_torch._fused.fused_pass import FusedPass
from shardplan_torch._fused.row_order import Orders
from shardplan_torch._fused.slots import Array, Bags, Slot
from shardplan_torch._layout import KernelLayout
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._ranks.memory import ShardRows
from shardplan_torch._transfer import HOST


class DirectLookup:
    """One fused pass over these kernels' shards, whichever ranks they are on.

    A bag is added up in the order of its ids, across shards, so it has the unsharded module's bits.
    """

    def __init__(
        self,
        kernels: Sequence[KernelLayout],
        memory: Mapping[RankId, Sequence[ShardRows]],
        outputs: Outputs,
        orders: Orders,
        clamp: bool,
        threads: int,
    ) -> None:
        ranges = defaultdict(list)
        for kernel in kernels:
            if kernel.copies and kernel.place != kernel.copies[0]:
                continue  # one copy is enough, and leaves more of the cache to the other tables
            for piece in outputs.pieces(kernel):
                for stored in piece.shards:
                    held = memory[kernel.place][stored.index]
                    where = piece.output, piece.first_column, piece.columns, held.skipped_columns
                    ranges[where].append(held.as_range(stored.shard.offsets[0]))
        slots: dict[DataType, list[Slot]] = defaultdict(list)
        for (output, first_column, columns, skipped), own in sorted(ranges.items()):
            table = outputs.all[output].table
            mean = outputs.module.pooled and table.pooling == "MEAN"
            slot = Slot(output, first_column, columns, own, mean, skipped, orders.get(table.name))
            slots[table.data_type].append(slot)
        self.fused = FusedPass(outputs.module, slots, (memory, orders), clamp, threads)
        self._width = outputs.widths[0]
        #: The outputs that it makes, in rising order.
        self.outputs = np.unique([output for output, *_ in ranges])

    def bags(self, batch: Bags, first_columns: Array, out: torch.Tensor) -> int:
        """Writes each output's columns of `out`, and gives the number of bad ids."""
        return self.fused(batch, first_columns, out)

    def sequences(self, batch: Bags, counts: Array, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
        """Looks up sequences, and gives the outputs' rows, one below the other, and the number of
        bad ids. `counts` has the rows of each output, and zero for those that it does not make."""
        ends = counts.cumsum()
        out = torch.empty(ends.item(-1), self._width, dtype=dtype, device=HOST)
        return out, self.fused(batch, (ends - counts) * self._width, out)
