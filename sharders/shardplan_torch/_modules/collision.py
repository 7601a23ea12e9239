"""The modules that stand in for TorchRec's managed collision collections."""

from typing import Any

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from shardplan_torch._modules.collections import (
    ShardedCollection,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
)
from shardplan_torch._modules.host import Host
from shardplan_torch._torchrec.internals import returns_rows


class _TakesRawIds(ShardedCollection):
    """The `forward` of the managed collision modules. It gives a pair: the lookup's answer, and the
    batch with rows for its ids, or else None."""

    def __init__(self, host: Host, path: str, source: Any) -> None:
        super().__init__(host, path, source)
        self._row_keys = self.steps.features if returns_rows(source) else []

    def forward(self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True) -> Any:
        """Looks up a batch of raw ids. The second argument changes nothing: an id that is dropped
        always shortens its bag."""
        batch = self._fields(features, with_weights=bool(self._row_keys))
        if batch.values.dtype == torch.int32:
            batch = batch._replace(values=batch.values.long())  # as rows are
        answer, remapped = self._answer(batch, bool(self._row_keys))
        if not self._row_keys:
            return answer, None
        rows, lengths, *weights = (tensor.to(batch.values.device) for tensor in remapped)
        strides = batch.strides
        if strides is not None:
            strides = strides[[batch.keys.index(key) for key in self._row_keys]]
        return answer, KeyedJaggedTensor(
            list(self._row_keys),
            rows,
            None if batch.weights is None else weights[0].to(batch.weights.dtype),
            lengths.to(batch.lengths.dtype),
            stride_per_key_per_rank=strides,
            inverse_indices=features.inverse_indices_or_none(),
        )


class ShardedManagedCollisionEmbeddingBagCollection(_TakesRawIds, ShardedEmbeddingBagCollection):
    """The sharded form of TorchRec's `ManagedCollisionEmbeddingBagCollection`."""


class ShardedManagedCollisionEmbeddingCollection(_TakesRawIds, ShardedEmbeddingCollection):
    """The sharded form of TorchRec's `ManagedCollisionEmbeddingCollection`."""
