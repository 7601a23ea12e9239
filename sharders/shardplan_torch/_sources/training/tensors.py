"""A training checkpoint in any format, as tensors by key, each made of chunks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from typing import NamedTuple

import torch

from shardplan import WeightsError
from shardplan_torch._bucket.place import Place
from shardplan_torch._sources.training.files import Box, SavedFile
from shardplan_torch._transfer import HOST

AO_QUANTIZED = "quantized by torch.ao"


class Chunk(NamedTuple):
    """The block of a tensor that one of the trainer's ranks saved."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    read: Callable[[Box], torch.Tensor]  # counted from the chunk's own corner
    file: SavedFile | None = None


@dataclass
class SavedTensor:
    """A tensor of which any run of rows can be read without the rest."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: list[Chunk] = field(default_factory=list)
    #: The start of its key that names the dicts around its state dict, such as "app.model.".
    nesting: str = ""
    #: 4 or 2, if TorchRec marked these bytes as packed integers of that size.
    bits: int | None = None
    #: Where its values lie, if that is known. Tied weights have the same.
    place: object = None
    #: Whether its shape is only as far as its chunks reach.
    is_open_ended: bool = False
    #: What it is, if its values cannot be read.
    obstacle: str | None = None

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.shape)) or "scalar"
        return f"{shape} {self.obstacle or str(self.dtype).removeprefix('torch.')}"

    def is_covered(self) -> bool:
        """Whether its chunks fill it, with no gap and no overlap."""
        blocks = [(chunk.offsets, chunk.sizes) for chunk in self.chunks]
        return not self.obstacle and _corners(blocks) == _corners(
            [((0,) * len(self.shape), self.shape)]
        )

    def fault(self) -> str | None:
        """Why it cannot be read whole, if it cannot. This reads no values."""
        if self.obstacle:
            return f"it is {self}, which cannot be read"
        files = dict.fromkeys(chunk.file for chunk in self.chunks if chunk.file)
        if fault := next(filter(None, (file.fault() for file in files)), None):
            return fault
        if self.is_covered():
            return None
        saved = sum(prod(chunk.sizes) for chunk in self.chunks)
        if saved >= prod(self.shape):
            return f"it is saved more than once, in {', '.join(f.path.name for f in files)}"
        return (
            f"only {saved:,} of its {prod(self.shape):,} values are there. It was on the meta "
            "device, or other ranks have the rest: give the folder that has the files of all ranks"
        )

    def read(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """These rows, or all of it. The result may be a view, and on any device."""
        box, chunks = [slice(0, size) for size in self.shape], self.chunks
        if stop is not None:
            box[0] = slice(start, stop)
            chunks = [c for c in chunks if start - c.sizes[0] < c.offsets[0] < stop]
        shape = tuple(part.stop - part.start for part in box)
        whole = torch.empty(shape, dtype=self.dtype, device=HOST)
        for chunk in chunks:
            shared = [
                slice(max(part.start, offset), min(part.stop, offset + size))
                for part, offset, size in zip(box, chunk.offsets, chunk.sizes, strict=True)
            ]
            if all(part.start < part.stop for part in shared):
                values = chunk.read(_seen_from(chunk.offsets, shared))
                if shared == box:
                    return values
                whole[_seen_from([part.start for part in box], shared)] = values
        return whole


class SavedState(NamedTuple):
    """A checkpoint's tensors. A key joins the names of the dicts around a tensor with dots."""

    name: str  # what messages call it
    tensors: dict[str, SavedTensor]
    path: Place | None = None

    def error(self, problem: str) -> WeightsError:
        return WeightsError(f"{self.name} {problem}")

    def intact(self, key: str, label: str) -> SavedTensor:
        """The tensor at `key`, if all of it is there. `label` says what it is needed as."""
        if fault := self.tensors[key].fault():
            raise self.error(f"cannot give {label}, key {key!r}: {fault}")
        return self.tensors[key]

    def under(self, prefix: str) -> "SavedState":
        """The tensors whose keys start with this prefix, by the rest of their keys."""
        start = prefix.removesuffix(".") + "." if prefix else ""
        kept = {k.removeprefix(start): v for k, v in self.tensors.items() if k.startswith(start)}
        if start and not kept:
            starts = sorted({key.partition(".")[0] for key in self.tensors})[:8]
            raise self.error(f"has no key under {prefix!r}. Its keys start with {starts}")
        return SavedState(f"{self.name}, under {start!r}," if start else self.name, kept, self.path)


def in_one_chunk(
    dtype: torch.dtype,
    shape: Sequence[int],
    read: Callable[[Box], torch.Tensor],
    place: object,
    file: SavedFile | None = None,
) -> SavedTensor:
    chunk = Chunk((0,) * len(shape), tuple(shape), read, file)
    return SavedTensor(dtype, tuple(shape), [chunk], place=place)


def unreadable(shape: Sequence[int], what: str) -> SavedTensor:
    """A tensor in a form that is not read. It is listed, so that no table is passed over."""
    return SavedTensor(torch.uint8, tuple(shape), obstacle=what)


def ends_of(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(offset + size for offset, size in zip(offsets, sizes, strict=True))


def joined(
    parts: Iterable[tuple[str, SavedTensor]], of_ranks: bool = True
) -> dict[str, SavedTensor]:
    """Whole tensors from what each rank or file has of them. Of a chunk that several ranks have,
    the first is read. Where the files are not `of_ranks`, a second copy is a fault."""
    tensors: dict[str, SavedTensor] = {}
    copies: dict[str, dict[object, list[Chunk]]] = defaultdict(lambda: defaultdict(list))
    for key, part in parts:
        whole = tensors.setdefault(key, replace(part, chunks=[]))
        if whole.is_open_ended and len(part.shape) == len(whole.shape):
            whole.shape = tuple(map(max, whole.shape, part.shape))
        elif part.shape != whole.shape:
            whole.obstacle = "tensor that has another shape in another file"
        if part.dtype != whole.dtype:
            whole.obstacle = "tensor that has another type in another file"
        for chunk in part.chunks:
            same = (chunk.offsets, chunk.sizes) if of_ranks or part.is_open_ended else object()
            copies[key][same].append(chunk)
    for key, own in copies.items():
        tensors[key].chunks = [_first_of(key, same) for same in own.values()]
    return tensors


def _first_of(key: str, copies: list[Chunk]) -> Chunk:
    """The first of a chunk's copies. Ranks may keep different parts of a table under one key, and a
    folder may have two saves. So what is read of a matrix is held against its second and last copy.
    Running statistics differ."""
    first, *others = copies
    if not others or len(first.sizes) < 2:
        return first

    def read(box: Box) -> torch.Tensor:
        values = first.read(box)
        for other in others[:: max(len(others) - 1, 1)]:
            if not _bytes_of(values).equal(_bytes_of(other.read(box))):
                files = " and ".join(x.file.path.name for x in (first, other) if x.file)
                raise WeightsError(
                    f"key {key!r} is saved more than once, with other values: in {files}. They are "
                    "different saves, or parts of a tensor that do not say where they belong"
                )
        return values

    return first._replace(read=read)


def _bytes_of(values: torch.Tensor) -> torch.Tensor:
    return values.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def of_shards(
    dtype: torch.dtype, shape: Sequence[int], shards: Iterable[tuple[Sequence[int], SavedTensor]]
) -> SavedTensor:
    """A tensor made of smaller ones, each given with its offsets."""
    chunks = [c._replace(offsets=tuple(at)) for at, shard in shards for c in shard.chunks]
    return SavedTensor(dtype, tuple(shape), [chunk for chunk in chunks if all(chunk.sizes)])


def _seen_from(corner: Sequence[int], box: Sequence[slice]) -> Box:
    return tuple(slice(p.start - at, p.stop - at) for p, at in zip(box, corner, strict=True))


def _corners(blocks: Iterable[tuple[Sequence[int], Sequence[int]]]) -> Counter[tuple[int, ...]]:
    """The blocks' corners, counted with alternating signs. Those of neighbours cancel, so blocks
    have the count of one large block exactly when they fill it with no gap and no overlap."""
    counts: Counter[tuple[int, ...]] = Counter()
    for offsets, sizes in blocks:
        for far in product((0, 1), repeat=len(sizes)):
            corner = tuple(o + s * f for o, s, f in zip(offsets, sizes, far, strict=True))
            counts[corner] += (-1) ** sum(far)
    return counts
