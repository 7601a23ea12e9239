"""The modules that stand in for torch's `nn.Embedding` and `nn.EmbeddingBag`."""

from typing import Any

import torch
from torch import Tensor

from shardplan import BatchError
from shardplan_torch._lookup.features import RawBatch
from shardplan_torch._modules.collections import ShardedCollection, is_traced
from shardplan_torch._modules.host import Host
from shardplan_torch._torchrec.plain import bags_of, sequences_of


class _OneTable(ShardedCollection):
    """It takes and gives tensors. With `output="sharded"` it gives one `Sharded`."""

    def __init__(self, host: Host, path: str, source: Any) -> None:
        super().__init__(host, path, source)
        self.embedding_dim: int = source.embedding_dim
        self.padding_idx: int | None = source.padding_idx
        (self._key,) = self.engine.outputs.keys
        self._gathered = not self.engine.sharded_layouts

    @property
    def num_embeddings(self) -> int:
        return self.spec.tables[0].num_embeddings

    def _rows(self, values: Tensor, lengths: Tensor, weights: Tensor | None = None) -> Any:
        answer, _ = self._answer(RawBatch([self._key], values, lengths, weights))
        if not self._gathered:
            return answer[self._key]
        return (answer if self.spec.pooled else answer[self._key]).values()


class ShardedEmbedding(_OneTable):
    """The sharded form of `nn.Embedding`."""

    def forward(self, input: Tensor) -> Any:
        self._refuse_proxy(input)
        rows = self._rows(*sequences_of(input))
        if not self._gathered:
            return rows
        if is_traced():
            # To torch, the op's height is unknown. Asserting it would make an export refuse a batch
            # of one, since a size that varies is traced as 2 or more.
            rows = rows.index_select(0, torch.arange(input.numel(), device=rows.device))
        return rows.reshape(*input.shape, self.embedding_dim)


class ShardedEmbeddingBag(_OneTable):
    """The sharded form of `nn.EmbeddingBag`."""

    def __init__(self, host: Host, path: str, source: Any) -> None:
        super().__init__(host, path, source)
        self.mode: str = source.mode
        self.include_last_offset: bool = source.include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Any:
        self._refuse_proxy(input)
        values, lengths = bags_of(input, offsets, self.include_last_offset)
        # Elsewhere, such offsets show as lengths that do not add up.
        if offsets is not None and not is_traced() and offsets.is_cpu and offsets[:1].any():
            raise BatchError(f"offsets must start at 0, not at {offsets[0]}")
        if per_sample_weights is None:
            ones = torch.ones_like(values, dtype=torch.float32) if self.spec.is_weighted else None
            return self._rows(values, lengths, ones)
        if not self.spec.is_weighted:
            raise BatchError(
                f"module {self.spec.path!r} takes no per_sample_weights. They need mode='sum', "
                "and a plan in which it has `is_weighted: true`"
            )
        if per_sample_weights.shape != input.shape:
            raise BatchError(
                f"per_sample_weights have the shape {list(per_sample_weights.shape)}, and the "
                f"input has {list(input.shape)}"
            )
        return self._rows(values, lengths, per_sample_weights.reshape(-1))
