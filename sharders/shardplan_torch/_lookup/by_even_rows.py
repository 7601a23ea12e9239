"""Routes bags to row-wise tables that are all cut evenly over the same ranks.

FBGEMM does that in one call, and with 32-bit ids in half the time of the general way.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from shardplan_torch._layout import INT32_ROWS, KernelLayout
from shardplan_torch._lookup.batch import Batch
from shardplan_torch._lookup.by_rows import ByRows
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.parts import Part, cut


class ByEvenRows:
    """The router for evenly cut row-wise bags. It leaves some batches to `ByRows`."""

    def __init__(self, general: ByRows, buckets: list[int | None], heights: list[int]) -> None:
        """`buckets` says which shard of every table each kernel has, if it has any."""
        self.outputs = general.outputs
        self._general = general
        self._count = sum(bucket is not None for bucket in buckets)
        self._heights = torch.tensor(heights, dtype=torch.int32, device="cpu")
        # After the shards' parts comes an empty one, for the kernels that have no shard.
        self._parts = [self._count if bucket is None else bucket for bucket in buckets]
        self._slot_bounds = [len(heights) * min(n + 1, self._count) for n in range(self._count + 1)]
        self._bucketize = torch.ops.fbgemm.block_bucketize_sparse_features.default
        self._running_sum = torch.ops.fbgemm.asynchronous_complete_cumsum.default

    @classmethod
    def of(cls, general: ByRows, kernels: Sequence[KernelLayout], outputs: Outputs) -> Self | None:
        tables = [outputs.all[output].table for output in general.outputs]
        held = [[s for b in k.stacks if b.by_rows for s in b.shards] for k in kernels]
        count = sum(map(bool, held))
        if not (count and outputs.module.pooled):
            return None
        heights = {table.name: -(-table.num_embeddings // count) for table in tables}
        buckets: list[int | None] = []
        for shards in held:
            found = {divmod(s.shard.offsets[0], heights[s.table.name]) for s in shards}
            if shards and ([s.table.name for s in shards] != list(heights) or len(found) > 1):
                return None
            bucket, beside = found.pop() if shards else (None, 0)
            if beside:
                return None
            buckets.append(bucket)
        if max(heights.values()) * count > INT32_ROWS:
            return None
        return cls(general, buckets, [heights[table.name] for table in tables])

    def route(self, batch: Batch) -> list[Part]:
        # FBGEMM would send `ZERO_ROW` to some real row, and for one sample it is no quicker.
        if batch.limits is None or batch.size <= 1:
            return self._general.route(batch)
        keys = batch.key_of[self.outputs]
        values, weights, _, _ = batch.gather(keys)
        lengths, rows, factors, _, _ = self._bucketize(
            torch.from_numpy(batch.lengths.take(keys, 0).astype(np.int32, copy=False).ravel()),
            torch.from_numpy(values.astype(np.int32, copy=False)),
            False,  # no positions in the bag
            False,  # no way back to the ids' order
            self._heights,
            self._count,
            None if weights is None else torch.from_numpy(weights),
        )
        weights = None if factors is None else factors.numpy()
        whole = rows.numpy(), weights, self._running_sum(lengths).numpy(), None
        parts = cut(whole, self._slot_bounds, batch.size)
        return [parts[index] for index in self._parts]
