"""One weights file as a source of rows, with nothing that was published on top of it."""

from collections import defaultdict
from functools import cached_property

import torch

from shardplan._schema import Module, Table
from shardplan_torch._fused.row_order import RowOrder
from shardplan_torch._rows.quantize import FLOAT_DTYPES, quantize_table
from shardplan_torch._sources.source import StateTensor, Ties, WeightSource
from shardplan_torch._store.file_format import DENSE, STATE
from shardplan_torch._store.weights_file import WeightsFile


class FileWeights(WeightSource):
    """One weights file as a weight source. Float rows are quantized to the plan's type as they are
    read."""

    def __init__(self, file: WeightsFile) -> None:
        self.file, self.place, self.quantizer = file, file.storage.root, file.quantizer

    def check(self, module: Module) -> None:
        for table in module.tables:
            self.file.extent(module.path, table)

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        rows = self._stored_rows(module_path, table, start, stop)
        if (stored := self.file.extent(module_path, table).table.data_type) == table.data_type:
            return rows
        values, order = rows.view(FLOAT_DTYPES[stored]), self.order(module_path, table.name)
        return quantize_table(values, module_path, table, start, self.quantizer, order)

    def has_floats(self, module_path: str, table: Table) -> bool:
        return self.file.extent(module_path, table).table.data_type in FLOAT_DTYPES

    def own_row_bytes(self, module_path: str, table: Table) -> int:
        return self.file.extent(module_path, table).table.row_bytes

    def order(self, module_path: str, table: str, in_place: bool = True) -> RowOrder | None:
        return self.file.order(module_path, table, in_place)

    def step_state(self, module_path: str) -> dict[str, StateTensor]:
        return self._states.get(module_path, {})

    def dense(self) -> dict[str, StateTensor]:
        return {key: tensor for (_, key), tensor in self.file.tensors(DENSE).items()}

    def ties(self) -> Ties:
        return self.file.ties

    @cached_property
    def _states(self) -> dict[str | None, dict[str, StateTensor]]:
        states = defaultdict[str | None, dict[str, StateTensor]](dict)
        for (module, name), tensor in self.file.tensors(STATE).items():
            states[module][name] = tensor
        return states

    def _stored_rows(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        return self.file.read(module_path, table, start, stop)
