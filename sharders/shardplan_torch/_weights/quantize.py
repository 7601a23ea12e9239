"""FBGEMM's row format: an FP16 scale and bias in front of packed integers, or plain floats.

"Whole rows" are uint8 tensors of full-width rows in this format, unpadded as on a CPU.
"""

import torch

from shardplan._schema import BITS, DataType, row_bytes, scale_bias_bytes

FLOAT_DTYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16}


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
