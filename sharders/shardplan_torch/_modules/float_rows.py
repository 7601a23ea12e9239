"""A plain embedding's `weight`: its served rows as floats, for code that scores all items."""

import numpy as np
import torch

from shardplan_torch._fused.slots import Array
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._rows.quantize import decoded, rounded
from shardplan_torch._sources.source import chunks


class FloatRows:
    """A table's rows as floats, decoded once. After that only the rows that change are, inside the
    closed gate."""

    def __init__(self, engine: Engine, dtype: torch.dtype) -> None:
        (self._table,), self._engine = engine.outputs.module.tables, engine
        shape = self._table.num_embeddings, self._table.embedding_dim
        with torch.inference_mode(False):
            self.values = torch.empty(shape, dtype=dtype, device=engine.device)
        for start, stop in chunks(self._table, 0, shape[0]):
            self.values[start:stop] = self._decoded(np.arange(start, stop))

    def refresh(self, ids: Array) -> None:
        self._settle()
        self.values[torch.tensor(ids, device=self.values.device)] = self._decoded(ids)
        self._settle()

    def _decoded(self, ids: Array) -> torch.Tensor:
        """The rows as floats, rounded as a lookup's answer is."""
        rows = decoded(self._engine.rows.read_ids(self._table.name, ids), self._table.data_type)
        return rounded(rows, self._engine.dtype).to(self.values)

    def _settle(self) -> None:
        if self.values.is_cuda:  # calls that have returned may still be running on other streams
            torch.cuda.synchronize(self.values.device)
