"""Goes through sample batches once: it measures their bags, and passes each table's ids on."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from torchrec import KeyedJaggedTensor

from shardplan import BatchError, ModelError
from shardplan._schema import Model, Module, Table
from shardplan_torch._arguments import OnBadId
from shardplan_torch._steps.collision import Remap
from shardplan_torch._steps.step import Array, Feature, Features
from shardplan_torch._steps.steps import Steps, needs
from shardplan_torch._torchrec.collections import is_sharded
from shardplan_torch._torchrec.plain import bags_of, sequences_of, table_name
from shardplan_torch._torchrec.steps import state_of, steps_of
from shardplan_torch._transfer import HOST

#: Takes a table's index in its model, and the int64 ids that one batch reads of it. It owns them.
Count = Callable[[int, Array], None]


class BagStatistics:
    """Running statistics of one table's bag lengths."""

    def __init__(self, path: str, table: Table, on_bad_id: OnBadId) -> None:
        self._path, self._table, self._on_bad_id = path, table, on_bad_id
        self._bags = dict.fromkeys(table.feature_names, 0)
        self._ids = dict.fromkeys(table.feature_names, 0)
        self._longest = dict.fromkeys(table.feature_names, 0)

    def add(self, features: Features, samples: int) -> None:
        """Counts one batch. In a variable batch, a feature may have fewer bags than there are
        `samples`."""
        for name in self._bags.keys() & features.keys():
            ids, lengths, _ = features[name]
            self._bags[name] += samples
            self._ids[name] += len(ids)
            self._longest[name] = max(self._longest[name], int(lengths.max(initial=0)))

    def ids_read(self, features: Features) -> Array:
        """The ids of all the table's features, interleaved, so that any run of them is a fair
        sample."""
        own = [self._rows_read(name, features[name].ids) for name in self._bags if name in features]
        ids = np.concatenate([np.empty(0, np.int64), *own], dtype=np.int64, casting="unsafe")
        if len(own) < 2:
            return ids
        turns = np.concatenate([np.linspace(0, 1, len(each)) for each in own])
        return ids[turns.argsort(kind="stable")]

    def fields(self) -> dict[str, Any]:
        """The measured fields of the table."""
        for name, bags in self._bags.items():
            if not bags:
                raise ModelError(f"no sample has feature {name!r} of table {self._table.name!r}")
        # A feature that happened to be empty counts as one id, so that it still gets buffers.
        return {
            "pooling_factors": [
                float(f"{max(self._ids[name], 1) / self._bags[name]:.4g}")
                for name in self._table.feature_names
            ],
            "max_pooling_factors": [
                max(self._longest[name], 1) for name in self._table.feature_names
            ],
        }

    def _rows_read(self, feature: str, ids: Array) -> Array:
        if ids.dtype.kind not in "iu":
            raise ModelError(f"feature {feature!r} has ids of type {ids.dtype} in the samples")
        rows = self._table.num_embeddings
        bad = (ids < 0) | (ids >= rows)
        if self._on_bad_id == "clamp":
            return np.where(ids < 0, 0, np.where(bad, np.int64(rows - 1), ids))
        if self._on_bad_id == "raise" and bad.any():
            raise ModelError(
                f"feature {feature!r} has id {ids[bad][0]} in the samples, but table "
                f"{self._table.name!r} has {rows} rows, in module {self._path!r}. If the model is "
                'served with such ids, pass the same on_bad_id as to `shard`: "zero" or "clamp"'
            )
        return ids[~bad]


class _ModuleTraffic:
    """The traffic of one module's tables, behind its steps."""

    def __init__(self, spec: Module, module: Any, given: Steps | None, on_bad_id: OnBadId) -> None:
        self.tables = [BagStatistics(spec.path, table, on_bad_id) for table in spec.tables]
        self._strict = on_bad_id == "raise"
        self._are_rows = True
        if given or is_sharded(module):
            self._steps: Steps = given or module.steps
            return
        steps, state = steps_of(spec.path, module), state_of(spec.path, module)
        if any(tensor.is_meta for tensor in state.values()):
            # Bags can still be measured, but nothing tells which rows raw ids stand for.
            self._are_rows = not any(isinstance(step, Remap) for step in steps)
            steps = []
        own = {name: state[name].to(HOST, t.dtype, copy=True) for name, t in needs(steps).items()}
        self._steps = Steps(steps, own)

    def add(self, batch: Features, samples: int, first_table: int, count: Count) -> None:
        features = Features(batch)
        if any(name in batch for name in self._steps.features):
            self._steps(features, self._strict)
        for index, table in enumerate(self.tables, first_table):
            table.add(features, samples)
            if self._are_rows:
                count(index, table.ids_read(features))


def measure(
    spec: Model,
    modules: Mapping[str, Any],
    steps: Mapping[str, Steps],
    samples: object,
    on_bad_id: OnBadId,
    count: Count,
) -> list[dict[str, Any]]:
    """Each table's pooling factors, as its fields. `modules` are the model's own, by path, and
    `steps` replace their steps."""
    traffic = [
        _ModuleTraffic(m, modules[m.path], steps.get(m.path), on_bad_id) for m in spec.modules
    ]
    first_tables = list(accumulate((len(module.tables) for module in traffic), initial=0))
    plain = {path: module for path, module in modules.items() if hasattr(module, "padding_idx")}
    batches = 0
    try:
        for batch in _batches_in(samples, plain):
            batches += 1
            features = Features((key, Feature.of(part)) for key, part in batch.to_dict().items())
            for module, first_table in zip(traffic, first_tables, strict=False):
                module.add(features, batch.stride(), first_table, count)
    except BatchError as error:
        raise ModelError(f"in the samples, {error}") from None
    if not batches:
        other = f", nor a mapping from a path such as {next(iter(plain))!r}" if plain else ""
        raise ModelError(
            f"samples holds no KeyedJaggedTensor{other} (it is a {type(samples).__name__})"
        )
    return [table.fields() for module in traffic for table in module.tables]


def _batches_in(samples: object, plain: Mapping[str, Any]) -> Iterator[KeyedJaggedTensor]:
    """Every KeyedJaggedTensor in a batch, a loader, a model's arguments or TorchRec's `Batch`, and
    one for whatever a mapping has under the path of a plain embedding."""
    if isinstance(samples, KeyedJaggedTensor):
        yield samples
        return
    parts: Iterable[object] = ()
    if isinstance(samples, Mapping):
        parts = (
            _call_of(key, plain[key], value) if key in plain else value
            for key, value in samples.items()
        )
    elif dataclasses.is_dataclass(samples):
        parts = (getattr(samples, field.name) for field in dataclasses.fields(samples))
    elif isinstance(samples, Iterable) and not _is_data(samples):
        parts = samples
    for part in parts:
        yield from _batches_in(part, plain)


def _call_of(path: str, module: Any, arguments: Any) -> KeyedJaggedTensor:
    """A plain embedding's input, or its arguments in their order, as a batch."""
    ids, *others = arguments if isinstance(arguments, tuple | list) and arguments else [arguments]
    offsets = others[0] if others else None
    if hasattr(module, "include_last_offset"):
        values, lengths = bags_of(ids, offsets, module.include_last_offset)
    else:
        values, lengths = sequences_of(ids)
    if (lengths < 0).any() or lengths.sum() != len(values):
        raise BatchError(f"the offsets for {path!r} do not rise from 0 to its {len(values)} ids")
    return KeyedJaggedTensor([table_name(path)], values, lengths=lengths)


def _is_data(value: object) -> bool:
    return isinstance(value, str | bytes) or hasattr(value, "dtype")
