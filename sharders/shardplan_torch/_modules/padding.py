"""Padding rows: a SUM table's `padding_idx` can be kept for as long as that row is zeros."""

import torch
from torch import nn

from shardplan import ModelError
from shardplan._schema import Module
from shardplan_torch._torchrec.collections import float_tables, is_float
from shardplan_torch._torchrec.plain import PLAIN
from shardplan_torch._transfer import HOST
from shardplan_torch._weights.quantize import quantize_rows
from shardplan_torch._weights.source import WeightSource


def padding_rows(spec: Module, collection: nn.Module) -> dict[str, int]:
    """The row that each table's bags skip, if it has one."""
    if not spec.pooled or not is_float(collection) or isinstance(collection, PLAIN):
        return {}  # a plain bag has a step that skips it
    return {
        name: table.padding_idx % table.num_embeddings
        for name, table in float_tables(collection).items()
        if table.padding_idx is not None
    }


def check_padding(spec: Module, collection: nn.Module, weights: WeightSource) -> None:
    if rows := padding_rows(spec, collection):
        weights.check(spec)
    for table in spec.tables:
        if (row := rows.get(table.name)) is None:
            continue
        zeros = quantize_rows(torch.zeros(1, table.embedding_dim, device=HOST), table.data_type)
        if not weights.read(spec.path, table, row, row + 1).cpu().equal(zeros):
            raise ModelError(
                f"module {spec.path!r} cannot be sharded: table {table.name!r} has "
                f"padding_idx={row}, which a sharded lookup would not skip. Set that row of its "
                "weights to zeros"
            )
