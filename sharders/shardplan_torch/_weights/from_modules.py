"""Weights taken from a model's own collections."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardplan import WeightsError
from shardplan._schema import Module, Table
from shardplan_torch._torchrec.collections import float_weight, is_float, is_sharded
from shardplan_torch._weights.quantize import quantize_rows, whole_row_bytes
from shardplan_torch._weights.source import WeightSource


class ModuleWeights(WeightSource):
    """Float collections are quantized piece by piece; the others are copied as they are."""

    def __init__(self, collections: Mapping[str, nn.Module]) -> None:
        self._sharded: dict[str, Any] = {p: m for p, m in collections.items() if is_sharded(m)}
        self._weights = {
            path: _weights_by_table(module)
            for path, module in collections.items()
            if path not in self._sharded
        }

    def check(self, module: Module) -> None:
        if module.path in self._sharded:
            return
        for table in module.tables:
            weight = self._weights[module.path][table.name]
            where = f"table {table.name!r} of module {module.path!r}"
            if weight.is_meta:
                raise WeightsError(
                    f"{where} is on the meta device, so it has no values. Use a model with its "
                    "weights, or give shard() weights=folder, a checkpoint from save_weights()"
                )
            shape = (table.num_embeddings, table.embedding_dim)
            if weight.is_floating_point() and weight.shape != shape:
                raise WeightsError(
                    f"{where} has weights of shape {tuple(weight.shape)}; its config says {shape}"
                )

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        if sharded := self._sharded.get(module_path):
            joined: torch.Tensor = sharded.read_rows(table.name, start, stop)
            return joined
        rows = self._weights[module_path][table.name][start:stop]
        if rows.is_floating_point():
            return quantize_rows(rows, table.data_type)
        return rows[:, : whole_row_bytes(table.embedding_dim, table.data_type)]

    def close(self) -> None:
        self._sharded, self._weights = {}, {}


def _weights_by_table(module: Any) -> dict[str, torch.Tensor]:
    if is_float(module):
        pooled = hasattr(module, "embedding_bags")
        names = module.embedding_bags if pooled else module.embeddings
        return {name: float_weight(module, name) for name in names}
    # The kernels' own buffers are what the module answers from, and they have one layout
    # whether or not the state dict splits scale and bias off.
    return {
        name: rows
        for kernel in module._emb_modules
        for (name, *_), (rows, _) in zip(
            kernel.embedding_specs,
            kernel.split_embedding_weights(split_scale_shifts=False),
            strict=True,
        )
    }
