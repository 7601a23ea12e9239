"""`load_dense`: the rest of a sharded model, from the training checkpoint that has its tables."""

from itertools import chain

import torch
from torch import nn

from shardplan import ModelError, WeightsError
from shardplan_torch._arguments import check_model
from shardplan_torch._sources.training.formats import open_state
from shardplan_torch._sources.training.keys import Wanted, find_keys
from shardplan_torch._store.opening import Weights
from shardplan_torch._torchrec.collections import is_sharded
from shardplan_torch._transfer import HOST


def load_dense(model: nn.Module, weights: Weights, *, prefix: str = "") -> None:
    """Loads every parameter and buffer outside the sharded modules from a training checkpoint.

    Call it on what `shard` returned. A tensor on the meta device gets its values on the CPU, and
    any other keeps its device; both keep their dtype. A key that is missing or has another shape
    is an error, which leaves the model as it was. `prefix` chooses among several copies of the
    model in one checkpoint, such as "model" and "ema".
    """
    check_model(model)
    state, names = open_state(weights).under(prefix), _dense_tensors(model)
    wanted = [Wanted(repr(keys[0]), tuple(keys), tuple(t.shape)) for t, keys in names.items()]
    loaded = []
    for item, key in zip(wanted, find_keys(state, wanted), strict=True):
        saved = state.intact(key, item.label)
        if saved.shape != item.shape:
            raise WeightsError(
                f"{state.name} has {key!r} as {saved}, but the model's shape is {item.shape}"
            )
        loaded.append(saved.read())
    with torch.no_grad():
        for tensor, values in zip(names, loaded, strict=True):
            if tensor.is_meta:
                _materialize(tensor)
            tensor.copy_(values)


def _dense_tensors(model: nn.Module) -> dict[torch.Tensor, list[str]]:
    """Each tensor to load, with its keys. A tied one has several."""
    modules = model.named_modules(remove_duplicate=False)
    sharded = tuple(f"{path}." if path else "" for path, m in modules if is_sharded(m))
    own = {t: name for name, t in chain(model.named_parameters(), model.named_buffers())}
    names: dict[torch.Tensor, list[str]] = {}
    for key, value in model.state_dict(keep_vars=True).items():
        if key.startswith(sharded):
            continue
        if not (isinstance(value, torch.Tensor) and value in own):
            raise ModelError(
                f"{key!r} in the model's state dict is no parameter or buffer. Load the dense "
                "layers before quantizing them, or use load_state_dict(state, strict=False)"
            )
        names.setdefault(value, []).append(key)
    for tensor, name in own.items():
        if tensor.is_meta and tensor not in names and not name.startswith(sharded):
            raise ModelError(
                f"buffer {name!r} is on the meta device, and is not persistent, so no checkpoint "
                "has it. Build its module on a real device: only the tables need to be on meta"
            )
    return names


def _materialize(tensor: torch.Tensor) -> None:
    """Gives it memory in place, so that whatever is tied to it stays so."""
    real = torch.empty_like(tensor, device=HOST)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    real.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, real)  # type: ignore[no-untyped-call]
