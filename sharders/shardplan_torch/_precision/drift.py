"""How far a model's outputs move when its tables are quantized."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from shardplan import ModelError, ShardplanError
from shardplan._schema import DataType
from shardplan_torch._precision.stand_in import UnstorableError
from shardplan_torch._precision.twin import Twin

Metric = Callable[[Any, Any], float]


class Drift(NamedTuple):
    """A drift over some batches, and its standard error."""

    value: float
    error: float


class Trial:
    """Some batches, with the float model's outputs for them."""

    def __init__(self, twin: Twin, batches: Sequence[Sequence[Any]], metric: Metric | None) -> None:
        self._twin, self._batches, self._metric = twin, batches, metric
        try:
            self.references = [twin(batch, {}) for batch in batches]
        except ShardplanError:
            raise
        except Exception as error:  # the model's own, of any kind
            raise ModelError(
                f"the model fails on a batch: {error!r}. `batches` is a list of tuples of its "
                "arguments, and a buffer that no checkpoint has must be on a real device"
            ) from error
        if metric and not np.isfinite([float(metric(x, x)) for x in self.references]).all():
            raise ModelError("the metric is not finite, even for the float model's own outputs")

    def drift(self, types: Mapping[int, DataType], deviation: float) -> Drift:
        """The drift with these units in these types. It is infinite if an output stops being
        finite."""
        pairs = zip(self.references, (self._twin(x, types) for x in self._batches), strict=True)
        try:
            sums, counts = np.array([self._change(*pair) for pair in pairs]).T
        except UnstorableError:
            return Drift(np.inf, 0.0)
        if not np.isfinite(mean := sums.sum() / max(counts.sum(), 1)):
            return Drift(np.inf, 0.0)
        spread = np.linalg.norm(sums - mean * counts) / max(counts.sum(), 1)
        error = spread * np.sqrt(len(sums) / max(len(sums) - 1, 1))
        if self._metric or not mean:
            return Drift(float(mean), float(error))
        return Drift(float(mean**0.5 / deviation), float(error / 2 / mean**0.5 / deviation))

    def _change(self, reference: Any, outputs: Any) -> tuple[float, int]:
        if self._metric:
            return max(float(self._metric(reference, outputs)), 0.0), 1
        return _squared_change(reference, outputs)


def deviation_of(outputs: Sequence[Any]) -> float:
    """The standard deviation of all finite floats in some outputs."""
    values = _joined(outputs)
    if len(values := values[values.isfinite()]) < 2 or not (deviation := float(values.std())):
        raise ModelError(
            "the model's outputs have no floats that vary over these batches, so their drift has "
            "no scale. Give more batches, or a `metric`"
        )
    return deviation


def _squared_change(reference: Any, outputs: Any) -> tuple[float, int]:
    """The sum of the outputs' squared changes, and the number of values in it. Those that the model
    itself masks are left out."""
    before, after = _joined(reference), _joined(outputs)
    if before.shape != after.shape:
        raise ModelError("quantizing changes the shape of the model's outputs. Give a `metric`")
    change = (after - before)[before.isfinite()]
    return float(change.square().sum()), len(change)


def _joined(outputs: Any) -> Tensor:
    return torch.cat([torch.empty(0), *(x.flatten().cpu() for x in _floats_in(outputs))]).double()


def _floats_in(outputs: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(outputs):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _floats_in([getattr(leaf, x.name) for x in dataclasses.fields(leaf)])
