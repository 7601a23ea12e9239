"""The memory that holds a local rank's shards."""

import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch

from shardplan import DeviceError
from shardplan._schema import format_bytes
from shardplan_torch._fused.slots import Array, Range
from shardplan_torch._layout import RankLayout, StoredShard
from shardplan_torch._store.mapping import MappedFile
from shardplan_torch._store.pages import Pages

_HUGE_PAGE_BYTES = 2 << 20
_CACHE_LINE_BYTES = 64


class ShardRows(NamedTuple):
    """A shard's padded rows, as uint8. A mapped column shard has its table's whole rows."""

    rows: torch.Tensor
    skipped_columns: int = 0
    mapping: MappedFile | None = None  # if it is read in place
    pages: Pages | None = None  # if it is served from disk

    def as_range(self, first_row: int) -> Range:
        """The rows as a range for the fused lookup, which calls the first one `first_row`."""
        height, step = self.rows.shape
        base = self.rows.data_ptr() - first_row * step
        return Range(first_row, height, base, step, pages=self.pages.address if self.pages else 0)

    def ask_for(self, rows: Array) -> None:
        """Has a disk fetch these rows together, before they are read or written."""
        if self.pages:
            self.pages.ask_for(self.rows.numpy(), rows)


def one_buffer(layout: RankLayout, device: torch.device) -> tuple[torch.Tensor, list[ShardRows]]:
    """Room for all of a rank's shards, where the layout says, as FBGEMM needs them."""
    with _allocating(layout, device):
        if device.type == "cpu" and layout.size_bytes >= _HUGE_PAGE_BYTES:
            buffer = torch.frombuffer(on_huge_pages(layout.size_bytes), dtype=torch.uint8)
        else:
            buffer = torch.empty(layout.size_bytes, dtype=torch.uint8, device=device)
        flat = [buffer.narrow(0, x.byte_offset, x.rows * x.row_bytes) for x in layout.shards]
    shapes = ((stored.rows, stored.row_bytes) for stored in layout.shards)
    return buffer, [ShardRows(part.view(shape)) for part, shape in zip(flat, shapes, strict=True)]


def apart(layout: RankLayout, shards: Sequence[StoredShard]) -> list[ShardRows]:
    """Room on the host for shards that may outlive each other. They lie side by side, so that small
    ones share huge pages, and each gives its pages back when it is no longer used."""
    sizes = [stored.rows * stored.row_bytes for stored in shards]
    starts = np.cumsum([0, *(size + -size % _CACHE_LINE_BYTES for size in sizes)]).tolist()
    found = []
    with _allocating(layout, torch.device("cpu")):
        memory = on_huge_pages(max(starts[-1], 1))
        for stored, start, size in zip(shards, starts, sizes, strict=False):
            part = np.frombuffer(memory, np.uint8, size, start)
            first = start + -start % mmap.PAGESIZE
            if (pages := (start + size - first) // mmap.PAGESIZE) > 0:
                span = mmap.MADV_DONTNEED, first, pages * mmap.PAGESIZE
                weakref.finalize(part, memory.madvise, *span).atexit = False
            found.append(ShardRows(torch.from_numpy(part).view(stored.rows, stored.row_bytes)))
    return found


def on_huge_pages(size_bytes: int) -> mmap.mmap:
    """Allocates memory on huge pages. Random rows miss the TLB on nearly every read of small pages.
    A mapping of its own also goes back to the system when the rank does."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only some Linux kernels have them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


@contextmanager
def _allocating(layout: RankLayout, device: torch.device) -> Iterator[None]:
    try:
        with torch.inference_mode(False):  # or it could not be updated outside that mode
            yield
    except (RuntimeError, OSError, OverflowError) as error:
        raise DeviceError(
            f"{layout.place} needs {format_bytes(layout.size_bytes)} on {device}: {error}"
        ) from error
