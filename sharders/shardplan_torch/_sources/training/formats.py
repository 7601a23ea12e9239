"""Tells a training checkpoint's format, and opens it."""

import os
from collections.abc import Mapping
from pathlib import Path

from shardplan import WeightsError
from shardplan_torch._sources.training import distributed, safetensors
from shardplan_torch._sources.training.files import File, parsing
from shardplan_torch._sources.training.state_dict import in_memory, tensors_in
from shardplan_torch._sources.training.tensors import SavedState, SavedTensor
from shardplan_torch._sources.training.torch_save import read_archive

_FORMATS = (
    "a folder from save_weights() or from torch.distributed.checkpoint, a safetensors file or a "
    "folder of them, a torch.save file, or a state dict"
)


def open_state(weights: object) -> SavedState:
    """Reads the checkpoint's keys and shapes, and none of its values."""
    if isinstance(weights, Mapping):
        return SavedState("the state dict", tensors_in(weights, in_memory))
    if not isinstance(weights, str | os.PathLike):
        raise WeightsError(f"weights must be {_FORMATS}; not a {type(weights).__name__}")
    path = Path(weights)
    if path.name.endswith((".metadata", ".distcp")) and path.is_file():
        path = path.parent
    with parsing(path, "a checkpoint"):
        tensors = _read_folder(path) if path.is_dir() else _read_file(path)
    return SavedState(f"the checkpoint {path}", tensors, path)


def _read_folder(folder: Path) -> dict[str, SavedTensor]:
    if indexes := distributed.indexes_in(folder):
        return distributed.read_indexes(indexes)
    if files := safetensors.files_in(folder):
        return safetensors.read_files(files)
    names = sorted(os.listdir(folder))
    if any(name.endswith(".distcp") for name in names):
        raise WeightsError(
            f"{folder} has no .metadata, the hidden file that torch.distributed.checkpoint writes "
            "last. The save did not finish, or a copy left that file out"
        )
    inside = f"It has {names[:8]}: name one of them" if names else "It is empty"
    raise WeightsError(f"cannot open the checkpoint {folder}. {inside}. Weights are {_FORMATS}")


def _read_file(path: Path) -> dict[str, SavedTensor]:
    file = File(path)
    if file.fault():
        raise WeightsError(
            f"cannot open the checkpoint {path}: it does not exist. Weights are {_FORMATS}"
        )
    if path.name.endswith(safetensors.INDEX_SUFFIX):
        return safetensors.read_files(safetensors.files_of_index(path))
    if path.suffix == ".safetensors" or safetensors.is_safetensors(file):
        return safetensors.read_files([path])
    with parsing(path, "a file from torch.save or safetensors"):
        archive = read_archive(file, 0, file.size)
        return tensors_in(archive.content, archive.tensor)
