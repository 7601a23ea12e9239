"""The modules that stand in for torch's `nn.Embedding` and `nn.EmbeddingBag`."""

from collections.abc import Callable
from threading import RLock
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from shardplan import BatchError, ModelError
from shardplan._schema import format_bytes
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._lookup.features import RawBatch
from shardplan_torch._modules.collections import ShardedCollection, is_eager, is_traced
from shardplan_torch._modules.float_rows import FloatRows
from shardplan_torch._modules.host import Host
from shardplan_torch._torchrec.plain import bags_of, sequences_of

_ALWAYS_AFFORDED_BYTES = 64 << 20
_making = RLock()


class _OneTable(ShardedCollection):
    """The base of the sharded plain embeddings, which take and give tensors. With
    `output="sharded"` it gives one `Sharded`."""

    def __init__(self, host: Host, path: str, source: Any) -> None:
        super().__init__(host, path, source)
        self.embedding_dim: int = source.embedding_dim
        self.padding_idx: int | None = source.padding_idx
        (self._key,) = self.engine.outputs.keys
        self._gathered = not self.engine.sharded_layouts
        self._weight: Tensor | None = None
        self._cast: torch.dtype | None = None  # the type that `.to()` or `.half()` asked for

    @property
    def num_embeddings(self) -> int:
        return self.spec.tables[0].num_embeddings

    def __getattr__(self, name: str) -> Any:
        """Makes `weight` when it is first read. It is no buffer, and so in no state dict."""
        if name != "weight":
            return super().__getattr__(name)
        if torch.compiler.is_exporting():
            raise _no_weight(self, "an export would keep those rows whatever is published later")
        _make_weight(self)
        return self._weight

    def output_dtype(self) -> torch.dtype:
        return self._cast or self.engine.dtype

    def take_up(self, before: Engine) -> None:
        super().take_up(before)
        self._forget_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows a cast such as `.half()`. The shards stay as they are. The outputs take the type
        that its weight would have."""
        if (dtype := fn(torch.empty(0, dtype=self.output_dtype())).dtype) != self.output_dtype():
            self._cast = dtype
            self._forget_weight()
        return self

    def _forget_weight(self) -> None:
        self.host.float_rows.pop(self.spec.path, None)
        self._weight = None

    def _rows(self, values: Tensor, lengths: Tensor, weights: Tensor | None = None) -> Any:
        answer, _ = self._answer(RawBatch([self._key], values, lengths, weights))
        if not self._gathered:
            return answer[self._key] if self._cast is None else answer[self._key]._as(self._cast)
        rows = (answer if self.spec.pooled else answer[self._key]).values()
        return rows if self._cast is None else rows.to(self._cast)


def _embedding(engine: Engine, input: Tensor) -> Tensor | None:
    return engine.one_call.embedding(input) if engine.one_call else None


def _bag(engine: Engine, given: tuple[Any, ...]) -> Tensor | None:
    return engine.one_call.bag(*given) if engine.one_call and not engine.steps.all else None


class _NoWeightError(ModelError, AttributeError):
    """The plan leaves no room for a float `weight`. To `hasattr`, it is not there."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _make_weight(module: _OneTable) -> None:
    host, path, dtype = module.host, module.spec.path, module.output_dtype()
    if module._weight is not None:
        return
    with host.gate.lookups.enter(), _making:
        if path not in host.float_rows:
            if not module.engine.rows.is_local(module.spec.tables[0].name):
                raise _no_weight(module, "its rows are in workers")
            size = module.num_embeddings * module.embedding_dim * dtype.itemsize
            if size > max(room := host.room_bytes(path), _ALWAYS_AFFORDED_BYTES):
                needed, left = format_bytes(size), format_bytes(max(room, 0))
                raise _no_weight(module, f"that takes {needed}, and the plan leaves {left}")
            host.float_rows[path] = FloatRows(module.engine, dtype)
        module._weight = host.float_rows[path].values


def _no_weight(module: _OneTable, problem: str) -> ModelError:
    return _NoWeightError(
        f"the model reads the `weight` of sharded module {module.spec.path!r}, as floats, but "
        f"{problem}. Leave that module out of `paths`, in describe() and save_weights(), and it "
        "stays a dense layer"
    )


class ShardedEmbedding(_OneTable):
    """The sharded form of `nn.Embedding`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module. Where nothing is hooked or traced, it skips torch's own `__call__`,
        which takes a fifth of a call."""
        own = self.__dict__
        if (
            is_eager()
            and len(args) == 1
            and not (
                kwargs
                or own["_forward_pre_hooks"]
                or own["_forward_hooks"]
                or _global_forward_pre_hooks
                or _global_forward_hooks
                or "forward" in own
            )
        ):
            out = own["host"].look_up(_embedding, own["_path"], args[0])
            if out is not None:
                return out if own["_cast"] is None else out.to(own["_cast"])
        return super().__call__(*args, **kwargs)

    def forward(self, input: Tensor) -> Any:
        if is_eager() and (out := self.host.look_up(_embedding, self._path, input)) is not None:
            return out if self._cast is None else out.to(self._cast)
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
        if is_eager():
            given = input, offsets, per_sample_weights, self.include_last_offset
            if (out := self.host.look_up(_bag, self._path, given)) is not None:
                return out if self._cast is None else out.to(self._cast)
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
