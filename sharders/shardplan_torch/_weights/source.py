"""Where a shard's bytes come from: one interface over modules and checkpoints."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from rich import progress
from rich.console import Console

from shardplan._schema import Module, Table
from shardplan_torch._weights.quantize import copy_columns

# Rows pass through memory in pieces of this size as FP32, the widest that a source has them.
_PIECE_BYTES = 2 << 20


class WeightSource(ABC):
    _advance: Callable[[int], None] | None = None

    @abstractmethod
    def check(self, module: Module) -> None:
        """Raises unless every table of `module` can be given. Reads no rows."""

    @abstractmethod
    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        """Whole rows in the table's data type. They may be a view, and on any device."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of the source."""

    def fill(
        self,
        module_path: str,
        table: Table,
        offsets: Sequence[int],
        sizes: Sequence[int],
        out: torch.Tensor,
    ) -> None:
        """Writes one shard to `out`, a uint8 [rows, padded row bytes] view on any device."""
        first = offsets[0]
        for start, stop in pieces(table, first, first + sizes[0]):
            rows = self.read(module_path, table, start, stop)
            target = out[start - first : stop - first]
            copy_columns(rows, table.data_type, offsets[1], sizes[1], target)
            if self._advance:
                self._advance(target.numel())

    @contextmanager
    def loading(self, total_bytes: int) -> Iterator[None]:
        """Shows the progress of the `fill` calls inside, and closes the source after them."""
        try:
            with progress_bar("Loading weights", total_bytes) as self._advance:
                yield
        finally:
            self._advance = None
            self.close()


def pieces(table: Table, start: int, stop: int) -> Iterator[tuple[int, int]]:
    step = max(1, _PIECE_BYTES // (4 * table.embedding_dim))
    for first in range(start, stop, step):
        yield first, min(first + step, stop)


@contextmanager
def progress_bar(label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts bytes done. Only a terminal is shown anything."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    bar = progress.Progress(
        label,
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    with bar:
        task = bar.add_task(label, total=total_bytes)
        yield lambda done: bar.advance(task, done)
