"""The safetensors format, in one file or several. Its library would map whole files."""

import json
import re
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch

from shardplan import WeightsError
from shardplan_torch._sources.training.files import File, FileTensor, parsing
from shardplan_torch._sources.training.tensors import Chunk, SavedTensor

LENGTH_BYTES = 8
INDEX_SUFFIX = ".safetensors.index.json"
_PART = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")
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
    "BOOL": torch.bool,
}


class Header(NamedTuple):
    """One file's metadata and tensors."""

    metadata: dict[str, str]
    chunks: dict[str, tuple[torch.dtype, Chunk]]


def is_safetensors(file: File) -> bool:
    return file.size > LENGTH_BYTES and file.read_bytes(LENGTH_BYTES, 2) in (b'{"', b"{}", b"{ ")


def read_header(file: File) -> Header:
    with parsing(file.path, "a safetensors file"):
        length = int.from_bytes(file.read_bytes(0, LENGTH_BYTES), "little")
        if not is_safetensors(file):
            raise ValueError("no header")
        entries = json.loads(file.read_bytes(LENGTH_BYTES, length))
        metadata = entries.pop("__metadata__", None) or {}
        # Where torch.distributed.checkpoint wrote the file, its tensors are one rank's chunks.
        placed = json.loads(metadata.get("DCP_SHARDING_INFO", "{}"))
        chunks = {}
        for key, entry in entries.items():
            start, stop = (LENGTH_BYTES + length + at for at in entry["data_offsets"])
            file.expect(stop)
            if dtype := _DTYPES.get(entry["dtype"]):
                shape = tuple(entry["shape"])
                strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
                view = FileTensor(file, start, dtype, shape, strides)
                if view.span_bytes != stop - start:
                    raise ValueError("a shape and a size that disagree")
                offsets = placed[key]["saved_offsets"] if key in placed else [0] * len(shape)
                chunks[key] = dtype, Chunk(tuple(offsets), shape, view.read, file)
        return Header(metadata, chunks)


def read_files(paths: Iterable[Path]) -> dict[str, SavedTensor]:
    tensors: dict[str, SavedTensor] = {}
    for path in paths:
        for key, (dtype, chunk) in read_header(File(path)).chunks.items():
            ends = tuple(map(sum, zip(chunk.offsets, chunk.sizes, strict=True)))
            tensor = tensors.setdefault(key, SavedTensor(dtype, ends))
            tensor.shape = tuple(map(max, tensor.shape, ends))
            tensor.chunks.append(chunk)
    return tensors


def files_of_index(index: Path) -> list[Path]:
    with parsing(index, "an index of safetensors files"):
        owners = json.loads(index.read_bytes())["weight_map"]
        for key, name in owners.items():
            if not (index.parent / name).is_file():
                raise WeightsError(f"{index.parent / name} is missing, and with it key {key!r}")
        return [index.parent / name for name in dict.fromkeys(owners.values())]


def files_in(folder: Path) -> list[Path]:
    """Those that the folder's index lists, or else all. A part that is missing is an error."""
    if indexes := sorted(folder.glob(f"[!.]*{INDEX_SUFFIX}")):
        return [path for index in indexes for path in files_of_index(index)]
    paths = sorted(folder.glob("[!.]*.safetensors"))
    parts = filter(None, (_PART.fullmatch(path.name) for path in paths))
    for start, end, count in {(part[1], part[3], part[4]) for part in parts}:
        if (found := sum(p.name.startswith(start) and p.name.endswith(end) for p in paths)) < int(
            count
        ):
            raise WeightsError(f"{folder} has only {found} of the files {start}*{end}")
    return paths
