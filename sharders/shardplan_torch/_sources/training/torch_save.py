"""The format of `torch.save`: a pickle, and the bytes of each storage that it refers to."""

import io
import struct
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any, NamedTuple, cast

import torch

from shardplan import WeightsError
from shardplan_torch._sources.training import safetensors
from shardplan_torch._sources.training.files import FileTensor, SavedFile, Window, parsing
from shardplan_torch._sources.training.tensors import (
    AO_QUANTIZED,
    Chunk,
    SavedTensor,
    in_one_chunk,
    of_shards,
    unreadable,
)
from shardplan_torch._sources.training.unpickle import (
    PickledCall,
    attributes,
    dtype_of,
    size_of,
    unpickle,
)

ZIP_MAGIC = b"PK\x03\x04"
_ZIP_ENTRY = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_UNZIPPED_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8
_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "UntypedStorage": torch.uint8,
    "QUInt8Storage": torch.uint8,
    "QInt8Storage": torch.int8,
    "QInt32Storage": torch.int32,
    "QUInt4x2Storage": torch.uint8,
    "QUInt2x4Storage": torch.uint8,
}


class Archive(NamedTuple):
    """What one call of `torch.save` wrote."""

    content: Any  # plain data and `PickledCall`s
    file: SavedFile
    storage: Callable[[str], range]  # the bytes of a storage in the file, by its key

    def tensor(self, value: object) -> SavedTensor | None:
        """The tensor that a part of `content` stands for, if it is one."""
        if not isinstance(value, PickledCall):
            return None
        match value.name, value.args:
            case "_rebuild_tensor_v2" | "_rebuild_tensor", args:
                return self._strided(_STORAGE_DTYPES[args[0][1].name], *args[:4], *args[6:7])
            case "_rebuild_tensor_v3", args:
                return self._strided(dtype_of(args[6]), *args[:4], *args[7:8])
            case "_rebuild_qtensor", (_, _, shape, *_):
                return unreadable(size_of(shape), AO_QUANTIZED)
            case "_rebuild_sparse_tensor", (_, parts):
                shape = next(x for x in parts if isinstance(x, PickledCall) and x.name == "Size")
                return unreadable(size_of(shape), "sparse tensor")
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (inner, *_):
                return self.tensor(inner)
            case "_rebuild_meta_tensor_no_storage", (dtype, shape, *_):
                return SavedTensor(dtype_of(dtype), size_of(shape))
            case "_rebuild_from_type_v2", (build, kind, args, state):
                if build.name == "_rebuild_wrapper_subclass":
                    return self._wrapper(
                        kind.name, dtype_of(args[1]), size_of(args[2]), attributes(state)
                    )
                return self.tensor(build(*args))
        return None

    def _strided(
        self,
        dtype: torch.dtype,
        storage: Any,
        offset: int,
        shape: Any,
        strides: Any,
        bits: Any = None,
    ) -> SavedTensor:
        held, flags = (
            self.storage(storage[2]),
            (bool(bits and bits.get(x)) for x in ("neg", "conj")),
        )
        start = held.start + offset * dtype.itemsize
        view = FileTensor(self.file, start, dtype, size_of(shape), size_of(strides), *flags)
        if view.span_bytes and start + view.span_bytes > held.stop:
            raise ValueError("a tensor is larger than its storage")
        return in_one_chunk(dtype, view.shape, view.read, view, self.file)

    def _wrapper(
        self, kind: str, dtype: torch.dtype, shape: tuple[int, ...], state: Any
    ) -> SavedTensor | None:
        """A subclass that keeps its values in other tensors."""
        if kind in ("UInt4Tensor", "UInt2Tensor") and (packed := self.tensor(state["elem"])):
            return replace(packed, bits=8 // state["N"])
        if kind == "ShardedTensor":
            shards = [(s.state["metadata"].state, self.tensor(s.state["tensor"])) for s in state[0]]
            return of_shards(dtype, shape, [(at["shard_offsets"], s) for at, s in shards if s])
        if kind == "DTensor" and (local := self.tensor(state["_local_tensor"])):
            corner = [0] * len(shape) if local.shape == shape else _corner(state["_spec"], shape)
            return of_shards(dtype, shape, [(corner, local)] if corner is not None else [])
        return unreadable(shape, kind)


def _corner(spec: PickledCall, shape: tuple[int, ...]) -> list[int] | None:
    """Where a rank's part of a `DTensor` lies, if it was cut as `torch.chunk` cuts."""
    corner, sizes = [0] * len(shape), list(shape)
    with suppress(KeyError, AttributeError, TypeError):  # another release's mesh
        mesh = spec.state["mesh"].state
        axes = zip(mesh["_layout"].state["axes"], mesh["_coordinate_on_dim"], strict=True)
        for placement, (axis, place) in zip(spec.state["placements"], axes, strict=True):
            if placement.name == "Shard":
                dim = placement.state["dim"]
                each = -(-sizes[dim] // prod(axis.state["shape"]))
                start = min(place * each, sizes[dim])
                corner[dim], sizes[dim] = corner[dim] + start, min(each, sizes[dim] - start)
            elif placement.name != "Replicate":
                return None
        return corner
    return None


def archived_chunk(
    key: str,
    dtype: torch.dtype,
    offsets: tuple[int, ...],
    sizes: tuple[int, ...],
    file: SavedFile,
    span: range,
) -> Chunk:
    """A chunk that an index lists. Its own header is opened only when its values are needed."""

    @cache
    def stored() -> Chunk:
        with parsing(file.path, f"the file that holds key {key!r}"):
            if safetensors.is_safetensors(file):
                tensor: Any = safetensors.read_header(file)[key]
                (chunk,) = tensor.chunks
            else:
                archive = read_archive(file, span.start, len(span))
                tensor = archive.tensor(archive.content)
                if tensor.obstacle:
                    raise WeightsError(
                        f"key {key!r} in {file.path} is {tensor}, which cannot be read"
                    )
                chunk = tensor.chunks[0]._replace(offsets=offsets)
            if (tensor.dtype, chunk.offsets, chunk.sizes) != (dtype, offsets, sizes):
                raise ValueError("not the chunk that the index lists")
            return cast(Chunk, chunk)

    return Chunk(offsets, sizes, lambda box: stored().read(box), file)


def read_archive(file: SavedFile, start: int, size: int) -> Archive:
    """The archive in these bytes of a file. Only its pickle is read."""
    if file.read_bytes(start, len(ZIP_MAGIC)) != ZIP_MAGIC:
        return _read_unzipped(file, start)
    try:
        with zipfile.ZipFile(Window(file, start, size)) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    except zipfile.BadZipFile:
        raise WeightsError(
            f"{file.path} is cut short or damaged: it lacks the index at the end of a torch.save "
            "archive, so no table can be found in it"
        ) from None

    def locate(name: str) -> range:
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise WeightsError(f"{file.path} was compressed after torch.save: save it again")
        header = start + entry.header_offset
        lengths = _ZIP_ENTRY.unpack(file.read_bytes(header, _ZIP_ENTRY.size))
        first = header + _ZIP_ENTRY.size + sum(lengths)
        return range(first, first + entry.file_size)

    def content(name: str) -> bytes:
        held = locate(name)
        return file.read_bytes(held.start, len(held))

    if "constants.pkl" in entries:
        raise WeightsError(
            f"{file.path} is a TorchScript archive, and no state dict. If you trust its code, "
            "torch.save(torch.jit.load(path).state_dict(), new_path) writes one"
        )
    if "byteorder" in entries and content("byteorder") != b"little":
        raise WeightsError(f"{file.path} was saved on a big-endian machine, and cannot be read")
    return Archive(unpickle(io.BytesIO(content("data.pkl"))), file, lambda k: locate(f"data/{k}"))


def _read_unzipped(file: SavedFile, start: int) -> Archive:
    """The format before torch 1.6: five pickles, then each storage after its count of elements."""
    with io.BufferedReader(Window(file, start, file.size - start)) as stream:
        if unpickle(stream) != _UNZIPPED_MAGIC:
            raise ValueError("another kind of pickle")
        _version, _system = unpickle(stream), unpickle(stream)
        references: list[Any] = []
        content, keys = unpickle(stream, references), unpickle(stream)
        at = start + stream.tell()
    sizes = {key: n * _STORAGE_DTYPES[kind.name].itemsize for _, kind, key, _, n, *_ in references}
    storages = {}
    for key in keys:
        storages[key] = range(at + _COUNT_BYTES, at + _COUNT_BYTES + sizes[key])
        at = storages[key].stop
    file.expect(at)
    return Archive(content, file, storages.__getitem__)
