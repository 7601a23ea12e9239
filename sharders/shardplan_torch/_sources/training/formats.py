"""Tells a training checkpoint's format, and opens it."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import PurePath

from shardplan import WeightsError
from shardplan_torch._bucket.place import Place, is_named, matching, place_of
from shardplan_torch._sources.training import distributed, safetensors, snapshot
from shardplan_torch._sources.training.files import SavedFile, parsing
from shardplan_torch._sources.training.state_dict import in_memory, tensors_in
from shardplan_torch._sources.training.tensors import SavedState, SavedTensor, joined
from shardplan_torch._sources.training.torch_save import read_archive

_FORMATS = (
    "a folder from save_weights(), torch.distributed.checkpoint, torchsnapshot or DeepSpeed; a "
    "safetensors or torch.save file, or a folder of them; or a state dict"
)
_TORCH_SUFFIXES = ".pt", ".pth", ".bin", ".ckpt"
# One of a numbered set of files. A rank's own set, which starts with "shard-", may have gaps.
_PART = re.compile(r"(?!shard-\d)(.*-)\d+(-of-(\d+)\.\w+)")


def open_state(weights: object) -> SavedState:
    """Reads the checkpoint's keys and shapes, and none of its values."""
    if isinstance(weights, Mapping):
        return SavedState("the state dict", tensors_in(weights, in_memory))
    if not is_named(weights):
        raise WeightsError(f"weights must be {_FORMATS}; not a {type(weights).__name__}")
    path = place_of(weights)
    if path.name.endswith((".metadata", ".distcp", snapshot.MANIFEST)) and path.is_file():
        path = path.parent
    with parsing(path, "a checkpoint"):
        tensors = _read_folder(path) if path.is_dir() else _read_file(path)
    return SavedState(f"the checkpoint {path}", tensors, path)


def _read_folder(folder: Place) -> dict[str, SavedTensor]:
    if indexes := distributed.indexes_in(folder):
        return distributed.read_indexes(indexes)
    if (folder / snapshot.MANIFEST).is_file():
        return snapshot.read_snapshot(folder)
    if (folder / "latest").is_file():  # DeepSpeed names its newest save there
        return _read_folder(
            folder / PurePath((folder / "latest").read_bytes().decode().strip()).name
        )
    if files := safetensors.files_in(folder) or _files_of_ranks(folder):
        return _read_files(files)
    names = [path.name for path in matching(folder, "*")]
    if any(name.endswith(".distcp") for name in names):
        raise WeightsError(
            f"{folder} has no .metadata, the hidden file that torch.distributed.checkpoint writes "
            "last. The save did not finish, or a copy left that file out"
        )
    inside = f"It has {names[:8]}: name one of them" if names else "It is empty"
    raise WeightsError(f"cannot open the checkpoint {folder}. {inside}. Weights are {_FORMATS}")


def _read_file(path: Place) -> dict[str, SavedTensor]:
    file = SavedFile(path)
    if file.fault():
        raise WeightsError(
            f"cannot open the checkpoint {path}: it does not exist. Weights are {_FORMATS}"
        )
    if path.name.endswith(safetensors.INDEX_SUFFIX):
        return _read_files(safetensors.files_of_index(path))
    if path.suffix == ".safetensors" or safetensors.is_safetensors(file):
        return safetensors.read_header(file)
    with parsing(path, "a file from torch.save or safetensors"):
        archive = read_archive(file, 0, file.size)
        is_deepspeed = isinstance(archive.content, dict) and "ds_version" in archive.content
        content = {"module": archive.content["module"]} if is_deepspeed else archive.content
        tensors = tensors_in(content, archive.tensor)
    if is_deepspeed and any(tensor.shape == (0,) for tensor in tensors.values()):
        raise WeightsError(
            f"{path} is from ZeRO stage 3, which cuts every tensor into flat parts. The "
            "zero_to_fp32.py beside it writes a checkpoint with whole ones"
        )
    return tensors


def _read_files(paths: list[Place]) -> dict[str, SavedTensor]:
    parts = Counter(x.groups() for x in (_PART.fullmatch(path.name) for path in paths) if x)
    for (start, end, count), found in parts.items():
        if found < int(count) and not matching(paths[0].parent, f"*{safetensors.INDEX_SUFFIX}"):
            raise WeightsError(f"{paths[0].parent} has only {found} of the files {start}*{end}")
    tensors = (item for path in paths for item in _read_file(path).items())
    return joined(tensors, of_ranks=all(path.suffix in _TORCH_SUFFIXES for path in paths))


def _files_of_ranks(folder: Place) -> list[Place]:
    """Files from `torch.save` whose names differ only in their numbers, or DeepSpeed's models."""
    paths = [x for x in matching(folder, "[!.]*") if x.suffix in _TORCH_SUFFIXES]
    if models := [path for path in paths if path.name.endswith("_model_states.pt")]:
        return models
    alike = defaultdict(list)
    for path in paths:
        alike[re.sub(r"\d+", "0", path.name)].append(path)
    return [x for name, own in alike.items() for x in own if len(own) > 1 or "-of-" in name]
