"""Ids in the order that kernels read them, and each kernel's part of them."""

from typing import Any

import numpy as np
import torch

from shardplan_torch._lookup.batch import Array

# FBGEMM's running sum is about three times as quick as numpy's, and slower to call.
_LONG_SUM = 2048

# Rows, weights, offsets from 0, and for sequences cut by rows their positions in the output.
Part = tuple[Array, Array | None, Array, Array | None]


def cut(whole: Part, slot_bounds: list[int], bags_per_slot: int) -> list[Part]:
    """Each kernel's part. `slot_bounds` has where each kernel's slots end."""
    rows, weights, offsets, positions = whole
    parts = []
    first = start = 0
    for bound in slot_bounds:
        last = bound * bags_per_slot
        stop = offsets.item(last)
        mine = offsets[first : last + 1]
        parts.append(
            (
                rows[start:stop],
                None if weights is None else weights[start:stop],
                mine - start if start else mine,
                None if positions is None else positions[start:stop],
            )
        )
        first, start = last, stop
    return parts


def join(first: Part, second: Part) -> Part:
    """One part's slots, then the other's."""
    (rows, weights, offsets, _), (more_rows, more_weights, more_offsets, positions) = first, second
    if len(offsets) == 1:
        return second
    if len(more_offsets) == 1:
        return first
    if weights is not None and more_weights is not None:
        weights = np.concatenate((weights, more_weights))
    offsets = np.concatenate((offsets[:-1], more_offsets + len(rows)))
    return np.concatenate((rows, more_rows)), weights, offsets, positions


def offsets_of(lengths: Array, dtype: np.dtype[Any]) -> Array:
    if len(lengths) >= _LONG_SUM:
        converted = torch.from_numpy(lengths.astype(dtype, copy=False))
        offsets: Array = torch.ops.fbgemm.asynchronous_complete_cumsum.default(converted).numpy()
        return offsets
    offsets = np.zeros(len(lengths) + 1, dtype)
    np.add.accumulate(lengths, 0, dtype, offsets[1:])
    return offsets
