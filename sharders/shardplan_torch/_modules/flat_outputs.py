"""A module's answer as a flat list of tensors, whose forms are known before any batch.

`forms_of`, `flatten` and the two `*_from` functions keep one order. For each output it is: its
values or pieces, their positions, its divisor or frame, its ids. The lengths of all
sequences come last, as one tensor.
"""

from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedTensor

from shardplan_torch._spmd.gather import ROWS
from shardplan_torch._spmd.sharded import Sharded, Spread, frame_of

if TYPE_CHECKING:
    from shardplan_torch._modules.collections import ShardedCollection

SAMPLES = -1


class Form(NamedTuple):
    shape: list[int]  # a negative entry stands for a size that varies: SAMPLES, or some other
    dtype: str  # a torch type, or "values" or "lengths" for that of this input
    device: str


class Parts(NamedTuple):
    """What one sharded output is made of."""

    spread: Spread
    divided: bool


def forms_of(module: "ShardedCollection", need_indices: bool) -> list[Form]:
    lookup, labels = module.lookup, count(SAMPLES - 1, -1)
    dtype, device = _name(lookup.dtype), str(lookup.device)
    if module.spec.pooled and module.pieces is None:
        return [Form([SAMPLES, sum(lookup.outputs.widths)], dtype, device)]
    forms = []
    for output, width in enumerate(lookup.outputs.widths):
        if module.pieces is not None:
            forms += _piece_forms(module, output, labels)
        else:
            forms.append(Form([next(labels), width], dtype, device))
            if need_indices:
                forms.append(Form(forms[-1].shape[:1], "values", device))
    if not module.spec.pooled:
        forms.append(Form([len(lookup.outputs.keys), SAMPLES], "lengths", device))
    return forms


def _piece_forms(module: "ShardedCollection", output: int, labels: Iterator[int]) -> list[Form]:
    assert module.pieces is not None
    spread = module.pieces.spreads[output]
    shared = SAMPLES if module.spec.pooled else next(labels)
    own_heights = spread.kind == ROWS or _by_batch(spread)
    forms = [
        Form([next(labels) if own_heights else shared, p.columns], _name(p.dtype), str(p.device))
        for p in module.pieces.pieces[output]
    ]
    if spread.kind == ROWS:
        return forms + [Form(form.shape[:1], "int64", "cpu") for form in forms]
    if module.spec.pooled and _by_batch(spread):
        return [*forms, Form([SAMPLES, forms[0].shape[1], 0], "float32", "cpu")]
    return forms + [Form([SAMPLES, 1], "float32", "cpu")] * module.pieces.divided[output]


def _by_batch(spread: Spread) -> bool:
    return len(spread.grid) > 0 and spread.grid[0] > 1


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def flatten(answer: Any, pooled: bool) -> list[Tensor]:
    if isinstance(answer, KeyedTensor):
        return [answer.values()]
    tensors: list[Tensor | None] = []
    for value in answer.values():
        if isinstance(value, Sharded):
            frame = frame_of(value.shape) if pooled and _by_batch(value._spread) else None
            tensors += [*value.pieces, *value.positions, value._divisor, frame]
        else:
            tensors += [value.values(), value.weights_or_none()]
    if not pooled:
        lengths: Any = [
            v.lengths if isinstance(v, Sharded) else v.lengths() for v in answer.values()
        ]
        tensors.append(torch.stack(lengths))
    return [tensor for tensor in tensors if tensor is not None]


def jagged_from(tensors: Iterator[Tensor], need_indices: bool, lengths: Tensor) -> JaggedTensor:
    values = next(tensors)
    return JaggedTensor(values, next(tensors) if need_indices else None, lengths)


def sharded_from(tensors: Iterator[Tensor], parts: Parts, lengths: Tensor | None) -> Sharded:
    spread = parts.spread
    pieces = [next(tensors) for _ in spread.places]
    positions = [next(tensors) for _ in spread.places] if spread.kind == ROWS else []
    divisor = next(tensors) if parts.divided else None
    frame = next(tensors) if lengths is None and _by_batch(spread) else None
    return Sharded(pieces, spread, positions, divisor, lengths, frame)
