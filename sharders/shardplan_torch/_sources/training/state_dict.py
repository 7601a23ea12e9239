"""The tensors in nested state dicts, whether in memory or as `torch.save` wrote them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensorBase
from torch.distributed.tensor import DTensor
from torchrec.tensor_types import UIntXTensor

from shardplan import WeightsError
from shardplan_torch._sources.training.tensors import (
    AO_QUANTIZED,
    SavedTensor,
    in_one_chunk,
    of_shards,
    unreadable,
)
from shardplan_torch._sources.training.unpickle import PickledCall

AsTensor = Callable[[object], SavedTensor | None]


def tensors_in(content: object, as_tensor: AsTensor) -> dict[str, SavedTensor]:
    """Every tensor by its key. Whatever else there is, such as a step count, is passed over."""
    found: dict[str, SavedTensor] = {}
    for key, tensor in _walk(content, as_tensor, "", ()):
        if found.setdefault(key, tensor) is not tensor:
            raise WeightsError(f"two tensors in nested dicts both have the key {key!r}")
    return found


def in_memory(value: Any) -> SavedTensor | None:
    """A tensor of this process. Of a sharded one, that is the shards that this process has."""
    if isinstance(value, UIntXTensor):
        return replace(_plain(value.elem), bits=8 // value.N)
    if isinstance(value, ShardedTensorBase):
        shards = [(s.metadata.shard_offsets, _plain(s.tensor)) for s in value.local_shards()]
        # TorchRec's sharded quantized modules leave the metadata's dtype at its default.
        dtype = shards[0][1].dtype if shards else value.metadata().tensor_properties.dtype
        return of_shards(dtype, value.metadata().size, shards)
    if isinstance(value, DTensor):
        # The same protocol through which torch.distributed.checkpoint saves it.
        held: Any = value
        items = held.__create_write_items__("", value)
        shards = [(i.index.offset, _plain(held.__get_tensor_shard__(i.index))) for i in items]
        return of_shards(value.dtype, value.shape, shards)
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return None
    if value.is_quantized or value.layout != torch.strided:
        return unreadable(value.shape, AO_QUANTIZED if value.is_quantized else "sparse tensor")
    if hasattr(value, "__tensor_flatten__"):  # it keeps its values in other tensors
        return unreadable(value.shape, type(value).__name__)
    return _plain(value)


def _plain(tensor: torch.Tensor) -> SavedTensor:
    if tensor.is_meta:
        return SavedTensor(tensor.dtype, tuple(tensor.shape))
    place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    values = tensor.detach()
    return in_one_chunk(
        tensor.dtype, tensor.shape, lambda box: values[box].resolve_neg(), (place, tensor.is_neg())
    )


def _walk(
    value: object, as_tensor: AsTensor, nesting: str, around: tuple[int, ...]
) -> Iterator[tuple[str, SavedTensor]]:
    if id(value) in around:
        return
    for name, child in _children(value):
        if tensor := as_tensor(child):
            # torch.ao keeps an embedding's weight under another name.
            key = f"{nesting}{name}".replace("_packed_params._packed_weight", "weight")
            yield key, replace(tensor, nesting=nesting)
        else:
            yield from _walk(child, as_tensor, f"{nesting}{name}.", (*around, id(value)))


def _children(value: object) -> Iterable[tuple[object, object]]:
    match value:
        case Mapping():
            return value.items()
        case list() | tuple():
            return enumerate(value)
        case PickledCall(
            state={"_parameters": parameters, "_buffers": buffers, "_modules": modules}
        ):
            # A whole model was pickled. This gives the keys of its state dict.
            return [item for part in (parameters, buffers, modules) for item in _children(part)]
        case PickledCall():
            return value.items.items()
    return ()
