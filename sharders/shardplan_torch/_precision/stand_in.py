"""A tensor that stands in for a table's weight, and loads and quantizes only what is looked up."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from shardplan import ModelError
from shardplan._schema import DataType, Table, format_bytes
from shardplan_torch._fused.slots import Array
from shardplan_torch._rows.quantize import cuda_fault, decoded, first_garbled, quantize_rows
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._transfer import HOST

_MOST_WHOLE_BYTES = 2 << 30
# With fewer lookups, a table's measured drift may be far below its real one.
_FEWEST_LOOKUPS = 100
_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_meta", "requires_grad"
#: What can be told of a tensor without its values.
_WITHOUT_VALUES = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_WITHOUT_VALUES |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.new_zeros}


class UnstorableError(Exception):
    """A row that was read is beyond its type, on a CPU or on a GPU."""


class LookedUpRows:
    """The rows of one table that have been read, which it gives as `data_type` would store them."""

    def __init__(self, source: WeightSource, path: str, table: Table, like: Tensor) -> None:
        self.data_type = DataType.FP32
        self._lookups, self._some_ids = 0, set[int]()
        self._source, self._path, self._like = source, path, like
        self._table = table.model_copy(update={"data_type": DataType.FP32})
        self._device = HOST if like.is_meta else like.device
        self._known: dict[bytes | None, tuple[Array, Tensor, Tensor]] = {}

    @property
    def is_touched(self) -> bool:
        return bool(self._known)

    @property
    def is_read(self) -> bool:
        """Whether it was looked up often enough to judge it, and not only at some default id."""
        is_varied = len(self._some_ids) >= min(2, self._table.num_embeddings)
        return None in self._known or (self._lookups >= _FEWEST_LOOKUPS and is_varied)

    def stand_in(self) -> Tensor:
        empty = torch.zeros((), dtype=self._like.dtype, device=self._device)
        weight = empty.expand(self._like.shape).as_subclass(_StandIn)
        weight.rows = self
        return weight

    def at(self, given: Tensor | None) -> tuple[Array, Tensor, Tensor]:
        """The distinct ids among these, or all; where each is among those; and their rows."""
        key = None if given is None else given.cpu().long().numpy().tobytes()
        if key not in self._known:
            self._known[key] = self._load(self._all() if key is None else np.frombuffer(key, "i8"))
        ids, places, values = self._known[key]
        if self.data_type != DataType.FP32 and len(ids):
            rows = quantize_rows(values, self.data_type, self._source.quantizer)
            if first_garbled(values, rows, self.data_type) is not None:
                raise UnstorableError
            if cuda_fault(rows, self.data_type):
                raise UnstorableError
            values = decoded(rows, self.data_type)
        return ids, places.to(self._device), values.to(self._device, self._like.dtype)

    def _load(self, given: Array) -> tuple[Array, Tensor, Tensor]:
        (ids, places), table = np.unique(given, return_inverse=True), self._table
        for bad in ids[(ids < 0) | (ids >= table.num_embeddings)][:1]:
            raise ModelError(
                f"a batch has id {bad}, but table {table.name!r} of module {self._path!r} has "
                f"{table.num_embeddings} rows"
            )
        rows = self._source.read_ids(self._path, table, ids).numpy().view(np.float32)
        varies = (rows != rows[:, :1]).any(1) | (table.embedding_dim == 1)  # padding does not
        self._lookups += int(varies[places].sum())
        self._some_ids.update(ids[varies][:2].tolist())
        return ids, torch.from_numpy(places), torch.from_numpy(rows)

    def _all(self) -> Array:
        if self._like.is_meta and (size := 4 * self._like.numel()) > _MOST_WHOLE_BYTES:
            raise ModelError(
                f"the model reads the whole weight of table {self._table.name!r}, which takes "
                f"{format_bytes(size)}. Build that module on a real device"
            )
        return np.arange(self._table.num_embeddings)


class _StandIn(Tensor):
    """A table's weight, whose lookups load only their rows. Any use but a lookup, such as scoring
    all items, gets the whole table."""

    rows: LookedUpRows

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in (functional.embedding, functional.embedding_bag):
            given, weight, *others = args
            ids, places, values = weight.rows.at(given)
            if (padding := kwargs.get("padding_idx")) is not None:
                found = np.flatnonzero(ids == padding % len(weight)).tolist()
                kwargs["padding_idx"] = found[0] if found else None
            return function(places.view(given.shape).to(given.dtype), values, *others, **kwargs)
        if function is Tensor.__getitem__ and _are_ids(args[1]):
            return functional.embedding(args[1], args[0])
        only_its_type = function in (Tensor.type_as, Tensor.to) and not isinstance(args[0], cls)
        if not (only_its_type or function in _WITHOUT_VALUES):
            args, kwargs = tree_map_only(cls, lambda x: x.rows.at(None)[2], (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


def _are_ids(index: Any) -> bool:
    is_integer = type(index) is Tensor and index.dtype in (torch.int32, torch.int64)
    return is_integer and not (index < 0).any()
