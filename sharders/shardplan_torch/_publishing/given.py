"""Rows and dense layers that a publisher is given, checked and in the checkpoint's types."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shardplan import BatchError, InvalidRequestError, ModelError
from shardplan._documents.messages import did_you_mean, shown
from shardplan_torch._fused.id_map import Array
from shardplan_torch._rows.new_rows import as_tensor, checked_rows, quantized
from shardplan_torch._sources.source import Key
from shardplan_torch._sources.training.keys import is_under, unwrapped
from shardplan_torch._store.entry import Rows, state_name
from shardplan_torch._store.file_format import DENSE
from shardplan_torch._store.weights_file import WeightsFile

#: The rows that some raw ids of a table with managed collision have.
RowsOf = Callable[[Key, Array], Array]


def given_rows(file: WeightsFile, rows: object, rows_of: RowsOf) -> Iterator[tuple[Key, Rows]]:
    for name, given in _items(rows, "rows", "{table: (ids, values)}"):
        try:
            module, table = file.model.tables()[file.model.find(name)]
        except InvalidRequestError as error:
            raise ModelError(str(error)) from None
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise BatchError(f"the rows of table {name!r} must be a pair, (ids, values)")
        are_raw = file.map_of(key := (module.path, table.name)) is not None
        ids, values = checked_rows(table, given[0], given[1], are_raw)
        places = rows_of(key, ids) if are_raw else ids
        rows, last = np.unique(places[::-1], return_index=True)  # ids may share a hash
        last = len(ids) - 1 - last
        for tied in file.tables_tied_to(key) if len(ids) else ():
            data = quantized(ids[last], values[last], file.tables[tied], file.quantizer)
            yield tied, Rows(rows, data)


def given_dense(file: WeightsFile, dense: object) -> list[tuple[Key, Rows]]:
    keys, found = DenseKeys(file), dict[Key, Rows]()
    for name, given in _items(dense, "dense", "a state dict"):
        if key := keys.find(name):
            values, (dtype, shape, _) = as_tensor(given, repr(name)), keys.stored[key]
            data = one_row(key, values, dtype, shape)
            check_finite(key, values, dtype)
            tied = (x for x in file.tie_of(key) if x in keys.stored and data.size)
            found |= dict.fromkeys(tied, Rows(np.zeros(1, np.int64), data))
    if dense and not found:
        raise ModelError("dense has none of the checkpoint's dense tensors. Tables go in rows")
    return list(found.items())


class DenseKeys:
    """Finds the tensors of a whole model's state dict among a checkpoint's dense layers."""

    def __init__(self, file: WeightsFile) -> None:
        self.stored = file.tensors(DENSE)
        self._plain = {unwrapped(key[1]): key for key in self.stored}
        self._others = {unwrapped(module.path) for module in file.model.modules if module.path}
        self._others |= {unwrapped(key[1]) for tie in file.ties for key in tie if key[0] is None}

    def get(self, name: str) -> Key | None:
        return (None, name) if (None, name) in self.stored else self._plain.get(unwrapped(name))

    def find(self, name: str) -> Key | None:
        """The checkpoint's key for a tensor, or None for a table and for whatever is tied to
        one."""
        if (key := self.get(name)) or is_under(name, self._others):
            return key
        names = [key for _, key in self.stored]
        hint = did_you_mean(name, names) if names else ". It was saved with none"
        raise ModelError(f"the checkpoint has no dense tensor {shown(name)}{hint}")


def one_row(key: Key, values: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Array:
    """A tensor that the checkpoint has with this type and shape, as it is published."""
    if values.shape != shape or values.is_floating_point() != dtype.is_floating_point:
        raise BatchError(
            f"{state_name(key) or key[1]!r} is {values.dtype} of shape {list(values.shape)}, and "
            f"the checkpoint has {dtype} of {list(shape)}"
        )
    return values.to(dtype).contiguous().view(-1).view(torch.uint8).numpy()[None]


def check_finite(key: Key, values: torch.Tensor, dtype: torch.dtype) -> None:
    cast = values.to(dtype)
    if (cast.isnan() | (cast.isinf() & values.isfinite())).any():
        name = state_name(key) or key[1]
        raise BatchError(f"{name!r} has a NaN, or a value beyond the range of {dtype}")


def _items(given: object, name: str, form: str) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise InvalidRequestError.at(name, f"is {form}, not {shown(given)}")
    return list(given.items())
