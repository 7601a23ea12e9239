"""Checks and quantizes the rows that `update_rows` and a publisher are given."""

from typing import Any

import numpy as np
import torch

from shardplan import BatchError
from shardplan._schema import DataType, Table
from shardplan_torch._fused.id_map import Array
from shardplan_torch._rows.quantize import (
    FLOAT_DTYPES,
    Quantizer,
    decoded,
    first_garbled,
    quantize_rows,
)


def checked_rows(table: Table, ids: Any, values: Any, are_raw: bool = False) -> tuple[Array, Array]:
    """Distinct, rising ids and their FP32 rows. Where an id is given twice, its last row wins."""
    ids = _checked_ids(as_tensor(ids, "ids"), table, are_raw)
    values = _checked_values(as_tensor(values, "values"), len(ids), table)
    return last_of_each(ids.numpy(), values.numpy())


def last_of_each(ids: Array, rows: Array) -> tuple[Array, Array]:
    distinct, from_end = np.unique(ids[::-1], return_index=True)
    return distinct, rows[len(ids) - 1 - from_end]


def quantized(ids: Array, floats: Array, table: Table, quantizer: Quantizer) -> Array:
    """Whole rows in the table's type. One that this cannot hold is an error."""
    values = torch.from_numpy(np.require(floats, requirements="W"))
    rows = quantize_rows(values, table.data_type, quantizer).numpy()
    check_storable(ids, values, rows, table)
    return rows


def check_storable(ids: Array, values: torch.Tensor, rows: Array, table: Table) -> None:
    """Raises unless these quantized rows stand for their values, and those are finite."""
    bad = first_garbled(values, torch.from_numpy(rows), table.data_type)
    if table.data_type in FLOAT_DTYPES and not values.sum(dtype=torch.float32).isfinite():
        bad = next(iter((~values.isfinite()).any(1).nonzero()[:, 0].tolist()), bad)
    if bad is not None:
        raise BatchError(
            f"the new row for id {ids[bad]} of table {table.name!r} has a value that is not "
            f"finite, or is beyond the range of {table.data_type}"
        )


def requantized(
    ids: Array, rows: Array, data_type: DataType, table: Table, quantizer: Quantizer
) -> Array:
    """Whole rows in the table's type, from whole rows of `data_type`."""
    if data_type == table.data_type:
        return rows
    floats = decoded(torch.tensor(rows, device="cpu"), data_type).numpy()
    return quantized(ids, floats, table, quantizer)


def as_tensor(data: Any, name: str) -> torch.Tensor:
    try:
        return torch.as_tensor(data).detach().cpu().to_dense()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise BatchError(f"{name} cannot be read as a tensor: {error}") from None


def _checked_ids(ids: torch.Tensor, table: Table, are_raw: bool) -> torch.Tensor:
    if ids.dim() != 1:
        raise BatchError(f"ids must have one dimension, not shape {list(ids.shape)}")
    if len(ids) and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise BatchError(f"ids must be integers, not {ids.dtype}")
    ids = ids.long()
    if not are_raw and len(bad := ids[(ids < 0) | (ids >= table.num_embeddings)]):
        raise BatchError(
            f"id {int(bad[0])} is out of range: table {table.name!r} has rows "
            f"0 to {table.num_embeddings - 1}"
        )
    return ids


def _checked_values(values: torch.Tensor, count: int, table: Table) -> torch.Tensor:
    shape = [count, table.embedding_dim]
    if list(values.shape) != shape and (count or values.numel()):
        raise BatchError(
            f"values for {count} ids of table {table.name!r} must have shape {shape}, "
            f"not {list(values.shape)}"
        )
    if not values.is_floating_point():
        raise BatchError(f"values must be floats, not {values.dtype}")
    return values.float().reshape(shape)
