"""A lookup's result as a flat list of tensors, which is all that a custom op can return.

`forms_of`, `flatten` and `unflatten` keep one order. For each output it is: its values or pieces,
their positions, its divisor or frame, its ids. The lengths of all sequences come last, as one
tensor, or for a `variable` batch as one for each output.
"""

import json
from collections.abc import Iterator
from itertools import count, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedTensor

from shardplan_torch._lookup.engine import Engine
from shardplan_torch._lookup.results import LookupResult, ShardedLayout
from shardplan_torch._spmd.gather import ROWS
from shardplan_torch._spmd.sharded import Sharded, Spread, dtype_name, frame_of

SAMPLES = -1


class TensorForm(NamedTuple):
    """What tracing knows of one of the flat tensors before any batch."""

    shape: list[int]  # a negative entry stands for a size that varies: SAMPLES, or some other
    dtype: str  # a torch type, or "values" or "lengths" for that of this input
    device: str


def forms_of(engine: Engine, variable: bool = False) -> str:
    """The `TensorForm` of each flat tensor, as JSON."""
    outputs, labels = engine.outputs, count(SAMPLES - 1, -1)
    pooled, dtype, device = outputs.module.pooled, dtype_name(engine.dtype), str(engine.device)
    forms = []
    if engine.sharded_layouts:
        for layout in engine.sharded_layouts:
            forms += _piece_forms(layout, pooled, labels)
    elif pooled:
        forms.append(TensorForm([SAMPLES, sum(outputs.widths)], dtype, device))
    else:
        for width, height in zip(outputs.widths, labels, strict=False):
            forms.append(TensorForm([height, width], dtype, device))
            if engine.need_indices:
                forms.append(TensorForm([height], "values", device))
    if not pooled and variable:
        forms += [TensorForm([next(labels)], "lengths", device) for _ in outputs.keys]
    elif not pooled:
        forms.append(TensorForm([len(outputs.keys), SAMPLES], "lengths", device))
    return json.dumps(forms, separators=(",", ":"))


def _piece_forms(layout: ShardedLayout, pooled: bool, labels: Iterator[int]) -> list[TensorForm]:
    shared = SAMPLES if pooled else next(labels)
    own_heights = layout.spread.kind == ROWS or _by_batch(layout.spread)
    forms = [
        TensorForm(
            [next(labels) if own_heights else shared, columns], dtype_name(dtype), str(device)
        )
        for columns, dtype, device in layout.pieces
    ]
    if layout.spread.kind == ROWS:
        forms += [TensorForm(form.shape[:1], "int64", "cpu") for form in forms]
    elif pooled and _by_batch(layout.spread):
        forms.append(TensorForm([SAMPLES, forms[0].shape[1], 0], "float32", "cpu"))
    elif layout.divided:
        forms.append(TensorForm([SAMPLES, 1], "float32", "cpu"))
    return forms


def _by_batch(spread: Spread) -> bool:
    return len(spread.grid) > 0 and spread.grid[0] > 1


def flatten(result: LookupResult, variable: bool) -> list[Tensor]:
    tensors: list[Tensor | None] = []
    for values, ids in zip_longest(result.values, result.ids):
        tensors += [values, ids]
    for value in result.sharded:
        frame = frame_of(value.shape) if not result.lengths and _by_batch(value._spread) else None
        tensors += [*value.pieces, *value.positions, value._divisor, frame]
    if result.lengths:
        tensors += result.lengths if variable else [torch.stack(tuple(result.lengths))]
    return [tensor for tensor in tensors if tensor is not None]


class FlatOutputs:
    """Rebuilds a module's outputs in traced code. It holds constants, and not the engine."""

    def __init__(self, engine: Engine) -> None:
        self._pooled = engine.outputs.module.pooled
        self._keys = tuple(engine.outputs.keys)
        self._widths = tuple(engine.outputs.widths)
        self._need_indices = engine.need_indices
        self._layouts = tuple((layout.spread, layout.divided) for layout in engine.sharded_layouts)

    def unflatten(self, tensors: list[Tensor], variable: bool) -> Any:
        if self._pooled and not self._layouts:
            return KeyedTensor(list(self._keys), list(self._widths), tensors[0])
        rest = iter(tensors)
        lengths: Any = [None] * len(self._keys)
        if not self._pooled:
            lengths = tensors[-len(self._keys) :] if variable else tensors[-1].unbind()
        return {key: self._output(rest, n, lengths[n]) for n, key in enumerate(self._keys)}

    def _output(self, tensors: Iterator[Tensor], output: int, lengths: Tensor | None) -> Any:
        if not self._layouts:
            values = next(tensors)
            return JaggedTensor(values, next(tensors) if self._need_indices else None, lengths)
        spread, divided = self._layouts[output]
        pieces = [next(tensors) for _ in spread.places]
        positions = [next(tensors) for _ in spread.places] if spread.kind == ROWS else []
        divisor = next(tensors) if divided else None
        frame = next(tensors) if self._pooled and _by_batch(spread) else None
        return Sharded(pieces, spread, positions, divisor, lengths, frame)
