"""FBGEMM's row format: an FP16 scale and bias in front of packed integers, or plain floats.

"Whole rows" are uint8 tensors of full-width rows in this format, without padding.
"""

import torch

from shardplan._schema import BITS, DataType, scale_bias_bytes

FLOAT_DTYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16}


def whole_row_bytes(columns: int, data_type: DataType) -> int:
    return scale_bias_bytes(data_type) + _data_bytes(columns, data_type)


def quantize_rows(values: torch.Tensor, data_type: DataType) -> torch.Tensor:
    """Float rows as whole rows on the CPU, bit for bit what TorchRec's quantization gives."""
    values = values.detach().cpu()
    if data_type in FLOAT_DTYPES:
        return values.to(FLOAT_DTYPES[data_type]).contiguous().view(torch.uint8)
    values = values.float()
    data_bytes = _data_bytes(values.shape[1], data_type)
    if data_bytes % 2:
        # The quantizer wants an even number of bytes. Repeated columns keep a row's range.
        values = torch.cat([values, values[:, : 8 // BITS[data_type]]], dim=1)
    fused: torch.Tensor = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(
        values.contiguous(), BITS[data_type]
    )
    # The quantizer puts scale and bias last, and the lookup kernels read them first.
    return torch.cat([fused[:, -scale_bias_bytes(data_type) :], fused[:, :data_bytes]], dim=1)


def copy_columns(
    rows: torch.Tensor, data_type: DataType, first_column: int, columns: int, out: torch.Tensor
) -> None:
    """Writes some columns of whole rows to `out`, which has a shard's padded rows.

    A slice keeps its row's scale and bias, so it decodes to exactly the row's values.
    """
    header = scale_bias_bytes(data_type)
    start = header + _data_bytes(first_column, data_type)
    width = _data_bytes(columns, data_type)
    if start == header:
        out[:, : header + width].copy_(rows[:, : header + width])
    else:
        out[:, :header].copy_(rows[:, :header])
        out[:, header : header + width].copy_(rows[:, start : start + width])
    out[:, header + width :].zero_()


def _data_bytes(columns: int, data_type: DataType) -> int:
    return columns * BITS[data_type] // 8
