"""Reads parts of a training checkpoint's files, with no memory mapping."""

import ctypes
import io
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from shardplan import WeightsError
from shardplan_torch._bucket.place import BucketPath, Place
from shardplan_torch._transfer import HOST

Box = tuple[slice, ...]  # a range of each dimension

# One read may take in this many bytes that are not wanted, since that is quicker than two.
_GAP_BYTES = 64 << 10
_AT_FDCWD, _STATX_BTIME = -100, 0x800


class SavedFile:
    """One file of a checkpoint. It is opened for each read, since a folder may have thousands."""

    def __init__(self, path: Place) -> None:
        self.path = path
        self._needed = 0
        self._first: Any = None
        with suppress(FileNotFoundError, NotADirectoryError):
            status = path.stat()
            if not isinstance(status, os.stat_result) or stat.S_ISREG(status.st_mode):
                self._first = status
        self.size = self._first.st_size if self._first else 0

    def expect(self, size: int) -> None:
        """Notes that the checkpoint's index has data in this file up to byte `size`."""
        self._needed = max(self._needed, size)

    def fault(self) -> str | None:
        if self._first is None:
            return f"{self.path} is missing"
        if self.size < self._needed:
            return f"{self.path} is cut short, at {self.size:,} of {self._needed:,} bytes"
        return None

    def read(self, offset: int, size: int) -> torch.Tensor:
        """These bytes, as uint8. A file that a trainer has saved over meanwhile is an error."""
        self.expect(offset + size)
        if fault := self.fault():
            raise WeightsError(fault)
        data = torch.empty(size, dtype=torch.uint8, device=HOST)
        if not self._read_unchanged(offset, data.numpy()):
            raise WeightsError(f"{self.path} changed while it was being read")
        return data

    def read_bytes(self, offset: int, size: int) -> bytes:
        return self.read(offset, size).numpy().tobytes()

    def _read_unchanged(self, offset: int, out: Any) -> bool:
        path, size = self.path, len(out)
        if isinstance(path, BucketPath):
            if (data := path.bucket.read(path.key, offset, size, self._first.e_tag)) is None:
                return False
            out[: len(data)] = np.frombuffer(data, np.uint8)
            return len(data) == size
        try:
            with path.open("rb") as file:
                file.seek(offset)
                count, now = file.readinto(out.data), os.fstat(file.fileno())
                if size > _GAP_BYTES:  # the disk fetches the next rows while these are quantized
                    os.posix_fadvise(file.fileno(), offset + size, size, os.POSIX_FADV_WILLNEED)
        except OSError as error:
            raise WeightsError(f"cannot read {path}: {error.strerror}") from None
        return (count, now.st_size, now.st_mtime_ns) == (size, self.size, self._first.st_mtime_ns)


class Window(io.RawIOBase):
    """Some bytes of a file as a file of their own, for `zipfile` and `pickle`."""

    def __init__(self, file: SavedFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        self._at = max(0, origin + offset)
        return self._at

    def readinto(self, out: Any) -> int:
        if count := max(0, min(len(out), self._size - self._at)):
            out[:count] = self._file.read_bytes(self._start + self._at, count)
        self._at += count
        return count


class FileTensor(NamedTuple):
    """A strided tensor whose first element is at byte `offset` of a file."""

    file: SavedFile
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_negated: bool = False
    is_conjugated: bool = False

    @classmethod
    def contiguous(
        cls, file: SavedFile, offset: int, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> "FileTensor":
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(file, offset, dtype, shape, strides)

    @property
    def span_bytes(self) -> int:
        """The bytes from the tensor's first element to the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    def read(self, box: Box) -> torch.Tensor:
        first = sum(part.start * step for part, step in zip(box, self.strides, strict=True))
        shape = tuple(part.stop - part.start for part in box)
        return self._replace(offset=self.offset + first * self.dtype.itemsize, shape=shape)._load()

    def _load(self) -> torch.Tensor:
        """Reads a part of the tensor. A few rows of a transposed or sliced tensor lie far apart,
        and are read in halves."""
        if self.span_bytes <= 2 * prod(self.shape) * self.dtype.itemsize + _GAP_BYTES:
            data = self.file.read(self.offset, self.span_bytes)
            values = data.view(self.dtype).as_strided(self.shape, self.strides)
            values = values.conj_physical() if self.is_conjugated else values
            return values.neg() if self.is_negated else values
        box = [slice(0, size) for size in self.shape]
        axis = max(range(len(box)), key=lambda i: (self.shape[i] > 1, self.strides[i]))
        middle = self.shape[axis] // 2
        halves = slice(0, middle), slice(middle, self.shape[axis])
        return torch.cat(
            [self.read((*box[:axis], half, *box[axis + 1 :])) for half in halves], axis
        )


def times_of(path: Place) -> tuple[int, int]:
    """When a file was last written, and when it was made or else 0, in nanoseconds."""
    if isinstance(path, BucketPath):
        return path.stat().st_mtime_ns, 0
    status = ctypes.create_string_buffer(256)  # Python has no `statx` of its own
    ctypes.CDLL(None).statx(_AT_FDCWD, bytes(path), 0, _STATX_BTIME, status)
    known, seconds, nanoseconds = struct.unpack_from("I76xqI", status)
    return path.stat().st_mtime_ns, (seconds * 10**9 + nanoseconds) * bool(known & _STATX_BTIME)


@contextmanager
def parsing(path: Place, kind: str) -> Iterator[None]:
    """Turns whatever goes wrong in parsing a file into an error that names it."""
    try:
        yield
    except WeightsError:
        raise
    except OSError as error:
        raise WeightsError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # a damaged pickle or header can raise nearly any type
        raise WeightsError(f"{path} is cut short or damaged, or is not {kind}") from error
