"""What a trainer's model has that the served version lacks.

Rows are compared as they would be stored, by their hashes. An optimizer may move rows that no batch
has touched, and managed collision resets some, so nothing short of looking at all of them is right.
Each rank looks at its own rows, and the first also at the dense layers.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from torch import Tensor, nn

from shardplan import ModelError
from shardplan._schema import Module
from shardplan_torch._fused.id_map import Array
from shardplan_torch._fused.row_hashes import row_hashes
from shardplan_torch._modules.ties import dense_of
from shardplan_torch._publishing.given import DenseKeys, check_finite, one_row
from shardplan_torch._publishing.served import ServedHashes
from shardplan_torch._rows.new_rows import check_storable
from shardplan_torch._rows.quantize import quantize_rows
from shardplan_torch._sources.source import Key, StateTensor, chunks
from shardplan_torch._sources.step_state import find_state, owners_in
from shardplan_torch._sources.trainer.trainer import TrainerState
from shardplan_torch._sources.training.keys import unwrapped
from shardplan_torch._sources.training.source import TrainingWeights
from shardplan_torch._steps.collision import SEGMENTS, Remap
from shardplan_torch._steps.steps import AnyStep
from shardplan_torch._store.entry import Rows, state_key
from shardplan_torch._store.file_format import STATE
from shardplan_torch._store.file_weights import FileWeights
from shardplan_torch._store.weights_file import WeightsFile
from shardplan_torch._torchrec.collections import collection_at, is_sharded, module_spec, outermost
from shardplan_torch._torchrec.plain import PLAIN
from shardplan_torch._torchrec.steps import steps_of

Changes = Iterator[tuple[Key, Rows]]

_PART_BYTES = 1 << 20  # each part costs a hundred bytes, and a request of each reader
_IDS_AT_ONCE = 1 << 18
_SAVE = "save_weights(model, folder) saves it as a new checkpoint"


class Differences:
    """Compares the modules that a checkpoint has. It refuses a model that they do not fit."""

    def __init__(self, twin: nn.Module, file: WeightsFile) -> None:
        self._file, found = file, outermost(twin)
        paths = {unwrapped(path): path for path in found} | {path: path for path in found}
        # By their paths in the checkpoint.
        self._specs: dict[str, Module] = {}
        self.steps: dict[str, list[AnyStep]] = {}
        modules: dict[str, nn.Module] = {}
        for stored in file.model.modules:
            path = paths.get(stored.path) or paths.get(unwrapped(stored.path), stored.path)
            try:
                module = modules[path] = collection_at(twin, path)
            except ModelError as error:
                raise ModelError(
                    f"the checkpoint's tables are not the model's: {error}. {_SAVE}"
                ) from None
            if is_sharded(module):
                raise ModelError("a Publisher takes the trainer's model, not one that shard() made")
            spec = self._specs[stored.path] = module_spec(stored.path, module)
            if (own := _shapes(spec)) != (theirs := _shapes(stored)):
                name = min(x for x in own | theirs if own.get(x) != theirs.get(x))
                raise ModelError(
                    f"table {name!r} of module {path!r} is {own.get(name, 'missing')} in the "
                    f"model, and {theirs.get(name, 'missing')} in the checkpoint. {_SAVE}"
                )
            self.steps[stored.path] = steps_of(stored.path, module)
            find_state(stored.path, self.steps[stored.path], FileWeights(file))
        self._dense = list(dense_of(twin, modules))
        for path in (x for x in found if x not in modules and not isinstance(found[x], PLAIN)):
            message = f"The checkpoint lacks module {path!r}, so that is not published. {_SAVE}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def source(self, state: TrainerState) -> TrainingWeights:
        source = TrainingWeights(state.saved, self._specs.values())
        for spec in self._specs.values():
            source.check(spec)
        return source

    def rows(self, state: TrainerState, source: TrainingWeights, served: ServedHashes) -> Changes:
        """The rows that have changed, of tables and of their modules' state."""
        for path, spec in self._specs.items():
            for table in spec.tables:
                key: Key = path, table.name
                for ids in state.own_rows(source.key_of(path, table.name)):
                    read = partial(source.floats, path, table)
                    changed = _table(self._file, key, read, ids, served.hashes(key, ids))
                    yield from _in_parts(key, changed)
            tensors = find_state(path, self.steps[path], source)
            for step in self.steps[path]:
                if isinstance(step, Remap):
                    self._check_same_ranks(path, step, tensors)
                    key = state_key(path, step.map_name)
                    for ids in state.own_rows(source.key_of(path, step.table)):
                        owners = owners_in(tensors, step.map_name, ids, is_apart=True)
                        yield from _in_parts(key, _owners(owners, ids, served.hashes(key, ids)))
                elif state.rank == 0:
                    for name in step.needs():
                        stored = self._file.tensors(STATE)[path, name]
                        yield from _tensor(state_key(path, name), tensors[name], stored, served)

    def dense(self, source: TrainingWeights, served: ServedHashes) -> Changes:
        keys = DenseKeys(self._file)
        for name in self._dense:
            keys.find(name)  # which refuses one that the checkpoint lacks
        for name, tensor in source.dense().items():
            if key := keys.get(name):
                yield from _tensor(key, tensor, keys.stored[key], served)

    def _check_same_ranks(self, path: str, step: Remap, tensors: dict[str, StateTensor]) -> None:
        """Raises unless the trainer shares the table over its ranks as the checkpoint's did. An
        unseen id reads a row that depends on how the trainer's ranks share the table."""
        name, whole = f"{step.table}.{SEGMENTS}", [0, step.rows]
        own, theirs = (
            [x for x in found.whole().tolist() if x >= 0] if found else whole
            for found in (tensors.get(name), self._file.tensors(STATE).get((path, name)))
        )
        if own != theirs and name in step.extras():
            raise ModelError(
                f"the trainer's ranks cut table {step.table!r} at {own[:9]}, and those of the "
                f"checkpoint cut it at {theirs[:9]}, so ids would read other rows. {_SAVE}"
            )


def _shapes(module: Module) -> dict[str, str]:
    return {x.name: f"{x.num_embeddings:,} x {x.embedding_dim}" for x in module.tables}


def _changed(rows: Array, hashes: Array) -> Array:
    """The places of the rows that no longer have these hashes, which become theirs."""
    new = row_hashes(rows)
    places = np.flatnonzero(new != hashes)
    hashes[:] = new
    return places


def _table(
    file: WeightsFile, key: Key, read: Callable[[int, int], Tensor], ids: range, hashes: Array
) -> Iterator[Rows]:
    for start, stop in chunks(table := file.tables[key], ids.start, ids.stop):
        values = read(start, stop).cpu()
        rows = quantize_rows(values, table.data_type, file.quantizer).numpy()
        places = _changed(rows, hashes[start - ids.start : stop - ids.start])
        if len(places):
            new = Rows(places + start, rows[places])
            check_storable(
                new.ids, values if len(places) == len(rows) else values[places], new.data, table
            )
            yield new


def _owners(owners: Array, ids: range, hashes: Array) -> Iterator[Rows]:
    for start in range(0, len(ids), _IDS_AT_ONCE):
        run = slice(start, start + _IDS_AT_ONCE)
        if len(places := _changed(owners[run], hashes[run]) + start):
            yield Rows(places + ids.start, owners[places])


def _tensor(key: Key, tensor: StateTensor, stored: StateTensor, served: ServedHashes) -> Changes:
    data = one_row(key, values := tensor.whole(), stored.dtype, stored.shape)
    if data.size and len(places := _changed(data, served.hashes(key, range(1)))):
        check_finite(key, values, stored.dtype)
        yield key, Rows(places, data)


def _in_parts(key: Key, changed: Iterable[Rows]) -> Changes:
    waiting, size_bytes = list[Rows](), 0
    for rows in changed:
        waiting.append(rows)
        if (size_bytes := size_bytes + rows.data.nbytes) >= _PART_BYTES:
            yield key, _joined(waiting)
            waiting, size_bytes = [], 0
    if waiting:
        yield key, _joined(waiting)


def _joined(parts: list[Rows]) -> Rows:
    return Rows(np.concatenate([x.ids for x in parts]), np.concatenate([x.data for x in parts]))
