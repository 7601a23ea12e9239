"""The modules that stand in for TorchRec's collections, taking and giving TorchRec's types."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NoReturn

import torch
from torch import nn
from torchrec.modules.embedding_configs import DataType
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from shardplan import BatchError, ModelError
from shardplan._schema import Module
from shardplan_torch._lookup.batch import Array, Batch
from shardplan_torch._lookup.routed import Lookup
from shardplan_torch._lookup.sharded_outputs import Pieces
from shardplan_torch._modules.custom_op import TracedLookup
from shardplan_torch._modules.rows import TableRows
from shardplan_torch._spmd.sharded import Sharded
from shardplan_torch._transfer import move


class ShardedCollection(nn.Module):
    """The shards are not buffers of the module, so `.to()` and `.half()` move and convert the
    rest of a model and leave them where the plan put them."""

    traced: TracedLookup

    def __init__(self, lookup: Lookup, plan_id: str, sharded_output: bool, source: Any) -> None:
        super().__init__()
        self.spec: Module = lookup.outputs.module
        self.plan_id = plan_id
        self.lookup = lookup
        self.pieces = Pieces(lookup) if sharded_output else None
        self.rows = TableRows(lookup)
        self.training = source.training
        self._take_hooks(source)

    @property
    def device(self) -> torch.device:
        return self.lookup.device

    def output_dtype(self) -> torch.dtype:
        return self.lookup.dtype

    def read_rows(self, table: str, start: int, stop: int) -> torch.Tensor:
        """Whole rows of a table, as uint8 on the CPU."""
        return self.rows.read(table, start, stop)

    def sharded(self, batch: Batch) -> list[Sharded]:
        assert self.pieces is not None
        return self.lookup.run(batch, self.pieces, to_host=False)

    def extra_repr(self) -> str:
        tables, ranks = len(self.spec.tables), len(self.lookup.ranks)
        return f"{tables} tables on {ranks} ranks, plan {self.plan_id[:12]}"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ModelError(
            f"sharded module {self.spec.path!r} cannot be copied or pickled. Threads may share "
            "it; for another process, use save_weights() and shard(..., weights=folder)"
        )

    def _take_hooks(self, source: nn.Module) -> None:
        """A hook may change the batch or the answer, so dropping one would change the model."""
        for key, hook in source._forward_pre_hooks.items():
            with_kwargs = key in source._forward_pre_hooks_with_kwargs
            self.register_forward_pre_hook(hook, with_kwargs=with_kwargs)
        for key, hook in source._forward_hooks.items():
            with_kwargs = key in source._forward_hooks_with_kwargs
            always = key in source._forward_hooks_always_called
            self.register_forward_hook(hook, with_kwargs=with_kwargs, always_call=always)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: view for name, view in self.rows.views().items()})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
        views = {prefix + name: view for name, view in self.rows.views().items()}
        for key, value in state_dict.items():
            if key.startswith(prefix) and not (key in views and value.is_set_to(views[key])):
                raise ModelError(
                    f"load_state_dict() cannot write {key!r} into a sharded module. Load tables "
                    "before shard(), give it weights=folder, or use update_rows()"
                )

    def forward(self, features: KeyedJaggedTensor) -> Any:
        if not isinstance(features, KeyedJaggedTensor):
            raise BatchError(f"a batch is a KeyedJaggedTensor, not a {type(features).__name__}")
        if features.variable_stride_per_key() and (
            len(set(features.stride_per_key())) > 1 or features.inverse_indices_or_none()
        ):
            raise BatchError("a batch with a variable stride per key is not supported")
        keys, values, weights = features.keys(), features.values(), features.weights_or_none()
        if torch.compiler.is_compiling():
            return self.traced(self, keys, values, lengths_of(features), weights)
        batch = self.lookup.reader.read(keys, values, lengths_of(features), weights)
        return self.answer(batch)

    def answer(self, batch: Batch) -> Any:
        raise NotImplementedError


class ShardedEmbeddingBagCollection(ShardedCollection):
    def __init__(self, lookup: Lookup, plan_id: str, sharded_output: bool, source: Any) -> None:
        super().__init__(lookup, plan_id, sharded_output, source)
        self._configs = _typed(source.embedding_bag_configs(), self.spec)
        self.traced = TracedLookup(self)

    def answer(self, batch: Batch) -> KeyedTensor | dict[str, Sharded]:
        outputs = self.lookup.outputs
        if self.pieces is not None:
            return dict(zip(outputs.keys, self.sharded(batch), strict=True))
        (values,) = self.lookup.gathered(batch)
        return KeyedTensor(list(outputs.keys), list(outputs.widths), values)

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self.spec.is_weighted


class ShardedEmbeddingCollection(ShardedCollection):
    def __init__(self, lookup: Lookup, plan_id: str, sharded_output: bool, source: Any) -> None:
        super().__init__(lookup, plan_id, sharded_output, source)
        self._configs = _typed(source.embedding_configs(), self.spec)
        self._need_indices = bool(source.need_indices())
        self._names_by_table: list[list[str]] = source.embedding_names_by_table()
        self.traced = TracedLookup(self, self._need_indices)

    def answer(self, batch: Batch) -> dict[str, JaggedTensor] | dict[str, Sharded]:
        names = self.lookup.outputs.keys
        every = self._on_device(batch.lengths.take(batch.key_of, 0).ravel())
        lengths = every.unsafe_split_with_sizes([batch.size] * len(names))
        if self.pieces is not None:
            pieces = self.sharded(batch)
            for sharded, its_lengths in zip(pieces, lengths, strict=True):
                sharded.lengths = its_lengths
            return dict(zip(names, pieces, strict=True))
        values = self.lookup.gathered(batch)
        ids = self._ids(batch) if self._need_indices else [None] * len(names)
        return dict(zip(names, map(_jagged, values, ids, lengths), strict=True))

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return self.spec.tables[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._names_by_table

    def need_indices(self) -> bool:
        return self._need_indices

    def _ids(self, batch: Batch) -> Sequence[torch.Tensor | None]:
        ids, _, counts, _ = batch.gather(batch.key_of)
        return self._on_device(ids.copy()).unsafe_split_with_sizes(counts.tolist())

    def _on_device(self, array: Array) -> torch.Tensor:
        return move(torch.from_numpy(array), self.lookup.device)


def lengths_of(features: KeyedJaggedTensor) -> torch.Tensor:
    """`features.lengths()` would store what it works out in the caller's batch."""
    lengths: torch.Tensor | None = features.lengths_or_none()
    if lengths is not None:
        return lengths
    offsets: torch.Tensor | None = features.offsets_or_none()
    if offsets is None:
        raise BatchError("the batch has neither lengths nor offsets")
    return offsets.diff()


def _jagged(values: torch.Tensor, ids: torch.Tensor | None, lengths: torch.Tensor) -> JaggedTensor:
    # JaggedTensor() spends 6 µs on checks and on looking for fx proxies: for a few hundred
    # features, several times the rest of a small lookup. A test holds these fields against it.
    jagged = object.__new__(JaggedTensor)
    jagged._values = values
    jagged._weights = ids
    jagged._lengths = lengths
    jagged._offsets = None
    return jagged


def _typed(configs: Sequence[Any], spec: Module) -> list[Any]:
    """The source's configs with the plan's data types, to which a float source was quantized."""
    types = {table.name: table.data_type for table in spec.tables}
    copies = [copy(config) for config in configs]
    for config in copies:
        config.data_type = DataType[types[config.name]]
        # An initializer may be a closure over the source's weights.
        config.init_fn = None
    return copies
