"""The modules that stand in for TorchRec's collections, taking and giving TorchRec's types."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import repeat
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torchrec.modules.embedding_configs import DataType
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from shardplan import BatchError, ModelError
from shardplan._schema import Module
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._lookup.features import RawBatch, look_up_batch
from shardplan_torch._lookup.results import LookupResult
from shardplan_torch._modules.custom_op import TracedLookup
from shardplan_torch._modules.host import Host
from shardplan_torch._modules.ties import Tie
from shardplan_torch._steps.steps import Steps
from shardplan_torch._torchrec.internals import fields_of, jagged_tensor, lookup_of


class ShardedCollection(nn.Module):
    """An embedding collection that `shard` has replaced. Its `engine` does the lookups, after
    its `steps`.

    The shards are not buffers of the module, so `.to()` and `.half()` move and convert the rest
    of a model and leave them where the plan put them.
    """

    def __init__(self, host: Host, path: str, source: Any) -> None:
        super().__init__()
        self.host, self._path = host, path
        self.spec = host.engines[path].outputs.module
        self._keys, self._widths = self.engine.outputs.keys, self.engine.outputs.widths
        self._is_pooled = self.spec.pooled
        self.ties: dict[str, Tie] = {}  # by table name
        self.traced = TracedLookup(self)
        self.training = source.training
        self._take_hooks(source)

    @property
    def engine(self) -> Engine:
        return self.host.engines[self._path]

    @property
    def steps(self) -> Steps:
        return self.engine.steps

    @property
    def device(self) -> torch.device:
        return self.engine.device

    def output_dtype(self) -> torch.dtype:
        return self.engine.dtype

    def read_rows(self, table: str, start: int, stop: int) -> torch.Tensor:
        """The whole rows of a run of ids, as uint8 on the CPU."""
        return self.engine.rows.read(table, start, stop)

    def extra_repr(self) -> str:
        engine, tables = self.engine, len(self.spec.tables)
        return f"{tables} tables on {len(engine.ranks)} ranks, plan {engine.plan_id[:12]}"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ModelError(
            f"sharded module {self.spec.path!r} cannot be copied or pickled. Threads may share "
            "it; for another process, use save_weights() and shard(..., weights=folder)"
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise self._untraceable("torch.jit.script")

    def _untraceable(self, tool: str, cure: str = "") -> ModelError:
        return ModelError(
            f"{tool} cannot follow the ids through sharded module {self.spec.path!r}. "
            f"Use torch.compile or torch.export, or apply it to the dense layers only{cure}"
        )

    def _take_hooks(self, source: nn.Module) -> None:
        """Takes over the source's forward hooks. A hook may change the batch or the answer, so
        dropping one would change the model."""
        for key, hook in source._forward_pre_hooks.items():
            with_kwargs = key in source._forward_pre_hooks_with_kwargs
            self.register_forward_pre_hook(hook, with_kwargs=with_kwargs)
        for key, hook in source._forward_hooks.items():
            with_kwargs = key in source._forward_hooks_with_kwargs
            always = key in source._forward_hooks_always_called
            self.register_forward_hook(hook, with_kwargs=with_kwargs, always_call=always)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self.engine.rows.views(prefix))

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """Writes no table. torch lists a trainer's keys for them as unexpected."""
        views = self.engine.rows.views(prefix)
        shards = {key for key in state_dict if key.startswith(f"{prefix}shards.")}
        for key in sorted(shards):
            if not (key in views and state_dict[key].is_set_to(views[key])):
                raise ModelError(
                    f"load_state_dict() cannot write {key!r} into a sharded module. Load tables "
                    "before shard(), give it weights=folder, or use update_rows()"
                )
        others = {key: value for key, value in state_dict.items() if key not in shards}
        super()._load_from_state_dict(others, prefix, *rest)

    def run(self, batch: RawBatch, remapped: bool) -> tuple[LookupResult, list[torch.Tensor]]:
        """The lookup, and if `remapped` is set, the joined features that its steps made."""
        return self.host.look_up(look_up_batch, self._path, (batch, remapped))

    def take_up(self, before: Engine) -> None:
        """Adapts the module to a new engine. The caller holds the gate alone."""
        self.spec = self.engine.outputs.module
        # Only sharded outputs can change their form, and then compiled graphs are made anew.
        if self.engine.sharded_layouts != before.sharded_layouts:
            self.traced = TracedLookup(self)

    def _answer(self, batch: RawBatch, remapped: bool = False) -> tuple[Any, list[torch.Tensor]]:
        """`run`, with TorchRec's types for its result, and as one op where it is traced."""
        if not is_eager():
            if is_traced():
                return self.traced(self, batch, remapped)
            if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
                raise self._untraceable("torch.jit.trace")
        result, features = self.host.look_up(look_up_batch, self._path, (batch, remapped))
        if self._is_pooled and result.values:
            return KeyedTensor([*self._keys], [*self._widths], result.values[0]), features
        if result.sharded:
            return dict(zip(self._keys, result.sharded, strict=True)), features
        jagged = map(jagged_tensor, result.values, result.ids or repeat(None), result.lengths)
        return dict(zip(self._keys, jagged, strict=True)), features

    def _fields(self, features: KeyedJaggedTensor, with_weights: bool = False) -> RawBatch:
        """What the module reads of a batch. Like TorchRec's, sequences ignore inverse indices."""
        if not isinstance(features, KeyedJaggedTensor):
            self._refuse_proxy(features)
            raise BatchError(f"a batch is a KeyedJaggedTensor, not a {type(features).__name__}")
        keys, values, lengths, weights, strides, inverse = fields_of(features)
        return RawBatch(
            keys,
            values,
            lengths_of(features) if lengths is None else lengths,
            weights if with_weights or self.spec.is_weighted else None,
            strides,
            *(inverse if inverse is not None and self._is_pooled else ()),
        )

    def _refuse_proxy(self, batch: object) -> None:
        if isinstance(batch, Proxy):
            leaf = f"torchrec.fx.symbolic_trace(model, leaf_modules=[{type(self).__name__!r}])"
            raise self._untraceable("torch.fx", f", or keep it whole with {leaf}")


class ShardedEmbeddingBagCollection(ShardedCollection):
    """The sharded form of TorchRec's `EmbeddingBagCollection`, feature-processed or not."""

    def __init__(self, host: Host, path: str, source: Any) -> None:
        super().__init__(host, path, source)
        self._configs = _typed(lookup_of(source).embedding_bag_configs(), self.spec)

    def forward(self, features: KeyedJaggedTensor) -> Any:
        return self._answer(self._fields(features))[0]

    def embedding_bag_configs(self) -> list[Any]:
        return _typed(self._configs, self.spec)

    def is_weighted(self) -> bool:
        return self.spec.is_weighted


class ShardedEmbeddingCollection(ShardedCollection):
    """The sharded form of TorchRec's `EmbeddingCollection`."""

    def __init__(self, host: Host, path: str, source: Any) -> None:
        super().__init__(host, path, source)
        self._configs = _typed(lookup_of(source).embedding_configs(), self.spec)
        self._names_by_table: list[list[str]] = lookup_of(source).embedding_names_by_table()

    def forward(self, features: KeyedJaggedTensor) -> Any:
        return self._answer(self._fields(features))[0]

    def embedding_configs(self) -> list[Any]:
        return _typed(self._configs, self.spec)

    def embedding_dim(self) -> int:
        return self.spec.tables[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._names_by_table

    def need_indices(self) -> bool:
        return self.engine.need_indices


def lengths_of(features: KeyedJaggedTensor) -> torch.Tensor:
    """The batch's lengths. `features.lengths()` would cache them in the caller's batch."""
    lengths: torch.Tensor | None = features.lengths_or_none()
    if lengths is not None:
        return lengths
    offsets: torch.Tensor | None = features.offsets_or_none()
    if offsets is None:
        raise BatchError("the batch has neither lengths nor offsets")
    if is_traced() or not offsets.is_cpu:
        return offsets.diff()
    # torch would use OpenMP's threads for a large batch, and those hang in a forked child.
    return torch.from_numpy(np.diff(offsets.numpy()))


def is_traced() -> bool:
    """Whether a tracer is at work. A tracer cannot see what the engine does, and would take its
    answer for a constant."""
    return torch.compiler.is_compiling() or get_proxy_mode() is not None


def is_eager() -> bool:
    """A quick way to tell that no tracer is at work. Each leaves one of these marks."""
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _is_tracing()
    )


def _typed(configs: Sequence[Any], spec: Module) -> list[Any]:
    """The source's configs with the plan's data types and numbers of rows."""
    tables = {table.name: table for table in spec.tables}
    copies = [copy(config) for config in configs]
    for config in copies:
        config.data_type = DataType[tables[config.name].data_type]
        config.num_embeddings = tables[config.name].num_embeddings
        # An initializer may be a closure over the source's weights.
        config.init_fn = None
    return copies
