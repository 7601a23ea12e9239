"""`load_dense`: the rest of a sharded model, from the weights that have its tables."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from shardplan import ModelError, WeightsError
from shardplan_torch._modules.ties import outside
from shardplan_torch._serving.dense import DenseWrite, table_values, tied_tensors, write_dense
from shardplan_torch._serving.served_model import ServedModel, in_turn, served_models
from shardplan_torch._sources.training.formats import open_state
from shardplan_torch._sources.training.keys import Wanted, find_keys, wanted_table
from shardplan_torch._sources.training.state_dict import in_memory, tensors_in
from shardplan_torch._sources.training.tensors import SavedState
from shardplan_torch._store.folder import is_ours, path_of, root_of
from shardplan_torch._store.folder_weights import FolderWeights, reopened
from shardplan_torch._store.opening import Weights, open_own
from shardplan_torch._torchrec.collections import is_sharded
from shardplan_torch._transfer import HOST
from shardplan_torch._uninterrupted import uninterrupted


def load_dense(model: nn.Module, weights: Weights, *, prefix: str = "") -> None:
    """Loads every parameter and buffer outside the sharded modules.

    Call it on what `shard` returned. `weights` is a training checkpoint, or our own folder. Of the
    folder that the model serves, it reads the version that the model serves.

    A tensor on the meta device gets its values on the CPU, and any other keeps its device; both
    keep their dtype. A key that is missing or has another shape is an error, which leaves the model
    as it was. `prefix` chooses among several copies of the model in one checkpoint, such as "model"
    and "ema".
    """
    hosts = served_models(model)
    in_turn(hosts, "load_dense", partial(_load, model, hosts, weights, prefix))


def _load(model: nn.Module, hosts: list[ServedModel], weights: Weights, prefix: str) -> None:
    names, loaded = _dense_tensors(model), dict[Tensor, Tensor]()
    if source := _served_version(hosts, weights) or open_own(weights):
        for (path, _), (table, tensors) in tied_tensors(model).items():
            loaded |= dict.fromkeys(tensors, table_values(source, path or "", table))
        names = {tensor: keys for tensor, keys in names.items() if tensor not in loaded}
        dense = {key: tensor.whole() for key, tensor in source.dense().items()}
        if names and not dense:
            problem = "has only tables. Give the training checkpoint that it came from"
            raise WeightsError(f"{weights} {problem}")
        state = SavedState(f"the checkpoint {weights}", tensors_in(dense, in_memory))
    else:
        state = open_state(weights)
        # A file may have a tied tensor under one name only, which may be the table's.
        specs = {
            spec.path: spec for host in hosts for spec in host.snapshot.plan.request.model.modules
        }
        for (path, _), (table, tensors) in tied_tensors(model).items():
            for tensor in (tensor for tensor in tensors if tensor in names):
                names[tensor] += wanted_table(specs[path or ""], table).keys
    uninterrupted(partial(_write, hosts, loaded | _read(state.under(prefix), names)))
    for host in hosts:
        host.retry()


def _served_version(hosts: list[ServedModel], folder: Weights) -> FolderWeights | None:
    if is_ours(folder):
        for bookmark in filter(None, (host.snapshot.bookmark for host in hosts)):
            if bookmark.path == path_of(folder) or bookmark.log.storage.root == root_of(folder):
                return reopened(bookmark)
    return None


def _read(state: SavedState, names: Mapping[Tensor, list[str]]) -> dict[Tensor, Tensor]:
    wanted = [Wanted(repr(keys[0]), tuple(keys), tuple(t.shape), True) for t, keys in names.items()]
    loaded = {}
    for tensor, item, key in zip(names, wanted, find_keys(state, wanted), strict=True):
        saved = state.intact(key, item.label)
        if saved.shape != item.shape:
            raise WeightsError(
                f"{state.name} has {key!r} as {saved}, but the model's shape is {item.shape}"
            )
        loaded[tensor] = saved.read()
    return loaded


def _write(hosts: list[ServedModel], loaded: Mapping[Tensor, Tensor]) -> None:
    with ExitStack() as gates:
        for host in hosts:
            gates.enter_context(host.gate.alone())
        for tensor in loaded:
            if tensor.is_meta:
                _materialize(tensor)
        write_dense([DenseWrite.of(tensor, values) for tensor, values in loaded.items()])


def _dense_tensors(model: nn.Module) -> dict[Tensor, list[str]]:
    """Each tensor to load, with its keys. A tied one has several."""
    modules = model.named_modules(remove_duplicate=False)
    sharded = tuple(f"{path}." if path else "" for path, m in modules if is_sharded(m))
    own = {t: name for name, t in chain(model.named_parameters(), model.named_buffers())}
    names: dict[Tensor, list[str]] = {}
    for key, value in outside(model).items():
        if not (isinstance(value, Tensor) and value in own):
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


def _materialize(tensor: Tensor) -> None:
    """Gives a meta tensor memory in place, so that whatever is tied to it stays so."""
    real = torch.empty_like(tensor, device=HOST)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    real.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, real)  # type: ignore[no-untyped-call]
