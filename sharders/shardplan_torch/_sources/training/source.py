"""A training checkpoint as a source of a plan's tables."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from shardplan._schema import DataType, Module, Table, row_bytes
from shardplan_torch._bucket.place import matching
from shardplan_torch._rows.quantize import FLOAT_DTYPES, quantize_table
from shardplan_torch._sources.source import Key, StateTensor, Ties, WeightSource
from shardplan_torch._sources.training.keys import Wanted, dense_keys, find_keys, wanted_table
from shardplan_torch._sources.training.quantized import QuantizedRows
from shardplan_torch._sources.training.step_keys import StepKeys, as_state, module_prefix
from shardplan_torch._sources.training.tensors import SavedState

FLOAT_ROWS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class _SavedRows(NamedTuple):
    """One table in the checkpoint."""

    read: Callable[[int, int], torch.Tensor]  # floats, or else whole rows of `integer_type`
    integer_type: DataType | None = None


class TrainingWeights(WeightSource):
    """Rows from a trainer's checkpoint. Float ones are quantized as they are read.

    Give it all the modules that will be read, since their keys are matched together.
    """

    def __init__(self, state: SavedState, modules: Iterable[Module] = ()) -> None:
        self.state, self.place, self._step_keys = state, state.path, StepKeys(state)
        self._modules = {module.path: module for module in modules}
        self._tables: dict[tuple[str, str], _SavedRows] = {}
        self._keys: dict[tuple[str, str], str] = {}

    def check(self, module: Module) -> None:
        if any((module.path, table.name) not in self._tables for table in module.tables):
            self._modules[module.path] = module
            self._find_tables()
        for table in module.tables:
            self._rows(module.path, table)

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        rows = self._rows(module_path, table).read(start, stop)
        if not rows.is_floating_point():
            return rows
        return quantize_table(rows, module_path, table, start, self.quantizer)

    def has_floats(self, module_path: str, table: Table) -> bool:
        return not self._tables[module_path, table.name].integer_type

    def floats(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        """These rows as the trainer has them."""
        if (rows := self._tables[module_path, table.name]).integer_type:
            raise self.state.error(
                f"has table {table.name!r} as {rows.integer_type}, not as floats"
            )
        return rows.read(start, stop)

    def key_of(self, module_path: str, table: str) -> str:
        return self._keys[module_path, table]

    def step_state(self, module_path: str) -> dict[str, StateTensor]:
        self.check(self._modules[module_path])
        table = self._modules[module_path].tables[0]
        return self._step_keys.state_beside(self._keys[module_path, table.name])

    def dense(self) -> dict[str, StateTensor]:
        """All else that is under the model's prefix, by its key in the model. A tensor that was on
        the meta device, or of which one rank saved only its part, is left out."""
        return {
            name: as_state(self.state.intact(key, "a dense layer"))
            for name, key in self._dense_keys().items()
            if self.state.tensors[key].is_covered()
        }

    def ties(self) -> Ties:
        groups: dict[object, list[Key]] = {}
        dense = {(None, name): key for name, key in self._dense_keys().items()}
        for own, key in (*self._keys.items(), *dense.items()):
            groups.setdefault((own[0] is None, self.state.tensors[key].place or key), []).append(
                own
            )
        return [group for group in groups.values() if len(group) > 1]

    def guessed_shapes(self) -> list[str]:
        """The tables' keys whose shapes no file states, so that a missing file may not show."""
        path = self.state.path
        if path is None or not (path.name.startswith("shard-") or matching(path, "shard-*")):
            return []
        return [key for key in self._keys.values() if self.state.tensors[key].is_open_ended]

    def _dense_keys(self) -> dict[str, str]:
        for module in self._modules.values():
            self.check(module)
        return dense_keys(self.state, {x: module_prefix(k) for (x, _), k in self._keys.items()})

    def _rows(self, module_path: str, table: Table) -> _SavedRows:
        rows = self._tables[module_path, table.name]
        if rows.integer_type not in (None, table.data_type):
            raise self.state.error(
                f"has table {table.name!r} of module {module_path!r} as {rows.integer_type}, but "
                f"the plan has {table.data_type}; only float rows can be quantized to another type"
            )
        return rows

    def _find_tables(self) -> None:
        tables = [(module, table) for module in self._modules.values() for table in module.tables]
        wanted = [wanted_table(module, table) for module, table in tables]
        keys = find_keys(self.state, wanted)
        self._keys = {(m.path, t.name): key for (m, t), key in zip(tables, keys, strict=True)}
        self._tables = {
            (module.path, table.name): self._open(key, item, table.data_type)
            for (module, table), item, key in zip(tables, wanted, keys, strict=True)
        }

    def _open(self, key: str, wanted: Wanted, planned: DataType) -> _SavedRows:
        saved, (height, width) = self.state.intact(key, wanted.label), wanted.shape
        if saved.dtype in FLOAT_ROWS and saved.shape == wanted.shape:
            return _SavedRows(saved.read)
        problem = (
            f"has {wanted.label}, key {key!r}, as {saved}, but the plan has {height} x {width}"
        )
        if saved.dtype != torch.uint8 or len(saved.shape) != 2 or saved.shape[0] != height:
            floats = "" if saved.shape != wanted.shape else " floats"
            raise self.state.error(problem + floats)
        rows = QuantizedRows.at(self.state, key, wanted.label)
        kinds = rows.possible_types(width)
        if planned not in kinds and len(kinds) != 1:
            raise self.state.error(f"{problem} {planned}, and its bytes are not such rows")
        kind = planned if planned in kinds else kinds[0]
        size = row_bytes(kind, width, "cpu")
        if dtype := FLOAT_DTYPES.get(kind):
            return _SavedRows(
                lambda *run: rows.read(*run)[:, :size].flatten().view(dtype).view(-1, width)
            )
        return _SavedRows(lambda *run: rows.read(*run)[:, :size], kind)
