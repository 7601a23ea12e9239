"""A worker's shards, and the checks that stand between a request and their kernels.

The kernels trust their arguments, so nothing reaches them that could read out of bounds.
"""

import numpy as np
import torch

from shardplan_torch._fused.batch_loops import compiled_check
from shardplan_torch._fused.copy_loop import compiled_copy
from shardplan_torch._fused.slots import ZERO_ROW, Array
from shardplan_torch._layout import KernelLayout
from shardplan_torch._ranks.fused import FusedKernel
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._ranks.protocol import Job
from shardplan_torch._remote.stored_rows import Forms
from shardplan_torch._remote.wire import RefusedError


class Shards:
    """A worker's request handlers. Each takes the arrays, and the answer's announced bytes."""

    def __init__(self, rank: LocalRank) -> None:
        self._rank, self._layout = rank, rank.layout
        self._heights = [np.array([slot.rows for slot in k.slots]) for k in rank.layout.kernels]
        self._forms = [Forms(k, rank.layout.compute_device) for k in rank.layout.kernels]
        # One compiled call clears a good job. The checks in numpy say what is wrong with any other.
        self._is_sound = compiled_check()
        compiled_copy()

    def look_up(self, arrays: list[Array], answer_bytes: int) -> bytes:
        jobs, size = [], 0
        for position, index in enumerate(_listed(arrays, 4, len(self._forms))):
            ids, offsets, weights, as_rows = arrays[1 + 4 * position : 5 + 4 * position]
            forms, heights = self._forms[index], self._heights[index]
            _check_bags(forms.kernel, ids, offsets, weights)
            if not self._is_sound(ids, offsets, heights):
                _check_offsets(ids, offsets)
                _check_ids(ids, offsets, heights)
            if len(as_rows):
                _check_marks(as_rows, len(heights) * forms.may_send_rows)
            job = Job(index, ids, offsets, weights if len(weights) else None)
            jobs.append((job, as_rows))
            size += forms.of(job, as_rows).size_bytes
        _check_size(size, answer_bytes)
        whole = iter(self._rank.start([j for j, rows in jobs if not len(rows)], True).collect())
        parts = []
        for job, as_rows in jobs:
            if len(as_rows) and isinstance(kernel := self._rank.kernels[job.kernel], FusedKernel):
                parts += kernel.with_stored_rows(job, as_rows)
            else:
                parts.append(next(whole))
        return b"".join([x.contiguous().view(torch.uint8).numpy().data for x in parts if x.numel()])

    def read(self, arrays: list[Array], answer_bytes: int) -> bytes:
        indexes, rows = _listed(arrays, 1, len(self._layout.shards)), arrays[-1]
        if len(indexes) != 1 or rows.dtype != np.int64:
            raise RefusedError("a read takes one shard, and its rows as int64")
        stored = self._layout.shards[indexes[0]]
        if len(beyond := rows[(rows < 0) | (rows >= stored.rows)]):
            raise RefusedError(f"shard {stored.index} has no row {beyond[0]}")
        _check_size(len(rows) * stored.row_bytes, answer_bytes)
        return self._rank.take_rows(stored.index, rows).tobytes()


def _listed(arrays: list[Array], each: int, count: int) -> list[int]:
    """The kernels or shards that the first array lists. `each` arrays follow for each."""
    if not arrays or arrays[0].dtype != np.int64 or len(arrays) != 1 + each * len(arrays[0]):
        raise RefusedError(f"{len(arrays)} arrays do not make a request of this kind")
    indexes: list[int] = arrays[0].tolist()
    for index in indexes:
        if not 0 <= index < count:
            raise RefusedError(f"there is no kernel or shard {index}")
    return indexes


def _check_marks(as_rows: Array, count: int) -> None:
    if as_rows.dtype != np.bool_ or len(as_rows) != count or as_rows.view(np.uint8).max() > 1:
        raise RefusedError(f"{len(as_rows)} marks do not say which of {count} slots go as rows")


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


def _check_size(size: int, announced: int) -> None:
    """Refuses an answer of another size than was announced, since the worker's limits were applied
    to that."""
    if size != announced:
        raise RefusedError(f"the answer has {size} bytes, and the header announced {announced}")
