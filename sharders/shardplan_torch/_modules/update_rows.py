"""Writes new rows into a model while it serves."""

from typing import Any

import numpy as np
import torch
from torch import nn

from shardplan import BatchError, InvalidRequestError, ModelError
from shardplan._schema import DataType, Table, find_table, scale_bias_bytes
from shardplan_torch._arguments import check_model
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._weights.quantize import quantize_rows


def update_rows(model: nn.Module, table: str, ids: Any, values: Any) -> None:
    """Quantizes float `values` of shape `[len(ids), embedding_dim]` and writes them at `ids`.

    `table` is a name, or `module.path:name`. Lookups may go on in other threads: each sees the
    whole update or none of it. Where an id is given twice, its last row wins. Bad ids, shapes or
    values change nothing, and no checkpoint is ever changed.
    """
    module, spec = _find(model, table)
    rows = _checked_ids(_tensor(ids, "ids"), spec)
    floats = _checked_values(_tensor(values, "values"), len(rows), spec)
    if not len(rows):
        return
    distinct, from_end = np.unique(rows.numpy()[::-1], return_index=True)
    floats = floats[torch.from_numpy(len(rows) - 1 - from_end)]
    data = quantize_rows(floats, spec.data_type)
    if (bad := _not_finite(floats, data, spec.data_type)).any():
        raise BatchError(
            f"the new row for id {distinct[bad.numpy().argmax()]} of table {spec.name!r} has a "
            f"value that is not finite, or is beyond the range of {spec.data_type}"
        )
    module.engine.rows.write(spec, torch.from_numpy(distinct), data)


def _find(model: nn.Module, name: str) -> tuple[ShardedCollection, Table]:
    check_model(model)
    modules = [module for module in model.modules() if isinstance(module, ShardedCollection)]
    if not modules:
        raise ModelError("the model has no sharded module: pass the one that shard() returned")
    tables = [(module, table) for module in modules for table in module.spec.tables]
    try:
        return tables[find_table([(module.spec, table) for module, table in tables], name)]
    except InvalidRequestError as error:
        raise ModelError(str(error)) from None


def _tensor(data: Any, name: str) -> torch.Tensor:
    try:
        return torch.as_tensor(data).detach().cpu()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise BatchError(f"{name} cannot be read as a tensor: {error}") from None


def _checked_ids(ids: torch.Tensor, table: Table) -> torch.Tensor:
    if ids.dim() != 1:
        raise BatchError(f"ids must have one dimension, not shape {list(ids.shape)}")
    if len(ids) and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise BatchError(f"ids must be integers, not {ids.dtype}")
    ids = ids.long()
    if len(bad := ids[(ids < 0) | (ids >= table.num_embeddings)]):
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
    return values.float()


def _not_finite(floats: torch.Tensor, data: torch.Tensor, data_type: DataType) -> torch.Tensor:
    """Which rows are not finite as stored: FP16 values, scales and biases may overflow."""
    bad = ~floats.isfinite().all(1)
    if data_type != DataType.FP32:
        halves = data[:, : scale_bias_bytes(data_type) or None].flatten().view(torch.float16)
        bad |= ~halves.view(len(data), -1).isfinite().all(1)
    return bad
