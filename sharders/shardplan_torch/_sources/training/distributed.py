"""The folders of `torch.distributed.checkpoint`: a pickled index, and chunks in `.distcp` files.

torch's own reader unpickles the index freely, and loads a whole chunk to give any part of it.
"""

import io
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from shardplan import WeightsError
from shardplan_torch._bucket.place import Place, matching
from shardplan_torch._sources.training.files import SavedFile, parsing, times_of
from shardplan_torch._sources.training.safetensors import is_safetensors
from shardplan_torch._sources.training.tensors import SavedTensor, joined
from shardplan_torch._sources.training.torch_save import archived_chunk
from shardplan_torch._sources.training.unpickle import dtype_of, size_of, unpickle


def indexes_in(folder: Place) -> list[Place]:
    """A folder's one index, or each rank's if it was last saved with `use_collectives=False`."""
    kinds = matching(folder, ".metadata"), matching(folder, "__*.metadata")
    return max(kinds, key=lambda paths: max((x.stat().st_mtime_ns for x in paths), default=-1))


def read_indexes(indexes: Iterable[Place]) -> dict[str, SavedTensor]:
    tensors: list[tuple[str, SavedTensor]] = []
    for index in indexes:
        with parsing(index, "the index of a torch.distributed.checkpoint"):
            tensors += _read_index(index)
    return joined(tensors)


def _refuse_mix(index: Place, ends: Mapping[SavedFile, int]) -> None:
    """Refuses a folder that has files of two saves. A save writes over the files in place, and its
    index last. If it fails, the index of the save before describes files of both. Their sizes or
    their times show that."""
    if any(file.fault() for file in ends):
        return  # which each table reports
    written, made = times_of(index)
    times = {file: times_of(file.path) for file in ends}
    # In a safetensors file, the index does not count the header.
    later = [file for file, end in ends.items() if file.size > end and not is_safetensors(file)]
    if any(own < written for own, _ in times.values()):
        # A copy that does not keep the times makes each file anew, in any order.
        is_copy = {
            x: made <= written <= born <= own or not born for x, (own, born) in times.items()
        }
        later += [file for file, (own, _) in times.items() if own > written and not is_copy[file]]
    if later:
        raise WeightsError(
            f"{index.parent} is a mix of two saves: {later[0].path.name} was written after "
            f"{index.name}, by a save that failed or is still running. Save it again, to a new "
            f"folder. If only a copy has changed the files' times, `touch` its {index.name}"
        )


def _read_index(index: Place) -> Iterable[tuple[str, SavedTensor]]:
    metadata = unpickle(io.BytesIO(index.read_bytes())).state
    places, file_at, ends = {}, cache(SavedFile), Counter[SavedFile]()
    for entry, record in metadata["storage_data"].items():
        place = record.state
        if transforms := place.get("transform_descriptors"):
            raise WeightsError(
                f"{index.parent} was saved through {transforms}, so its rows cannot be read in "
                "place. Save it with no extension"
            )
        file = file_at(index.parent / place["relative_path"])
        ends[file] = max(ends[file], place["offset"] + place["length"])
        file.expect(ends[file])
        offsets = size_of(entry.state.get("offset") or ())
        places[entry.state["fqn"], offsets] = (
            file,
            range(place["offset"], place["offset"] + place["length"]),
        )
    _refuse_mix(index, ends)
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
                tensor.chunks.append(
                    archived_chunk(key, dtype, offsets, sizes, *places[key, offsets])
                )
        yield key, tensor
