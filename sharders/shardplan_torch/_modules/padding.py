"""Padding rows: a SUM table's `padding_idx` can be kept for as long as that row is zeros."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from shardplan import BatchError, ModelError
from shardplan._schema import Module, Table
from shardplan_torch._fused.slots import Array
from shardplan_torch._rows.quantize import decoded
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._torchrec.collections import float_tables, is_float
from shardplan_torch._torchrec.plain import PLAIN


def padding_rows(spec: Module, collection: nn.Module) -> dict[str, int]:
    """The row that each table's bags skip, if it has one."""
    if not spec.pooled or not is_float(collection) or isinstance(collection, PLAIN):
        return {}  # a plain bag has a step that skips it
    return {
        name: table.padding_idx % table.num_embeddings
        for name, table in float_tables(collection).items()
        if table.padding_idx is not None
    }


def check_padding(spec: Module, rows: Mapping[str, int], weights: WeightSource) -> None:
    for table in spec.tables:
        row = rows.get(table.name)
        if row is not None and not (
            row < table.num_embeddings
            and _is_zeros(weights.read_ids(spec.path, table, np.array([row])), table)
        ):
            raise ModelError(
                f"module {spec.path!r} cannot be sharded: table {table.name!r} has "
                f"padding_idx={row}, which a sharded lookup would not skip. Set that row of its "
                "weights to zeros"
            )


def check_new_padding(table: Table, row: int | None, ids: Array, rows: Array) -> None:
    """Raises if these whole rows, in the table's type, would make its padding row other than
    zeros."""
    if (
        row is not None
        and (ids == row).any()
        and not _is_zeros(torch.tensor(rows[ids == row]), table)
    ):
        raise BatchError(f"id {row} is the padding_idx of table {table.name!r}, and stays zeros")


def _is_zeros(row: torch.Tensor, table: Table) -> bool:
    return not decoded(row.cpu(), table.data_type).any()
