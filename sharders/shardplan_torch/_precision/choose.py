"""`choose_data_types`: each table's type, for a budget of drift or of bytes."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from decimal import ROUND_CEILING, Context
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import nn

from shardplan import InvalidRequestError, ModelError
from shardplan._documents.messages import format_bytes, shown
from shardplan._documents.scalars import read_size
from shardplan._pictures.data_types import Row
from shardplan._schema import DataType, Model
from shardplan_torch._fused.slots import Array
from shardplan_torch._precision.choice import DataTypes
from shardplan_torch._precision.drift import Drift, Metric, Trial, deviation_of
from shardplan_torch._precision.mixes import TYPES, Mixes, bytes_in
from shardplan_torch._precision.twin import Twin
from shardplan_torch._rows.quantize import Quantizer, checked_quantizer
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._sources.source import progress_bar
from shardplan_torch._store.opening import Weights, open_weights
from shardplan_torch._torchrec.collections import is_float, is_sharded
from shardplan_torch._torchrec.describe import tables_of

_MOST_BATCHES = 4096
# One batch in this many is held out.
_HELD_OUT = 4
# With fewer batches, or a standard error over this part of the drift, there are too few to tell.
_FEWEST_BATCHES, _LARGEST_ERROR = 8, 0.1
# Each time that a mix fails its check, the next is to drift less than this part as much.
_TIGHTER = 0.98


@torch.inference_mode(False)
def choose_data_types(
    model: nn.Module,
    batches: Iterable[Any],
    max_drift: float | None = None,
    max_bytes: int | str | None = None,
    weights: Weights | None = None,
    quantizer: Quantizer = "minmax",
    metric: Metric | None = None,
    *,
    paths: Iterable[str] | None = None,
) -> DataTypes:
    """The types that need the fewest bytes within `max_drift`, or drift least within `max_bytes`.

    Drift is the root mean square of the change in the model's outputs, over their standard
    deviation. The result is a mapping to pass as `data_type`, with `.drift` and `.bytes`.

    Args:
        model: a trained float model, or one on the meta device. It is left as it was.
        batches: real traffic, with no labels. Each is a tuple of the model's arguments.
        max_drift: such as 0.01.
        max_bytes: for all tables, as a number or a size such as "16GiB".
        weights: a checkpoint with float rows and dense layers, to read in place of the model's own.
        quantizer: as in `save_weights`.
        metric: `metric(reference, outputs)` gives a batch's drift in place of that formula.
        paths: as in `describe`.
    """
    most_bytes = _checked_budget(max_drift, max_bytes)
    quantizer, listed = checked_quantizer(quantizer), _listed(batches)
    spec, twin = _twin_of(model, weights, quantizer, paths)
    tried, held_out = _divided(listed)
    trial = Trial(twin, tried, metric)
    is_read = np.array([rows.is_read for rows in twin.rows])
    check = Trial(twin, held_out, metric)
    if not any(rows.is_touched for rows in twin.rows):
        raise ModelError(
            "a copy of the model looks up none of its tables. If its `forward` was replaced by a "
            "wrapper, which calls the original, give the model without that"
        )
    deviation = 1.0 if metric else deviation_of([trial.references, check.references])
    sizes = _sizes(spec, twin)
    drifts = _drifts(sizes, is_read, trial, deviation)
    if not metric:  # rows that never reach the outputs, as those of `padding_idx`
        is_too_narrow = np.isinf(sizes[:, : TYPES.index(DataType.FP16)]).all(1)
        is_read &= np.where(np.isinf(sizes), 0, drifts).any(1) | is_too_narrow
    drifts[~is_read, :-1] = np.inf
    mixes = _for_metric(sizes, drifts, trial) if metric else Mixes(sizes, drifts, 2)

    labels = spec.labels()
    unread = [labels[x] for unit in np.flatnonzero(~is_read) for x in twin.units[unit]]
    notes = [f"The batches read too little of {_some(unread)}, so that stays FP32."] * bool(unread)
    if most_bytes < (least := mixes.bytes(mixes.smallest(np.inf))):
        problem = f"is below the {least:,} bytes ({format_bytes(least)}) of the smallest types."
        raise InvalidRequestError.at("max_bytes", " ".join([problem, *notes]))
    if max_drift is None:
        drift = check.drift(_types(mix := mixes.truest(most_bytes)), deviation)
    else:
        mix, drift = _within(max_drift, mixes, check, deviation)
    if (size := mixes.bytes(mix)) > most_bytes:
        drift = check.drift(_types(mix := mixes.truest(most_bytes)), deviation)
        if sum(drift) > (max_drift or 0):
            raise InvalidRequestError.at(
                "max_bytes",
                f"cannot be met with max_drift. That needs {size:,} bytes ({format_bytes(size)}), "
                f"and within these bytes the drift is {_rounded_up(drift)}",
            )
    if drift.value == np.inf:
        problem = "gives types in which the model's outputs, or a row, are not finite. Allow more"
        raise InvalidRequestError.at("max_bytes", problem)
    if len(listed) < _FEWEST_BATCHES or drift.error > _LARGEST_ERROR * (max_drift or drift.value):
        notes.append(
            f"There are too few batches to tell the drift on others: {len(listed)}. Give at least "
            f"{max(_FEWEST_BATCHES, 2 * len(listed))}."
        )
    for note in notes:
        warnings.warn(note, RuntimeWarning, stacklevel=2)
    rows = [row for _, row in sorted(_rows(spec, twin, mix, mixes.shares(mix)))]
    return DataTypes(rows, drift.value, quantizer, mixes.curve, notes)


def _checked_budget(max_drift: Any, max_bytes: object) -> float:
    """Checks the budget, and gives the most bytes that it allows."""
    if max_drift is None and max_bytes is None:
        raise InvalidRequestError.at("max_drift", "or max_bytes is needed, such as max_drift=0.01")
    if max_drift is not None and not (isinstance(max_drift, Real) and float(max_drift) >= 0):
        raise InvalidRequestError.at("max_drift", f"is a number from 0 up, not {shown(max_drift)}")
    if max_bytes is None or (isinstance(max_bytes, Real) and float(max_bytes) >= 0):
        return np.inf if max_bytes is None else float(max_bytes)
    try:
        return float(read_size(max_bytes))
    except ValueError:
        problem = f'is a number of bytes or a size such as "16GiB", not {shown(max_bytes)}'
        raise InvalidRequestError.at("max_bytes", problem) from None


def _listed(batches: Iterable[Any]) -> list[Sequence[Any]]:
    """The batches, each as the model's arguments. A data loader gives lists for tuples."""
    found = list(islice(batches, _MOST_BATCHES + 1)) if isinstance(batches, Iterable) else []
    if not 0 < len(found) <= _MOST_BATCHES:
        problem = f"are 1 to {_MOST_BATCHES:,} tuples of the model's arguments. Some dozens will do"
        raise InvalidRequestError.at("batches", problem)
    return [batch if isinstance(batch, tuple | list) else (batch,) for batch in found]


def _divided(batches: list[Sequence[Any]]) -> tuple[list[Sequence[Any]], list[Sequence[Any]]]:
    """The batches to try each type on, and those that are held out. A single one has to be both."""
    if len(batches) < _HELD_OUT:
        return batches[:-1] or batches, batches[-1:]
    tried = [batch for n, batch in enumerate(batches, 1) if n % _HELD_OUT]
    return tried, batches[_HELD_OUT - 1 :: _HELD_OUT]


def _twin_of(
    model: nn.Module, weights: Weights | None, quantizer: Quantizer, paths: Iterable[str] | None
) -> tuple[Model, Twin]:
    spec, modules, _ = tables_of(model, None, paths)
    for path in (path for path, m in modules.items() if is_sharded(m) or not is_float(m)):
        raise ModelError(f"module {path!r} is already quantized or sharded. Give the float model")
    source = ModuleWeights(modules) if weights is None else open_weights(weights, spec.modules)
    source.quantizer = quantizer
    for module in spec.modules:
        source.check(module)
    return spec, Twin(model, spec, modules, source)


def _sizes(spec: Model, twin: Twin) -> Array:
    """[unit, type]: infinite for a type that it may not have, or that saves nothing."""
    each = np.array([[bytes_in(table, kind) for kind in TYPES] for _, table in spec.tables()])
    sizes = np.array([each[tables].sum(0) for tables in twin.units], float)
    sizes[:, :-1][sizes[:, :-1] >= sizes[:, -1:]] = np.inf
    return sizes


def _drifts(sizes: Array, is_read: Array, trial: Trial, deviation: float) -> Array:
    """[unit, type]: with that unit alone in that type."""
    drifts = np.where(np.isinf(sizes), np.inf, 0)
    options = np.argwhere((sizes[:, :-1] < np.inf) & is_read[:, None])
    with progress_bar("Measuring drift", len(options), counts_bytes=False) as advance:
        for unit, kind in options.tolist():
            drifts[unit, kind] = trial.drift({unit: TYPES[kind]}, deviation).value
            advance(1)
    return drifts


def _for_metric(sizes: Array, drifts: Array, trial: Trial) -> Mixes:
    """The mixes, with drifts added up in the way that suits the user's metric. A distance adds up
    in squares, and a divergence as it is."""
    squared, plain = Mixes(sizes, drifts, 2), Mixes(sizes, drifts, 1)
    found = trial.drift(_types(mix := squared.single(DataType.INT4)), 1).value
    return plain if found**2 > squared.drift(mix) * plain.drift(mix) else squared


def _within(max_drift: float, mixes: Mixes, check: Trial, deviation: float) -> tuple[Array, Drift]:
    """The smallest mix whose held-out drift is within the budget by a standard error."""
    target = max_drift
    while sum(drift := check.drift(_types(mix := mixes.smallest(target)), deviation)) > max_drift:
        if mixes.drift(mix):
            target = mixes.drift(mix) * _TIGHTER * max(max_drift / sum(drift), 0.5)
            continue
        # Only the held-out batches show a drift.
        drift = check.drift(_types(mix := mixes.single(DataType.FP32)), deviation)
        if sum(drift) > max_drift:
            raise InvalidRequestError.at("max_drift", f"is below the {_rounded_up(drift)} of FP32")
        break
    return mix, drift


def _rounded_up(drift: Drift) -> str:
    """The least budget of three digits that it is within."""
    return f"{float(Context(3, ROUND_CEILING).create_decimal(repr(sum(drift)))):g}"


def _types(mix: Array) -> dict[int, DataType]:
    return {unit: TYPES[kind] for unit, kind in enumerate(mix.tolist())}


def _rows(spec: Model, twin: Twin, mix: Array, shares: Array) -> Iterator[tuple[int, Row]]:
    labels, tables = spec.labels(), spec.tables()
    for unit, kind in _types(mix).items():
        for index in (tied := twin.units[unit]):
            size = int(bytes_in(tables[index][1], kind))
            yield index, Row(labels[index], str(kind), size, shares[unit] / len(tied))


def _some(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - 5:,} more" * (len(labels) > 5)
    return f"table {', '.join(map(repr, labels[:5]))}{more}"
