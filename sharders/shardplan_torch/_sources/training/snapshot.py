"""The folders of torchsnapshot: a manifest of each rank's tensors, and their bytes in files."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote

import yaml

from shardplan_torch._bucket.place import Place
from shardplan_torch._sources.training.files import FileTensor, SavedFile, parsing
from shardplan_torch._sources.training.tensors import (
    AO_QUANTIZED,
    Chunk,
    SavedTensor,
    ends_of,
    joined,
    unreadable,
)
from shardplan_torch._sources.training.torch_save import archived_chunk
from shardplan_torch._sources.training.unpickle import DTYPES

MANIFEST = ".snapshot_metadata"


def read_snapshot(folder: Place) -> dict[str, SavedTensor]:
    with parsing(folder / MANIFEST, "the manifest of a torchsnapshot"):
        # Later releases write JSON, which is YAML too.
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        manifest = yaml.load((folder / MANIFEST).read_bytes(), loader)["manifest"]
        return joined(_tensors(manifest, cache(lambda name: SavedFile(folder / name))))


def _tensors(
    manifest: Any, file_at: Callable[[str], SavedFile]
) -> Iterator[tuple[str, SavedTensor]]:
    for path, entry in manifest.items():
        _rank, *around, name = map(unquote, path.split("/"))
        parts = entry.get("shards") or entry.get("chunks") or []
        if entry["type"] == "Tensor":
            parts = [{"offsets": [0] * len(entry["shape"]), "tensor": entry}]
        for part in parts:
            tensor = _tensor(path, part["tensor"], tuple(part["offsets"]), file_at)
            tensor.nesting = "".join(f"{step}." for step in around)
            yield tensor.nesting + name, tensor


def _tensor(
    key: str, entry: Any, offsets: tuple[int, ...], file_at: Callable[[str], SavedFile]
) -> SavedTensor:
    """One chunk, as a tensor that ends where the chunk does."""
    file, sizes = file_at(entry["location"]), tuple(entry["shape"])
    dtype, shape = DTYPES[entry["dtype"].removeprefix("torch.")], ends_of(offsets, sizes)
    start, stop = entry.get("byte_range") or (0, file.size)
    if entry["serializer"] == "buffer_protocol":
        view = FileTensor.contiguous(file, start, dtype, sizes)
        file.expect(start + view.span_bytes)
        chunk = Chunk(offsets, sizes, view.read, file)
    elif entry["serializer"] == "torch_save" and not str(dtype).startswith("torch.q"):
        chunk = archived_chunk(key, dtype, offsets, sizes, file, range(start, stop))
    else:
        return unreadable(shape, AO_QUANTIZED)
    return SavedTensor(dtype, shape, [chunk], is_open_ended=True)
