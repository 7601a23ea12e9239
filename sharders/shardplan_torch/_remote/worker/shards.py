"""A worker's shards, and the checks that stand between a request and their kernels.

The kernels trust their arguments, so nothing reaches them that could read out of bounds.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from shardplan_torch._fused.batch_loops import compiled_check
from shardplan_torch._fused.slots import ZERO_ROW, Array
from shardplan_torch._layout import KernelLayout
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._ranks.protocol import Job
from shardplan_torch._remote.wire import RefusedError


class Shards:
    """A worker's request handlers. Each takes the arrays, and the answer's announced bytes."""

    def __init__(self, rank: LocalRank) -> None:
        self._rank = rank
        self._layout = rank.layout
        self._heights = [np.array([slot.rows for slot in k.slots]) for k in rank.layout.kernels]
        # One compiled call clears a good job. The checks in numpy say what is wrong with any other.
        self._is_sound = compiled_check()

    def look_up(self, arrays: list[Array], answer_bytes: int) -> list[torch.Tensor]:
        jobs, size = [], 0
        for index, (ids, offsets, weights) in _items(arrays, 3, len(self._heights)):
            kernel = self._layout.kernels[index]
            _check_bags(kernel, ids, offsets, weights)
            if not self._is_sound(ids, offsets, self._heights[index]):
                _check_offsets(ids, offsets)
                _check_ids(ids, offsets, self._heights[index])
            rows, columns = kernel.answer_shape(len(ids), len(offsets))
            size += rows * columns * kernel.dtype.itemsize
            jobs.append(Job(index, ids, offsets, weights if len(weights) else None))
        check_size(size, answer_bytes)
        return self._rank.start(jobs, to_host=True).collect()

    def read(self, arrays: list[Array], answer_bytes: int) -> list[torch.Tensor]:
        spans, size = [], 0
        for index, (span,) in _items(arrays, 1, len(self._layout.shards)):
            stored = self._layout.shards[index]
            if (
                span.dtype != np.int64
                or len(span) != 2
                or not 0 <= span[0] <= span[1] <= stored.rows
            ):
                raise RefusedError(f"shard {index} has no rows {span[:2].tolist()}")
            spans.append((index, *span.tolist()))
            size += int(span[1] - span[0]) * stored.row_bytes
        check_size(size, answer_bytes)
        return [torch.from_numpy(self._rank.take_rows(i, np.arange(*run))) for i, *run in spans]


def _items(arrays: list[Array], each: int, count: int) -> Iterator[tuple[int, Sequence[Array]]]:
    """The kernels or shards that the first array lists, with their `each` arrays."""
    if not arrays or arrays[0].dtype != np.int64 or len(arrays) != 1 + each * len(arrays[0]):
        raise RefusedError(f"{len(arrays)} arrays do not make a request of this kind")
    for position, index in enumerate(arrays[0].tolist()):
        if not 0 <= index < count:
            raise RefusedError(f"there is no kernel or shard {index}")
        yield index, arrays[1 + each * position : 1 + each * (position + 1)]


def _check_bags(kernel: KernelLayout, ids: Array, offsets: Array, weights: Array) -> None:
    if ids.dtype.kind != "i" or offsets.dtype != ids.dtype or weights.dtype.kind != "f":
        raise RefusedError(f"ids, offsets, weights: {ids.dtype}, {offsets.dtype}, {weights.dtype}")
    bags, slots = len(offsets) - 1, len(kernel.slots)
    if bags < 0 or (bags % slots if kernel.module.pooled else bags != slots):
        raise RefusedError(f"{len(offsets)} offsets do not make bags for {slots} features")
    if len(weights) != (len(ids) if kernel.module.is_weighted else 0):
        raise RefusedError(f"{len(weights)} weights do not go with {len(ids)} ids")


def _check_offsets(ids: Array, offsets: Array) -> None:
    falls = np.count_nonzero(offsets[1:] < offsets[:-1])
    if falls or offsets.item(0) != 0 or offsets.item(-1) != len(ids):
        raise RefusedError(f"the offsets do not rise from 0 to the {len(ids)} ids")


def _check_ids(ids: Array, offsets: Array, heights: Array) -> None:
    if not len(ids):
        return
    if (least := ids.min()) < ZERO_ROW:
        raise RefusedError(f"id {least} is out of range")
    bounds = offsets[:: (len(offsets) - 1) // len(heights)]
    used = bounds[:-1] < bounds[1:]
    largest = np.maximum.reduceat(ids, bounds[:-1][used])
    if (beyond := largest >= heights[used]).any():
        raise RefusedError(f"id {largest[beyond][0]} is out of range")


def check_size(size: int, announced: int) -> None:
    """gloo aborts a process that is sent more than it expects."""
    if size != announced:
        raise RefusedError(f"the answer has {size} bytes, and the header announced {announced}")
