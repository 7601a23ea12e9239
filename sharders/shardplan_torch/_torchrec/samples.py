"""Measures bag lengths and hot rows in sample batches, in memory that does not grow with them."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
from torchrec import KeyedJaggedTensor

from shardplan import BatchError, ModelError
from shardplan._schema import Model, Module, Table
from shardplan_torch._arguments import OnBadId
from shardplan_torch._steps.collision import Remap
from shardplan_torch._steps.step import Feature, Features
from shardplan_torch._steps.steps import Steps, needs
from shardplan_torch._torchrec.collections import is_sharded
from shardplan_torch._torchrec.plain import bags_of, sequences_of, table_name
from shardplan_torch._torchrec.steps import state_of, steps_of
from shardplan_torch._transfer import HOST

_MAX_POINTS = 12
_SHARE_TOLERANCE = 0.005
_BINS = 128
# How often ids that are really uniform may be given a curve.
_FALSE_ALARMS = 0.001


class Traffic:
    """Running statistics of one table's bag lengths and ids."""

    def __init__(self, path: str, table: Table, on_bad_id: OnBadId) -> None:
        self._path, self._table, self._on_bad_id = path, table, on_bad_id
        self._bags = dict.fromkeys(table.feature_names, 0)
        self._ids = dict.fromkeys(table.feature_names, 0)
        self._longest = dict.fromkeys(table.feature_names, 0)
        # Geometric edges resolve a hot head; even ones resolve heat anywhere else.
        rows = table.num_embeddings
        edges = np.r_[np.geomspace(1, rows, _BINS), np.linspace(0, rows, _BINS + 1)]
        self._edges = np.unique(edges.round().astype(np.int64))
        self._counts = np.zeros(len(self._edges), dtype=np.int64)

    def add(self, features: Features, samples: int, are_rows: bool) -> None:
        """In a variable batch, a feature may have fewer bags than there are `samples`."""
        for name in self._bags.keys() & features.keys():
            ids, lengths, _ = features[name]
            self._bags[name] += samples
            self._ids[name] += len(ids)
            self._longest[name] = max(self._longest[name], int(lengths.max(initial=0)))
            if are_rows:
                bins = np.searchsorted(self._edges, self._rows_read(name, ids), side="right")
                self._counts += np.bincount(bins, minlength=len(self._edges))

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
            "access_cdf": _access_cdf(self._edges, self._counts) or None,
        }

    def _rows_read(self, feature: str, ids: npt.NDArray[Any]) -> npt.NDArray[Any]:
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

    def __init__(self, spec: Module, module: Any, on_bad_id: OnBadId) -> None:
        self.tables = [Traffic(spec.path, table, on_bad_id) for table in spec.tables]
        self._strict = on_bad_id == "raise"
        self._are_rows = True
        if is_sharded(module):
            self._steps: Steps = module.steps
            return
        steps, state = steps_of(spec.path, module), state_of(spec.path, module)
        if any(tensor.is_meta for tensor in state.values()):
            # Bags can still be measured, but nothing tells which rows raw ids stand for.
            self._are_rows = not any(isinstance(step, Remap) for step in steps)
            steps = []
        own = {name: state[name].to(HOST, t.dtype, copy=True) for name, t in needs(steps).items()}
        self._steps = Steps(steps, own)

    def add(self, batch: Features, samples: int) -> None:
        features = Features(batch)
        if any(name in batch for name in self._steps.features):
            self._steps(features, self._strict)
        for table in self.tables:
            table.add(features, samples, self._are_rows)


def measure(
    spec: Model, modules: Mapping[str, Any], samples: object, on_bad_id: OnBadId
) -> list[Traffic]:
    """Each table's traffic. `modules` are the model's own, by path."""
    traffic = [_ModuleTraffic(m, modules[m.path], on_bad_id) for m in spec.modules]
    plain = {path: module for path, module in modules.items() if hasattr(module, "padding_idx")}
    batches = 0
    try:
        for batch in _batches_in(samples, plain):
            batches += 1
            features = Features((key, Feature.of(part)) for key, part in batch.to_dict().items())
            for module in traffic:
                module.add(features, batch.stride())
    except BatchError as error:
        raise ModelError(f"in the samples, {error}") from None
    if not batches:
        other = f", nor a mapping from a path such as {next(iter(plain))!r}" if plain else ""
        raise ModelError(
            f"samples holds no KeyedJaggedTensor{other} (it is a {type(samples).__name__})"
        )
    return [table for module in traffic for table in module.tables]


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


def _access_cdf(
    edges: npt.NDArray[np.int64], counts: npt.NDArray[np.int64]
) -> list[tuple[int, float]]:
    """A few points of the curve, or none where the ids cannot be told from uniform ones."""
    ids = int(counts.sum())
    if not ids:
        return []
    uniform = edges / edges[-1]
    seen = counts.cumsum() / ids
    # The Dvoretzky-Kiefer-Wolfowitz band: how far a sample's curve strays from the true one.
    noise = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * ids))
    if np.abs(seen - uniform).max() <= max(noise, _SHARE_TOLERANCE):
        return []
    # Rows that a sample missed are still read. Spreading sqrt(n) more ids evenly over the
    # table gives every range a share, large for a small sample and slight for a large one.
    shares = (ids * seen + math.sqrt(ids) * uniform) / (ids + math.sqrt(ids))
    kept = _corners(edges, shares, max(noise / 2, _SHARE_TOLERANCE))
    return [(int(edges[i]), float(f"{shares[i]:.9g}")) for i in kept]


def _corners(
    edges: npt.NDArray[np.int64], shares: npt.NDArray[np.float64], tolerance: float
) -> list[int]:
    """Indices of the inner points whose straight lines stay within `tolerance` of the curve."""
    kept = [0, len(edges) - 1]
    while len(kept) - 2 < _MAX_POINTS:
        errors = np.abs(shares - np.interp(edges, edges[kept], shares[kept]))
        if errors.max() <= tolerance:
            break
        kept = sorted([*kept, int(errors.argmax())])
    return kept[1:-1]
