"""Weights taken from a model's own collections."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from shardplan import WeightsError
from shardplan._schema import Module, Table, row_bytes
from shardplan_torch._fused.row_order import RowOrder
from shardplan_torch._rows.quantize import quantize_table
from shardplan_torch._sources.source import StateTensor, WeightSource
from shardplan_torch._torchrec.collections import is_sharded, table_weights
from shardplan_torch._torchrec.steps import state_of


class ModuleWeights(WeightSource):
    """Rows from collections, by module path. Float ones are quantized as they are read."""

    def __init__(
        self, collections: Mapping[str, nn.Module], dense: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        self._dense = dense or {}
        modules: Mapping[str, Any] = collections
        # Taken now, so that a `reload` cannot change their order between two reads.
        self._sharded = {p: m.engine.rows for p, m in modules.items() if is_sharded(m)}
        self._weights = {
            p: table_weights(p, m) for p, m in collections.items() if not is_sharded(m)
        }
        self._collections = collections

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
            joined: torch.Tensor = sharded.read_stored(table.name, np.arange(start, stop))
            return joined
        rows = self._weights[module_path][table.name][start:stop]
        if rows.is_floating_point():
            return quantize_table(rows, module_path, table, start, self.quantizer)
        return rows[:, : row_bytes(table.data_type, table.embedding_dim, "cpu")]

    def has_floats(self, module_path: str, table: Table) -> bool:
        weights = self._weights.get(module_path)
        return weights is not None and weights[table.name].is_floating_point()

    def order(self, module_path: str, table: str, in_place: bool = True) -> RowOrder | None:
        sharded = self._sharded.get(module_path)
        return sharded.orders.get(table) if sharded else None

    def dense(self) -> dict[str, StateTensor]:
        return {key: StateTensor.of(x) for key, x in self._dense.items() if not x.is_meta}

    def step_state(self, module_path: str) -> dict[str, StateTensor]:
        state = state_of(module_path, self._collections[module_path])
        for name, tensor in state.items():
            if tensor.is_meta:
                raise WeightsError(
                    f"{name!r} of module {module_path!r} is on the meta device, so it has no "
                    "values. Use a model with its weights, or give weights=, a checkpoint"
                )
        return {name: StateTensor.of(tensor) for name, tensor in state.items()}
