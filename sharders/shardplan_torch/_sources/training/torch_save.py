"""The format of `torch.save`: a pickle, and the bytes of each storage that it refers to."""

import io
import struct
import zipfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardplan import WeightsError
from shardplan_torch._sources.training.files import File, FileTensor
from shardplan_torch._sources.training.tensors import SavedTensor, in_one_chunk, of_shards
from shardplan_torch._sources.training.unpickle import (
    Record,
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
}


class Archive(NamedTuple):
    """What one call of `torch.save` wrote."""

    content: Any  # plain data and `Record`s
    file: File
    storage: Callable[[str], range]  # the bytes of a storage in the file, by its key

    def tensor(self, value: object) -> SavedTensor | None:
        """The tensor that a part of `content` stands for, if it is one."""
        if not isinstance(value, Record):
            return None
        match value.name, value.args:
            case "_rebuild_tensor_v2" | "_rebuild_tensor", (storage, offset, shape, strides, *_):
                return self._strided(storage, offset, shape, strides)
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

    def _strided(self, storage: Any, offset: int, shape: Any, strides: Any) -> SavedTensor | None:
        _, kind, key, *_ = storage
        if (dtype := _STORAGE_DTYPES.get(kind.name)) is None:
            return None
        held = self.storage(key)
        start = held.start + offset * dtype.itemsize
        view = FileTensor(self.file, start, dtype, size_of(shape), size_of(strides))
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
        if kind == "DTensor":
            local = self.tensor(state["_local_tensor"])
            return local if local and local.shape == shape else SavedTensor(dtype, shape)
        return None


def read_archive(file: File, start: int, size: int) -> Archive:
    """The archive in these bytes of a file. Only its pickle is read."""
    if file.read_bytes(start, len(ZIP_MAGIC)) != ZIP_MAGIC:
        return _read_unzipped(file, start)
    try:
        with zipfile.ZipFile(_Window(file, start, size)) as archive:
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

    if "byteorder" in entries and content("byteorder") != b"little":
        raise WeightsError(f"{file.path} was saved on a big-endian machine, and cannot be read")
    return Archive(unpickle(io.BytesIO(content("data.pkl"))), file, lambda k: locate(f"data/{k}"))


def _read_unzipped(file: File, start: int) -> Archive:
    """The format before torch 1.6: five pickles, then each storage after its count of elements."""
    with file.path.open("rb") as stream:
        stream.seek(start)
        if unpickle(stream) != _UNZIPPED_MAGIC:
            raise ValueError("another kind of pickle")
        _version, _system = unpickle(stream), unpickle(stream)
        references: list[Any] = []
        content, keys = unpickle(stream, references), unpickle(stream)
        at = stream.tell()
    sizes = {key: n * _STORAGE_DTYPES[kind.name].itemsize for _, kind, key, _, n, *_ in references}
    storages = {}
    for key in keys:
        storages[key] = range(at + _COUNT_BYTES, at + _COUNT_BYTES + sizes[key])
        at = storages[key].stop
    file.expect(at)
    return Archive(content, file, storages.__getitem__)


class _Window(io.RawIOBase):
    """Some bytes of a file as a file of their own, for `zipfile`."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        self._at = max(0, origin + offset)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._at)
        data = self._file.read_bytes(self._start + self._at, left if size < 0 else min(size, left))
        self._at += len(data)
        return data
