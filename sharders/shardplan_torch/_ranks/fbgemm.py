"""One call of FBGEMM's table-batched lookup, with its arguments worked out in advance."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from numpy.typing import NDArray

from shardplan._schema import ROW_ALIGNMENT, DataType
from shardplan_torch._layout import KernelLayout, Stack
from shardplan_torch._ranks.protocol import ZERO_ROW

_TYPES_BY_WIDTH = (DataType.INT2, DataType.INT4, DataType.INT8, DataType.FP16, DataType.FP32)
# For one sample, FBGEMM's set-up of this many tables takes longer than renumbering the ids.
_MANY_SLOTS = 64


class Kernel:
    """A `KernelLayout` bound to its buffer. It calls the operator and not FBGEMM's module, which
    would own a second buffer, overwrite ids out of range, and take longer than a small lookup."""

    def __init__(self, layout: KernelLayout, buffer: torch.Tensor, compute_device: str) -> None:
        self.layout = layout
        self._operator = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function.default
        self._tables = _tables(layout.slots, buffer)
        pooling = PoolingMode.MEAN if layout.averages else PoolingMode.SUM
        self._pooling = int(pooling if layout.module.pooled else PoolingMode.NONE)
        self._options: tuple[object, ...] = (SparseType.from_dtype(layout.dtype).as_int(),)
        # Each argument costs time, and a CPU's layout is the default. There is no row cache,
        # but on CUDA even an empty one has to be on the device.
        if compute_device == "cuda":
            cache = buffer.new_empty(0, 0), buffer.new_empty(0, dtype=torch.int32)
            self._options += (*cache, ROW_ALIGNMENT[compute_device])
        self._first_rows = _first_rows(layout) if buffer.is_cpu else None
        self._as_one_table = _tables(layout.slots[:1], buffer)
        self._misreads_zero_row = buffer.is_cpu and any(s.columns == 1 for s in layout.slots)

    def __call__(
        self, ids: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        if self._misreads_zero_row and not (real := ids != ZERO_ROW).all():
            return self._only(real, ids, offsets, weights)
        if not ids.numel():
            # FBGEMM refuses an empty batch.
            shape = self.layout.answer_shape(0, offsets.numel())
            return torch.zeros(shape, dtype=self.layout.dtype, device=ids.device)
        arguments = offsets, self._pooling, weights, *self._options
        if self._first_rows is None or offsets.numel() > len(self._first_rows) + 1:
            answer: torch.Tensor = self._operator(*self._tables, ids, *arguments)
            return answer
        # One sample's bags, one below the other, are the same bytes as side by side.
        rows, bounds = ids.numpy(), offsets.numpy()
        stacked = self._first_rows.repeat(bounds[1:] - bounds[:-1])
        stacked += rows
        stacked[rows == ZERO_ROW] = ZERO_ROW
        bags: torch.Tensor = self._operator(
            *self._as_one_table, torch.from_numpy(stacked), *arguments
        )
        return bags.view(1, -1)

    def _only(
        self,
        real: torch.Tensor,
        ids: torch.Tensor,
        offsets: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        """The answer, with `ZERO_ROW` kept from the kernel. With AVX2 and no AVX-512, FBGEMM has a
        kernel of its own for rows of one column, which answers zeros for all ids after that one."""
        before = torch.nn.functional.pad(real.cumsum(0, dtype=offsets.dtype), (1, 0))
        answer = self(ids[real], before[offsets], None if weights is None else weights[real])
        if self.layout.module.pooled:
            return answer
        return answer.new_zeros(len(ids), answer.shape[1]).index_put_((real,), answer)


def _tables(slots: Sequence[Stack], buffer: torch.Tensor) -> tuple[object, ...]:
    """The operator's arguments up to the ids."""

    def tensor(values: list[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=buffer.device)

    location = EmbeddingLocation.HOST if buffer.is_cpu else EmbeddingLocation.DEVICE
    column_offsets = [0, *accumulate(slot.columns for slot in slots)]
    return (
        buffer,
        tensor([], torch.uint8),  # no managed memory
        tensor([location.value] * len(slots), torch.int32),
        tensor([slot.shards[0].byte_offset for slot in slots], torch.int64),
        tensor([SparseType[slot.data_type].as_int() for slot in slots], torch.uint8),
        tensor(column_offsets, torch.int32),
        column_offsets[-1],
        *(
            max((slot.columns for slot in slots if slot.data_type == data_type), default=0)
            for data_type in _TYPES_BY_WIDTH
        ),
    )


def _first_rows(layout: KernelLayout) -> NDArray[np.int64] | None:
    """Where each slot starts in one table of them all, if they are alike and many."""
    slots = layout.slots
    alike = len({(slot.data_type, slot.columns) for slot in slots}) == 1
    if not (layout.module.pooled and alike and len(slots) >= _MANY_SLOTS):
        return None
    starts = np.array([slot.shards[0].byte_offset for slot in slots], np.int64)
    rows: NDArray[np.int64] = (starts - starts[0]) // slots[0].shards[0].row_bytes
    return rows
