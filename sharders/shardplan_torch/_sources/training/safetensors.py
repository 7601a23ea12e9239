"""The safetensors format, in one file or several. Its library would map whole files."""

import json

import torch

from shardplan import WeightsError
from shardplan_torch._bucket.place import Place, matching
from shardplan_torch._sources.training.files import FileTensor, SavedFile, parsing
from shardplan_torch._sources.training.tensors import Chunk, SavedTensor, ends_of, unreadable

LENGTH_BYTES = 8
INDEX_SUFFIX = ".safetensors.index.json"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


def is_safetensors(file: SavedFile) -> bool:
    return file.size > LENGTH_BYTES and file.read_bytes(LENGTH_BYTES, 1) == b"{"


def read_header(file: SavedFile) -> dict[str, SavedTensor]:
    with parsing(file.path, "a safetensors file"):
        length = int.from_bytes(file.read_bytes(0, LENGTH_BYTES), "little")
        if not is_safetensors(file):
            raise ValueError("no header")
        entries = json.loads(file.read_bytes(LENGTH_BYTES, length))
        metadata = entries.pop("__metadata__", None) or {}
        # Where torch.distributed.checkpoint wrote the file, its tensors are one rank's chunks.
        placed = json.loads(metadata.get("DCP_SHARDING_INFO", "{}"))
        tensors = {}
        for key, entry in entries.items():
            start, stop = (LENGTH_BYTES + length + at for at in entry["data_offsets"])
            file.expect(stop)
            sizes = tuple(entry["shape"])
            if (dtype := _DTYPES.get(entry["dtype"])) is None:
                tensors[key] = unreadable(sizes, entry["dtype"])
                continue
            view = FileTensor.contiguous(file, start, dtype, sizes)
            if view.span_bytes != stop - start:
                raise ValueError("a shape and a size that disagree")
            offsets = tuple(placed[key]["saved_offsets"]) if key in placed else (0,) * len(sizes)
            chunks, shape = [Chunk(offsets, sizes, view.read, file)], ends_of(offsets, sizes)
            tensors[key] = SavedTensor(
                dtype, shape, chunks, place=view, is_open_ended=key in placed
            )
        # Of tied tensors, `save_model` keeps one, and notes each other name with that one's.
        return {name: tensors[kept] for name, kept in metadata.items() if kept in tensors} | tensors


def files_of_index(index: Place) -> list[Place]:
    with parsing(index, "an index of safetensors files"):
        owners = json.loads(index.read_bytes())["weight_map"]
        for key, name in owners.items():
            if not (index.parent / name).is_file():
                raise WeightsError(f"{index.parent / name} is missing, and with it key {key!r}")
        return [index.parent / name for name in dict.fromkeys(owners.values())]


def files_in(folder: Place) -> list[Place]:
    """The safetensors files that the folder's index lists, or else all."""
    if indexes := matching(folder, f"[!.]*{INDEX_SUFFIX}"):
        return [path for index in indexes for path in files_of_index(index)]
    return matching(folder, "[!.]*.safetensors")
