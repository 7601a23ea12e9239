"""Reads parts of a training checkpoint's files, with no memory mapping."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch

from shardplan import WeightsError
from shardplan_torch._transfer import HOST

Box = tuple[slice, ...]  # a range of each dimension

# One read may take in this many bytes that are not wanted, since that is quicker than two.
_GAP_BYTES = 64 << 10


class File:
    """One file of a checkpoint. It is opened for each read, since a folder may have thousands."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._needed = 0
        self._first = path.stat() if path.is_file() else None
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
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                count, now = file.readinto(data.numpy().data), os.fstat(file.fileno())
                if size > _GAP_BYTES:  # the disk fetches the next rows while these are quantized
                    os.posix_fadvise(file.fileno(), offset + size, size, os.POSIX_FADV_WILLNEED)
        except OSError as error:
            raise WeightsError(f"cannot read {self.path}: {error.strerror}") from None
        assert self._first is not None
        if (count, now.st_size, now.st_mtime_ns) != (size, self.size, self._first.st_mtime_ns):
            raise WeightsError(f"{self.path} changed while it was being read")
        return data

    def read_bytes(self, offset: int, size: int) -> bytes:
        return self.read(offset, size).numpy().tobytes()


class FileTensor(NamedTuple):
    """A strided tensor whose first element is at byte `offset` of a file."""

    file: File
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span_bytes(self) -> int:
        """From its first element to the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    def read(self, box: Box) -> torch.Tensor:
        first = sum(part.start * step for part, step in zip(box, self.strides, strict=True))
        shape = tuple(part.stop - part.start for part in box)
        return self._replace(offset=self.offset + first * self.dtype.itemsize, shape=shape)._load()

    def _load(self) -> torch.Tensor:
        """A few rows of a transposed or sliced tensor lie far apart, and are read in halves."""
        if self.span_bytes <= 2 * prod(self.shape) * self.dtype.itemsize + _GAP_BYTES:
            data = self.file.read(self.offset, self.span_bytes)
            return data.view(self.dtype).as_strided(self.shape, self.strides)
        box = [slice(0, size) for size in self.shape]
        axis = max(range(len(box)), key=lambda i: (self.shape[i] > 1, self.strides[i]))
        middle = self.shape[axis] // 2
        halves = slice(0, middle), slice(middle, self.shape[axis])
        return torch.cat(
            [self.read((*box[:axis], half, *box[axis + 1 :])) for half in halves], axis
        )


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Turns whatever goes wrong in parsing a file into an error that names it."""
    try:
        yield
    except WeightsError:
        raise
    except OSError as error:
        raise WeightsError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # a damaged pickle or header can raise nearly any type
        raise WeightsError(f"{path} is cut short or damaged, or is not {kind}") from error
