"""The folders of `torch.distributed.checkpoint`: a pickled index, and chunks in `.distcp` files.

torch's own reader unpickles the index freely, and loads a whole chunk to give any part of it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from shardplan import WeightsError
from shardplan_torch._sources.training import safetensors
from shardplan_torch._sources.training.files import Box, File, parsing
from shardplan_torch._sources.training.tensors import Chunk, SavedTensor
from shardplan_torch._sources.training.torch_save import read_archive
from shardplan_torch._sources.training.unpickle import dtype_of, size_of, unpickle


def indexes_in(folder: Path) -> list[Path]:
    """Its one index, or each rank's if it was saved with `use_collectives=False`."""
    return list(folder.glob(".metadata")) or sorted(folder.glob("__*.metadata"))


def read_indexes(indexes: Iterable[Path]) -> dict[str, SavedTensor]:
    tensors: dict[str, SavedTensor] = {}
    seen: set[tuple[object, ...]] = set()
    file_at = cache(File)
    for index in indexes:
        with parsing(index, "the index of a torch.distributed.checkpoint"):
            for key, tensor in _read_index(index, file_at):
                chunks = [c for c in tensor.chunks if (key, c.offsets, c.sizes) not in seen]
                seen.update((key, c.offsets, c.sizes) for c in chunks)  # each rank has a replica
                tensor.chunks = []
                tensors.setdefault(key, tensor).chunks += chunks
    return tensors


def _read_index(index: Path, file_at: Callable[[Path], File]) -> Iterable[tuple[str, SavedTensor]]:
    with index.open("rb") as stream:
        metadata = unpickle(stream).state
    places = {}
    for entry, record in metadata["storage_data"].items():
        place = record.state
        if transforms := place.get("transform_descriptors"):
            raise WeightsError(
                f"{index.parent} was saved through {transforms}, so its rows cannot be read in "
                "place. Save it with no extension"
            )
        file = file_at(index.parent / place["relative_path"])
        file.expect(place["offset"] + place["length"])
        offsets = size_of(entry.state.get("offset") or ())
        places[entry.state["fqn"], offsets] = file, place["offset"], place["length"]
    steps: Any = metadata.get("planner_data")
    for key, record in metadata["state_dict_metadata"].items():
        if record.name != "TensorStorageMetadata":
            continue
        properties = record.state["properties"].state
        dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
        tensor = SavedTensor(dtype, size_of(record.state["size"]))
        if isinstance(steps, dict) and key in steps:
            tensor.nesting = "".join(f"{step}." for step in steps[key][:-1])
        for chunk in record.state["chunks"]:
            offsets, sizes = size_of(chunk.state["offsets"]), size_of(chunk.state["sizes"])
            if all(sizes):
                file, start, size = places[key, offsets]
                read = _ChunkReader(key, dtype, offsets, sizes, file, start, size)
                tensor.chunks.append(Chunk(offsets, sizes, read, file))
        yield key, tensor


@dataclass
class _ChunkReader:
    """Reads a chunk, whose own header is opened only when its values are first needed."""

    key: str
    dtype: torch.dtype
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: File
    start: int
    size: int

    def __call__(self, box: Box) -> torch.Tensor:
        return self._stored.read(box)

    @cached_property
    def _stored(self) -> Chunk:
        with parsing(self.file.path, f"the file that holds key {self.key!r}"):
            if safetensors.is_safetensors(self.file):
                dtype, chunk = safetensors.read_header(self.file).chunks[self.key]
            else:
                archive = read_archive(self.file, self.start, self.size)
                tensor: Any = archive.tensor(archive.content)
                dtype, chunk = tensor.dtype, tensor.chunks[0]._replace(offsets=self.offsets)
            if (dtype, chunk.offsets, chunk.sizes) != (self.dtype, self.offsets, self.sizes):
                raise ValueError("not the chunk that the index lists")
            return chunk
