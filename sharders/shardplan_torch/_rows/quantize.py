"""FBGEMM's row format: an FP16 scale and bias in front of packed integers, or plain floats.

"Whole rows" are uint8 tensors of full-width rows in this format, unpadded as on a CPU.
"""

import torch

from shardplan import WeightsError
from shardplan._schema import BITS, DataType, Table, row_bytes, scale_bias_bytes
from shardplan_torch._fused.row_order import RowOrder, id_at

FLOAT_DTYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16}
_LARGEST_HALF = torch.finfo(torch.float16).max
# CUDA kernels multiply a scale by 512 in FP16.
_CUDA_SCALE_LIMIT = 128


def quantize_rows(values: torch.Tensor, data_type: DataType) -> torch.Tensor:
    """Float rows as whole rows on the CPU, bit for bit what TorchRec's quantization gives."""
    values = values.detach().cpu()
    if data_type in FLOAT_DTYPES:
        return values.to(FLOAT_DTYPES[data_type]).contiguous().view(torch.uint8)
    values = values.float()
    header = scale_bias_bytes(data_type)
    data_bytes = row_bytes(data_type, values.shape[1], "cpu") - header
    if data_bytes % 2:
        # The quantizer wants an even number of bytes. Repeated columns keep a row's range.
        values = torch.cat([values, values[:, : 8 // BITS[data_type]]], dim=1)
    fused: torch.Tensor = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(
        values.contiguous(), BITS[data_type]
    )
    # The quantizer puts scale and bias last, and the lookup kernels read them first.
    return torch.cat([fused[:, -header:], fused[:, :data_bytes]], dim=1)


def decoded(rows: torch.Tensor, data_type: DataType) -> torch.Tensor:
    """The FP32 values of whole rows on the CPU."""
    if data_type in FLOAT_DTYPES:
        return rows.view(FLOAT_DTYPES[data_type]).float()
    header = scale_bias_bytes(data_type)
    values: torch.Tensor = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(
        torch.cat([rows[:, header:], rows[:, :header]], dim=1), BITS[data_type]
    )
    return values


def quantize_table(
    values: torch.Tensor, module: str, table: Table, start: int, order: RowOrder | None = None
) -> torch.Tensor:
    """`quantize_rows` for a table's stored rows from `start` on. A garbled row is an error."""
    rows = quantize_rows(values, table.data_type)
    if (garbled := first_garbled(values, rows, table.data_type)) is not None:
        low, high = values[garbled].detach().double().aminmax()
        raise WeightsError(
            f"row {id_at(order, start + garbled)} of table {table.name!r} of module {module!r} has "
            f"values from {low:g} to {high:g}, which {table.data_type} cannot hold. Mend the row, "
            "or give the table the data type FP32"
        )
    return rows


def first_garbled(values: torch.Tensor, rows: torch.Tensor, data_type: DataType) -> int | None:
    """The first of these quantized rows that does not stand for its `values`.

    A value, scale or bias beyond the stored type's range becomes infinite. The quantizer turns
    a NaN into some finite number.
    """
    values = values.detach().cpu()
    if data_type not in FLOAT_DTYPES:
        # A sum is not finite if any of its terms is not, and is much quicker to test.
        sums = _headers(rows).sum(1) + values.sum(1, dtype=torch.float32)
        return _first(~sums.isfinite())
    stored = rows.view(FLOAT_DTYPES[data_type])
    if stored.dtype == values.dtype or stored.sum(dtype=torch.float32).isfinite():
        return None
    return _first((stored.isinf() & values.isfinite()).any(1))


def cuda_fault(rows: torch.Tensor, data_type: DataType) -> tuple[int, str] | None:
    """The first of these whole rows that CUDA kernels would misread, and why. They decode integer
    rows in FP16, where the CPU uses FP32."""
    if data_type in FLOAT_DTYPES:
        return None
    scales, biases = _headers(rows).unbind(1)
    largest = biases + scales * (2 ** BITS[data_type] - 1)
    row = _first((scales.abs() >= _CUDA_SCALE_LIMIT) | (largest.abs() > _LARGEST_HALF))
    if row is None:
        return None
    return row, (
        f"spans {biases[row]:g} to {largest[row]:g} with a scale of {scales[row]:g}. CUDA kernels "
        f"read it as NaN or infinity, since they need a scale below {_CUDA_SCALE_LIMIT} and values "
        "within FP16's range. Mend the row, keep the table on a cpu group, or give it a float type"
    )


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An output in `dtype`, rounded as FBGEMM does on a CPU. To BF16 that is with ties away from
    zero, where torch's go to even."""
    if values.dtype is dtype:
        return values
    if dtype is torch.bfloat16 and values.is_floating_point():
        # A set lowest bit breaks a tie away from zero, and changes no other rounding.
        bits = values.float().view(torch.int32)
        values = (bits | ((bits >> 15) & 1)).view(torch.float32)
    return values.to(dtype)


def copy_columns(
    rows: torch.Tensor, data_type: DataType, first_column: int, columns: int, out: torch.Tensor
) -> None:
    """Writes some columns of whole rows to `out`, which has a shard's padded rows.

    A slice keeps its row's scale and bias, so it decodes to exactly the row's values.
    """
    header = scale_bias_bytes(data_type)
    start, end = row_bytes(data_type, first_column, "cpu"), row_bytes(data_type, columns, "cpu")
    if start == header:
        out[:, :end].copy_(rows[:, :end])
    else:
        out[:, :header].copy_(rows[:, :header])
        out[:, header:end].copy_(rows[:, start : start + end - header])
    out[:, end:].zero_()


def _headers(rows: torch.Tensor) -> torch.Tensor:
    """`[rows, 2]`: each integer row's scale and bias, as FP32 on the CPU."""
    return rows[:, :4].cpu().flatten().clone().view(torch.float16).view(-1, 2).float()


def _first(chosen: torch.Tensor) -> int | None:
    return int(chosen.nonzero()[0]) if chosen.any() else None
