"""Where a shard's bytes come from: one interface over modules and checkpoints."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from rich import progress
from rich.console import Console

from shardplan import WeightsError
from shardplan._schema import Module, Shard, Table, row_bytes
from shardplan_torch._bucket.place import BucketPath, Place, read_ahead
from shardplan_torch._fused.row_order import Orders, RowOrder, id_at, rising_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._rows.quantize import Quantizer, copy_columns, cuda_fault
from shardplan_torch._transfer import HOST

# Rows pass through memory in chunks of this size as FP32, the widest that a source has them.
_CHUNK_BYTES = 2 << 20
# What a bucket is asked for at once.
_REQUEST_BYTES = 8 << 20

# Rows that are this close are quicker to read together.
_GAP_BYTES = 256 << 10

Advance = Callable[[int], None]  # adds bytes to a progress bar
#: A table's module path and name, or None and the key of a dense tensor.
Key = tuple[str | None, str]
#: Each group of tables and dense tensors that are one tensor in the model.
Ties = list[list[Key]]


class StateTensor(NamedTuple):
    """A tensor of a module's state or of the dense layers, which is read a part at a time."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    #: A run of its first dimension, or the bytes of that, on any device. A scalar is one row.
    read: Callable[[int, int], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "StateTensor":
        rows = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
        return cls(tensor.dtype, tuple(tensor.shape), lambda start, stop: rows[start:stop])

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def parts(self) -> Iterator[torch.Tensor]:
        """The tensor's bytes, as flat uint8 tensors on the host."""
        rows = prod(self.shape[:1])
        if self.size_bytes:
            step = max(1, _CHUNK_BYTES * rows // self.size_bytes)
            for start in range(0, rows, step):
                values = self.read(start, min(start + step, rows)).detach().cpu().flatten()
                yield values.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def whole(self) -> torch.Tensor:
        """A new tensor on the host."""
        values, done = torch.empty(self.shape, dtype=self.dtype, device=HOST), 0
        for part in self.parts():
            values.view(-1).view(torch.uint8)[done : done + len(part)] = part
            done += len(part)
        return values


class WeightSource(ABC):
    """Something that gives any run of a table's rows, quantized to the plan's type."""

    #: Whether another process can make the very same rows, as workers must.
    is_shared = False
    #: Where its files are, if it has any.
    place: Place | None = None
    #: What it quantizes float rows with.
    quantizer: Quantizer = "minmax"

    @abstractmethod
    def check(self, module: Module) -> None:
        """Raises unless every table of `module` can be given. Reads no rows."""

    @abstractmethod
    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        """Whole stored rows in the table's data type. They may be a view, and on any device."""

    def runs(
        self, module_path: str, table: Table, start: int, stop: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """These rows a few MiB at a time, as `read` gives them, each run with its first row."""
        step = None
        if isinstance(self.place, BucketPath):
            step = max(1, _REQUEST_BYTES // self.own_row_bytes(module_path, table))
        yield from read_ahead(
            self.place,
            lambda run: (run[0], self.read(module_path, table, *run)),
            list(chunks(table, start, stop, step)),
        )

    def has_floats(self, module_path: str, table: Table) -> bool:
        """Whether it quantizes a table's rows itself."""
        return False

    def own_row_bytes(self, module_path: str, table: Table) -> int:
        """What a row takes in its files, at most."""
        return 4 * table.embedding_dim

    def order(self, module_path: str, table: str, in_place: bool = True) -> RowOrder | None:
        """The order of a table's stored rows, unless that is the order of their ids. With
        `in_place` it may be mapped from a file, and otherwise it is in memory."""
        return None

    def orders(self, module: Module, in_place: bool = True) -> Orders:
        found = {
            table.name: self.order(module.path, table.name, in_place) for table in module.tables
        }
        return {name: order for name, order in found.items() if order is not None}

    def read_ids(self, module_path: str, table: Table, ids: Array) -> torch.Tensor:
        """The whole rows of some rising ids, on the host."""
        rows, rising = rising_rows(self.order(module_path, table.name), ids)
        found = np.empty((len(ids), row_bytes(table.data_type, table.embedding_dim, "cpu")), "u1")
        places, near = np.arange(len(ids))[rising], max(1, _GAP_BYTES // (4 * table.embedding_dim))
        cuts = (np.flatnonzero(np.diff(rows // near)) + 1).tolist()
        for first, last in pairwise([0, *cuts, len(ids)] if len(ids) else []):
            own = rows[first:last]
            run = self.read(module_path, table, int(own[0]), int(own[-1]) + 1)
            found[places[first:last]] = run.cpu().numpy()[own - own[0]]
        return torch.from_numpy(found)

    def step_state(self, module_path: str) -> dict[str, StateTensor]:
        """The state of the steps in front of a module's lookup, by name. Reads no values."""
        return {}

    def dense(self) -> dict[str, StateTensor]:
        """The rest of the model by key, as far as the source has it. Reads no values."""
        return {}

    def ties(self) -> Ties:
        return []

    def fill(
        self,
        table: Table,
        shard: Shard,
        compute_device: str,
        out: torch.Tensor,
        advance: Advance | None = None,
    ) -> None:
        """Writes a shard's padded rows to uint8 `out` on any device."""
        first = shard.offsets[0]
        for start, rows in self.runs(shard.module, table, first, first + len(out)):
            if compute_device == "cuda" and (fault := cuda_fault(rows, table.data_type)):
                where = f"table {table.name!r} of module {shard.module!r}"
                row = id_at(self.order(shard.module, table.name), start + fault[0])
                raise WeightsError(f"row {row} of {where} {fault[1]}")
            target = out[start - first :][: len(rows)]
            copy_columns(rows, table.data_type, shard.offsets[1], shard.sizes[1], target)
            if advance:
                advance(target.numel())


def chunks(
    table: Table, start: int, stop: int, step: int | None = None
) -> Iterator[tuple[int, int]]:
    """The `(start, stop)` of each chunk of these rows."""
    step = step or max(1, _CHUNK_BYTES // (4 * table.embedding_dim))
    for first in range(start, stop, step):
        yield first, min(first + step, stop)


@contextmanager
def progress_bar(label: str, total: int, counts_bytes: bool = True) -> Iterator[Advance]:
    """A progress bar on standard error, if that is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    amounts = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    bar = progress.Progress(
        label,
        progress.BarColumn(),
        *(amounts if counts_bytes else [progress.MofNCompleteColumn()]),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    with bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)
