"""FBGEMM's row format: an FP16 scale and bias in front of packed integers, or plain floats.

"Whole rows" are uint8 tensors of full-width rows in this format, unpadded as on a CPU.
"""

from typing import Any, Literal, get_args

import torch

from shardplan import InvalidRequestError, WeightsError
from shardplan._schema import BITS, DataType, Table, row_bytes, scale_bias_bytes
from shardplan_torch._fused.refit_loop import compiled_refit
from shardplan_torch._fused.row_order import RowOrder, id_at

#: How an integer row gets its scale and bias: from its range, or by least squares.
Quantizer = Literal["minmax", "refit"]
FLOAT_DTYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16}
_LARGEST_HALF = torch.finfo(torch.float16).max
# CUDA kernels multiply a scale by 512 in FP16.
_CUDA_SCALE_LIMIT = 128


def checked_quantizer(given: Any) -> Quantizer:
    if given not in get_args(Quantizer):
        raise InvalidRequestError.at("quantizer", f'is "minmax" or "refit", not {given!r}')
    return given  # type: ignore[no-any-return]


def quantize_rows(
    values: torch.Tensor, data_type: DataType, quantizer: Quantizer = "minmax"
) -> torch.Tensor:
    """Float rows as whole rows on the CPU. "minmax" gives TorchRec's, bit for bit."""
    values = values.detach().cpu().resolve_neg()
    if data_type in FLOAT_DTYPES:
        return values.to(FLOAT_DTYPES[data_type]).contiguous().view(torch.uint8)
    values = values.float()
    if quantizer == "refit" and len(values):
        return _refitted(values.contiguous(), quantize_rows(values, data_type), data_type)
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


def _refitted(values: torch.Tensor, rows: torch.Tensor, data_type: DataType) -> torch.Tensor:
    """These min-max rows, each replaced where a fitted scale and bias come nearer to its values."""
    lines, fitted = _headers(rows), rows.clone()
    arrays = lines.numpy().ravel(), fitted.numpy().ravel()
    compiled_refit()(values.numpy().ravel(), values.shape[1], BITS[data_type], *arrays)
    fitted[:, :4] = lines.half().view(torch.uint8)
    is_unfit = _is_beyond_cuda(fitted, data_type)
    fitted[is_unfit] = rows[is_unfit]
    return fitted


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
    values: torch.Tensor,
    module: str,
    table: Table,
    start: int,
    quantizer: Quantizer,
    order: RowOrder | None = None,
) -> torch.Tensor:
    """`quantize_rows` for a table's stored rows from `start` on. A garbled row is an error."""
    rows = quantize_rows(values, table.data_type, quantizer)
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
    if (row := _first(_is_beyond_cuda(rows, data_type))) is None:
        return None
    scale, bias = _headers(rows)[row]
    largest = bias + scale * (2 ** BITS[data_type] - 1)
    return row, (
        f"spans {bias:g} to {largest:g} with a scale of {scale:g}. CUDA kernels "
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


def _is_beyond_cuda(rows: torch.Tensor, data_type: DataType) -> torch.Tensor:
    scales, biases = _headers(rows).unbind(1)
    largest = biases + scales * (2 ** BITS[data_type] - 1)
    is_steep = scales.abs() >= _CUDA_SCALE_LIMIT
    return is_steep.logical_or(largest.abs() > _LARGEST_HALF)


def _headers(rows: torch.Tensor) -> torch.Tensor:
    """`[rows, 2]`: each integer row's scale and bias, as FP32 on the CPU."""
    return rows[:, :4].cpu().flatten().clone().view(torch.float16).view(-1, 2).float()


def _first(chosen: torch.Tensor) -> int | None:
    return int(chosen.nonzero()[0]) if chosen.any() else None
