"""A served model's dense layers: whether they are those of its version, and switching them."""

import weakref
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardplan import ModelError, WeightsError
from shardplan._schema import DataType, Module, Table
from shardplan_torch._fused.slots import Array
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._modules.ties import outside, with_dense_layers
from shardplan_torch._rows.quantize import decoded
from shardplan_torch._sources.source import Key, StateTensor, WeightSource, chunks
from shardplan_torch._sources.training.keys import unwrapped
from shardplan_torch._transfer import HOST

_FLOATS = torch.float32, torch.float16, torch.bfloat16

#: A version's dense tensors, without their values: by key, the shape and the checksum of each when
#: it is cast to each type that a model may have.
Checksums = Mapping[str, Mapping[torch.dtype, tuple[tuple[int, ...], int]]]


class DenseWrite(NamedTuple):
    """New values for a tensor of the model, or for some of its rows, already on its device."""

    tensor: Tensor
    values: Tensor
    rows: Tensor | None = None

    @classmethod
    def of(cls, tensor: Tensor, values: Tensor, rows: Array | None = None) -> "DenseWrite":
        """Prepares a write. It does all that can fail, so that the write itself cannot."""
        index = None if rows is None else torch.tensor(rows, device=tensor.device)
        values = values.to(tensor.device, tensor.dtype)
        for dim in (x for x in range(tensor.dim()) if tensor.shape[x] > 1 and not tensor.stride(x)):
            if not values.equal(values.narrow(dim, 0, 1).expand_as(values)):
                shape = list(tensor.shape)
                raise WeightsError(
                    f"an expanded tensor of shape {shape} cannot hold its new values"
                )
            tensor, values = tensor.detach().narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        return cls(tensor, values, index)


def write_dense(writes: Iterable[DenseWrite]) -> None:
    """Writes dense tensors in place, so that compiled graphs see it. The caller holds the gate
    alone."""
    for tensor, values, rows in writes:
        with torch.inference_mode():
            if tensor.is_cuda:  # calls that have returned may still be running on other streams
                torch.cuda.synchronize(tensor.device)
            tensor.copy_(values) if rows is None else tensor.index_copy_(0, rows, values)
            if tensor.is_cuda:
                torch.cuda.synchronize(tensor.device)


class DenseLayers:
    """All of a model's state outside its sharded modules. It does not keep the model alive.

    A tensor that is tied to a table, such as an output head, is no dense layer: it has its rows.
    """

    def __init__(self, model: nn.Module, modules: Iterable[nn.Module] = ()) -> None:
        self._root, self._model = weakref.ref(model), weakref.ref(with_dense_layers(model))
        self._modules = weakref.WeakSet(modules)

    def tensors(self) -> dict[Tensor, list[str]] | None:
        """The model's dense tensors, each with its keys. None if some of its state is no tensor, as
        in a quantized layer."""
        found: dict[Tensor, list[str]] = {}
        if (model := self._model()) is not None:
            tied = {tensor for _, tensors in self.tied().values() for tensor in tensors}
            for key, value in outside(model, self._modules).items():
                if (
                    not isinstance(value, Tensor)
                    or value.is_quantized
                    or nn.parameter.is_lazy(value)
                ):
                    return None
                if value not in tied:
                    found.setdefault(value, []).append(key)
        return found

    def belong_to(self, checksums: Checksums) -> bool:
        """Whether all dense layers equal that version's, as those of a model that is only tables
        do."""
        if (tensors := self.tensors()) is None:
            return False
        keys = _matched(tensors, checksums)
        return len(keys) == len(tensors) and all(
            not tensor.is_meta
            and checksums[key].get(kind := _kind(tensor.dtype))
            == _checksums(StateTensor.of(tensor), [kind])[kind]
            for tensor, key in keys.items()
        )

    def checksums_in(self, dense: Mapping[str, StateTensor]) -> Checksums:
        """The checksums of those among these tensors that the model has."""
        keys = _matched(self.tensors() or {}, dense).values() if dense else ()
        return {
            key: _checksums(
                dense[key], _FLOATS if dense[key].dtype.is_floating_point else [torch.int64]
            )
            for key in keys
        }

    def writes_from(self, dense: Mapping[str, StateTensor], all_or_none: bool) -> list[DenseWrite]:
        tensors = self.tensors() or {}
        keys = _matched(tensors, dense)
        for tensor, names in tensors.items() if keys and all_or_none else ():
            found = dense[keys[tensor]].shape if tensor in keys else None
            if found != tensor.shape:
                theirs = "no such tensor" if found is None else f"the shape {list(found)}"
                raise WeightsError(
                    f"the model's dense layers would switch with its rows, but {names[0]!r} has "
                    f"the shape {list(tensor.shape)}, and the new weights have {theirs}. For "
                    "another architecture, shard a new model"
                )
        return [DenseWrite.of(tensor, dense[key].whole()) for tensor, key in keys.items()]

    def tied_writes(self, source: WeightSource, specs: Iterable[Module]) -> list[DenseWrite]:
        return [] if (model := self._root()) is None else tied_writes(model, source, specs)

    def tied(self) -> dict[Key, tuple[Table, list[Tensor]]]:
        return {} if (model := self._root()) is None else tied_tensors(model)


def tied_tensors(model: nn.Module) -> dict[Key, tuple[Table, list[Tensor]]]:
    """For one table of each tie, what other layers use of its tensor."""
    found = {}
    for module in model.modules():
        if isinstance(module, ShardedCollection):
            for table in module.spec.tables if module.ties else ():
                if (tie := module.ties.get(table.name)) and tie.tensors:
                    found[id(tie)] = (module.spec.path, table.name), (table, tie.tensors)
    return dict(found.values())


def tied_writes(
    model: nn.Module, source: WeightSource, specs: Iterable[Module]
) -> list[DenseWrite]:
    """What gives the layers that are tied to these modules' tables the source's rows."""
    tables, writes = {(m.path, table.name): table for m in specs for table in m.tables}, []
    for (path, name), (was, tensors) in tied_tensors(model).items():
        tensors = [tensor for tensor in tensors if not tensor.is_meta]  # `load_dense` fills those
        if path is not None and tensors and (table := tables.get((path, name))):
            if table.num_embeddings != was.num_embeddings:
                raise ModelError(f"another layer is tied to table {name!r}, which fixes its rows")
            values = table_values(source, path, table)
            writes += [DenseWrite.of(tensor, values) for tensor in tensors]
    return writes


def table_values(source: WeightSource, module_path: str, table: Table) -> Tensor:
    """A whole table as floats, as exactly as the source has it."""
    values = torch.empty(
        table.num_embeddings, table.embedding_dim, dtype=torch.float32, device=HOST
    )
    floats = table.model_copy(update={"data_type": DataType.FP32})
    try:
        source.read(module_path, floats, 0, 1)
    except WeightsError:  # it is quantized
        floats = table
    for start, stop in chunks(table, 0, table.num_embeddings):
        rows = source.read(module_path, floats, start, stop).cpu().contiguous()
        values[start:stop] = decoded(rows, floats.data_type)
    return values


def _matched(tensors: Mapping[Tensor, list[str]], keys: Iterable[str]) -> dict[Tensor, str]:
    """The key that a version has for each of these tensors, if it has one."""
    known: dict[object, str] = {unwrapped(key): key for key in keys}
    known |= {key: key for key in keys}
    found = {
        tensor: next(filter(None, map(known.get, [*names, *map(unwrapped, names)])), None)
        for tensor, names in tensors.items()
    }
    return {tensor: key for tensor, key in found.items() if key is not None}


def _kind(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in _FLOATS else torch.float32 if dtype.is_floating_point else torch.int64


def _checksums(
    tensor: StateTensor, kinds: Iterable[torch.dtype]
) -> dict[torch.dtype, tuple[tuple[int, ...], int]]:
    sums = dict.fromkeys(kinds, 0)
    for part in tensor.parts():
        for kind, crc in sums.items():
            cast = part if tensor.dtype.is_complex else part.view(tensor.dtype).to(kind)
            sums[kind] = zlib.crc32(cast.view(torch.uint8).numpy().data, crc)
    return {kind: (tensor.shape, crc) for kind, crc in sums.items()}
