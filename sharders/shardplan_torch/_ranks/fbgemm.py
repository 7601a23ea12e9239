"""FBGEMM's table-batched lookup: the kernel of cuda ranks, real or emulated."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode

from shardplan._schema import ROW_ALIGNMENT, DataType
from shardplan_torch._fused.slots import ZERO_ROW
from shardplan_torch._layout import KernelLayout
from shardplan_torch._ranks.protocol import Job
from shardplan_torch._rows.quantize import rounded
from shardplan_torch._transfer import move

_TYPES_BY_WIDTH = (DataType.INT2, DataType.INT4, DataType.INT8, DataType.FP16, DataType.FP32)
_LOOKUP = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function.default
_OLDEST_ON_PYPI = (8, 0)
# A CUDA kernel gives each bag to one warp, so a sequence job is cut into bags of this many ids.
_IDS_PER_WARP = 8

# A table as FBGEMM is told of it: its type, its columns, and its byte offset in the buffer.
_Table = tuple[DataType, int, int]


class FbgemmKernel:
    """A `KernelLayout` bound to its buffer. It calls the operator and not FBGEMM's module, which
    would own a second buffer, overwrite ids out of range, and take longer than a small lookup."""

    def __init__(self, layout: KernelLayout, buffer: torch.Tensor) -> None:
        self._layout, self._device = layout, buffer.device
        tables = [(s.data_type, s.columns, s.shards[0].byte_offset) for s in layout.slots]
        self._tables = _table_arguments(tables, buffer)
        pooling = PoolingMode.MEAN if layout.averages else PoolingMode.SUM
        self._pooling = int(pooling if layout.module.pooled else PoolingMode.NONE)
        self._options = _options(layout.dtype if buffer.is_cpu else _dtype_on_gpu(layout), buffer)
        self._misreads_zero_row = buffer.is_cpu and any(s.columns == 1 for s in layout.slots)

    def __call__(self, job: Job) -> torch.Tensor:
        ids, offsets = torch.from_numpy(job.ids), torch.from_numpy(job.offsets)
        offsets = offsets if self._layout.module.pooled else _short_bags(offsets)
        weights = None if job.weights is None else move(torch.from_numpy(job.weights), self._device)
        ids, offsets = move(ids.int(), self._device), move(offsets.int(), self._device)
        return self._look_up(ids, offsets, weights)

    def _look_up(
        self, ids: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        shape = self._layout.answer_shape(ids.numel(), offsets.numel())
        if self._misreads_zero_row and not (real := ids != ZERO_ROW).all():
            return self._only(real, ids, offsets, weights)
        if not ids.numel():  # FBGEMM refuses an empty batch
            return torch.zeros(shape, dtype=self._layout.dtype, device=ids.device)
        answer = _LOOKUP(*self._tables, ids, offsets, self._pooling, weights, *self._options)
        return rounded(answer, self._layout.dtype)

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
        answer = self._look_up(
            ids[real], before[offsets], None if weights is None else weights[real]
        )
        if self._layout.module.pooled:
            return answer
        return answer.new_zeros(len(ids), answer.shape[1]).index_put_((real,), answer)


def gpu_fault(device: torch.device) -> str | None:
    """Why FBGEMM cannot look up on this GPU. It is tried, since builds differ in what they have."""
    try:
        buffer = torch.zeros(128, dtype=torch.uint8, device=device)
        offsets = torch.arange(2, dtype=torch.int32, device=device)
        tables = _table_arguments([(DataType.INT8, 4, 0)], buffer)
        options = _options(torch.float32, buffer)
        _LOOKUP(*tables, offsets[:1], offsets, int(PoolingMode.SUM), None, *options)
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        major, minor = capability = torch.cuda.get_device_capability(device)
        cure = "Check that FBGEMM's CUDA build is installed, with `shardplan doctor`"
        if capability < _OLDEST_ON_PYPI:
            cure = "PyPI's FBGEMM has kernels only from sm_80 on: build it from source for this GPU"
        gpu = f"{device} ({torch.cuda.get_device_name(device)}, sm_{major}{minor})"
        return f"FBGEMM's lookup fails on {gpu}: {str(error).partition(chr(10))[0]}. {cure}"
    return None


def gpu_faults() -> list[str | None]:
    return [gpu_fault(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]


def _dtype_on_gpu(layout: KernelLayout) -> torch.dtype:
    """The type to ask a CUDA kernel for. The answer is converted afterwards."""
    if layout.stacks[0].data_type == DataType.INT2:
        # With an FP32 output it writes only 4 of each 16 columns. INT2 tables have their own call.
        return torch.float16
    # It rounds to BF16 with ties to even, and the CPU with ties away from zero.
    return torch.float32 if layout.dtype is torch.bfloat16 else layout.dtype


def _options(dtype: torch.dtype, buffer: torch.Tensor) -> tuple[object, ...]:
    """The operator's arguments after the weights. An empty row cache must be on the device too."""
    cache = buffer.new_empty(0, 0), buffer.new_empty(0, dtype=torch.int32)
    return SparseType.from_dtype(dtype).as_int(), *cache, ROW_ALIGNMENT["cuda"]


def _table_arguments(tables: Sequence[_Table], buffer: torch.Tensor) -> tuple[object, ...]:
    """The operator's arguments up to the ids."""

    def tensor(values: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=buffer.device)

    location = EmbeddingLocation.HOST if buffer.is_cpu else EmbeddingLocation.DEVICE
    data_types, widths, byte_offsets = zip(*tables, strict=True)
    column_offsets = [0, *accumulate(widths)]
    return (
        buffer,
        tensor([], torch.uint8),  # no managed memory
        tensor([location.value] * len(tables), torch.int32),
        tensor(byte_offsets, torch.int64),
        tensor([SparseType[data_type].as_int() for data_type in data_types], torch.uint8),
        tensor(column_offsets, torch.int32),
        column_offsets[-1],
        *(max((w for t, w, _ in tables if t == wanted), default=0) for wanted in _TYPES_BY_WIDTH),
    )


def _short_bags(offsets: torch.Tensor) -> torch.Tensor:
    """One bag per slot, cut into equally many short ones per slot."""
    longest = int(offsets.diff().max())
    steps = torch.arange(0, longest + 1, _IDS_PER_WARP, dtype=offsets.dtype, device=offsets.device)
    starts = torch.minimum(offsets[:-1, None] + steps, offsets[1:, None])
    return torch.cat([starts.flatten(), offsets[-1:]])
