"""What FBGEMM allocates for a shard, and which shards its kernels take."""

from typing import TYPE_CHECKING, TypeVar

from shardplan._schema.enums import DataType, OutputType

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_Rank = TypeVar("_Rank")
#: One shard's figure, or an array of them in the cost model.
_Count = TypeVar("_Count", int, "NDArray[np.int64]")

BITS = {DataType.INT8: 8, DataType.INT4: 4, DataType.INT2: 2, DataType.FP16: 16, DataType.FP32: 32}
OUTPUT_BYTES = {OutputType.FP32: 4, OutputType.FP16: 2, OutputType.BF16: 2}
ROW_ALIGNMENT = {"cpu": 1, "cuda": 16}
SHARD_ALIGNMENT = 128
#: What a disk group reads at a time, and what its figures are for.
PAGE_BYTES = 4096
# The kernels read a row in 32-bit words.
WORD_BYTES = 4
#: The most rows of a table on one rank, and the most elements in a kernel call's output. CUDA
#: kernels count both in 32 bits: a larger id reads another row, and a larger output raises.
MAX_COUNT = {"cpu": 2**62, "cuda": 2**31 - 1}
_CUDA_MAX_ROW_BYTES = {DataType.INT2: 1024, DataType.INT4: 2048, DataType.INT8: 4096}
_CUDA_MAX_FLOAT_ROW_BYTES = 8192
# The most lines of 128 bytes in a row of each size class but the last.
_SIZE_CLASSES = {DataType.FP16: (2, 4, 8, 16, 32), DataType.FP32: (4, 16)}
#: The CPU lookup counts its work in columns read or written, and this many more for each id or bag.
OVERHEAD_COLUMNS = 64
#: It uses one thread for each this much work, since waking one takes some 100 µs.
WORK_PER_THREAD = 2 << 20
#: A worker sends stored rows in place of their answer if that saves this much, which pays for
#: decoding them in the launcher.
LEAST_SAVED_BYTES = 64 << 10
#: What a process of the runtime takes before it holds a shard, most of it for torch and Numba.
PROCESS_BYTES = 512 << 20
#: The launchers that one worker serves.
MOST_LAUNCHERS = 256


def scale_bias_bytes(data_type: DataType) -> int:
    """The bytes of a row's scale and bias. An integer row starts with an FP16 scale and bias, in
    each column-wise shard again."""
    return 4 if BITS[data_type] <= 8 else 0


def padded_row_bytes(columns: _Count, bits: _Count, scale_bias: _Count, align: _Count) -> _Count:
    """One stored row: its packed elements, its scale and bias, and padding up to `align`."""
    return -(-(columns * bits // 8 + scale_bias) // align) * align


def padded_shard_bytes(rows: _Count, bytes_per_row: _Count) -> _Count:
    return -(-rows * bytes_per_row // SHARD_ALIGNMENT) * SHARD_ALIGNMENT


def row_bytes(data_type: DataType, columns: int, compute_device: str) -> int:
    alignment = ROW_ALIGNMENT[compute_device]
    return padded_row_bytes(columns, BITS[data_type], scale_bias_bytes(data_type), alignment)


def shard_bytes(data_type: DataType, rows: int, columns: int, compute_device: str) -> int:
    return padded_shard_bytes(rows, row_bytes(data_type, columns, compute_device))


def column_step(data_type: DataType) -> int:
    """The number of columns that a shard's width must be a multiple of. A whole row on a CPU may be
    any width."""
    return 8 * WORD_BYTES // BITS[data_type]


def kernel_call(
    pooled: bool, columns: int, copies: tuple[_Rank, ...]
) -> tuple[int, tuple[_Rank, ...]]:
    """What a module's shards on one rank must share, to be read by one kernel call.

    A call has one batch size, which depends on the ranks that hold `copies` of a data-parallel
    table. For sequences it also has one width.
    """
    return 0 if pooled else columns, copies


def max_columns(data_type: DataType, compute_device: str) -> int | None:
    """The widest shard that the device's kernels take, if they have a limit."""
    if compute_device == "cpu":
        return None
    limit = _CUDA_MAX_ROW_BYTES.get(data_type, _CUDA_MAX_FLOAT_ROW_BYTES)
    return (limit - scale_bias_bytes(data_type)) * 8 // BITS[data_type]


def width_fault(data_type: DataType, dim: int, columns: int, compute_device: str) -> str | None:
    """Why the kernel would refuse a shard of `columns` out of `dim`, if it would."""
    step = column_step(data_type)
    if columns % step and (columns != dim or compute_device == "cuda"):
        return (
            f"{compute_device} kernels need a multiple of {step} {data_type} columns, not {columns}"
        )
    limit = max_columns(data_type, compute_device)
    if limit is not None and columns > limit:
        return f"{compute_device} kernels take at most {limit} {data_type} columns, not {columns}"
    return None


def cuda_kernels(data_type: DataType, columns: int) -> int:
    """How many kernels a CUDA call launches for a type: one for each size class up to its widest
    row's. The classes are those of FBGEMM 1.8's `..._split_nbit_host_template.cu`."""
    lines = -(-row_bytes(data_type, columns, "cuda") // 128)
    return 1 + sum(lines > most for most in _SIZE_CLASSES.get(data_type, (1, 2, 4, 8, 16)))
