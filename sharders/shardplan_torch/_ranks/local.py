"""A rank in this process: its shards on one device, and the kernels that read them."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardplan._schema import row_bytes, scale_bias_bytes
from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import RankLayout
from shardplan_torch._ranks.fbgemm import FbgemmKernel
from shardplan_torch._ranks.fused import FusedKernel
from shardplan_torch._ranks.memory import ShardRows
from shardplan_torch._ranks.protocol import Job, Pending
from shardplan_torch._transfer import HOST


class LocalRank:
    """A `Rank` in this process, on a CPU or a GPU.

    With a `buffer`, which holds all its shards, its kernels are FBGEMM's. Otherwise they are fused.
    """

    remote = False

    def __init__(
        self,
        layout: RankLayout,
        device: torch.device,
        shards: Sequence[ShardRows],
        buffer: torch.Tensor | None,
        threads: int,
        by_id: Container[tuple[str, str]] = (),
    ) -> None:
        self.layout, self.device = layout, device
        #: The tables whose shards have the rows of ids, although their weights have an order.
        self.by_id = by_id
        self.shards, self.buffer = shards, buffer
        self.kernels: Sequence[Callable[[Job], torch.Tensor]]
        if buffer is None:
            self.kernels = [FusedKernel(kernel, shards, threads) for kernel in layout.kernels]
        else:
            self.kernels = [FbgemmKernel(kernel, buffer) for kernel in layout.kernels]
        self._on_cuda = device.type == "cuda"
        self.settle()

    def is_up(self) -> bool:
        return True

    def start(self, jobs: Sequence[Job], to_host: bool) -> Pending:
        if not self._on_cuda:
            return Deferred(self._run, jobs)
        return _Launched(self._run(jobs), self.device, to_host)

    def write_rows(self, shard: int, rows: Array, data: Array) -> None:
        """Returns once these padded rows are in place. No lookup is under way."""
        held = self.shards[shard].rows
        if self._on_cuda:
            self.settle()
            held[torch.from_numpy(rows).to(self.device)] = torch.from_numpy(data).to(self.device)
            self.settle()
        else:
            self.shards[shard].ask_for(rows)
            memory, columns = held.numpy(), self._columns(shard)
            if columns is None:  # as one item a row, which is three times as fast
                whole = f"V{memory.shape[1]}"
                memory.view(whole).put(rows, np.ascontiguousarray(data).view(whole))
            else:
                memory[np.ix_(rows, columns)] = data

    def settle(self) -> None:
        """Waits for the lookups of every stream, before their rows are written or freed."""
        if self._on_cuda:
            torch.cuda.synchronize(self.device)

    def take_rows(self, shard: int, rows: Array) -> Array:
        held = self.shards[shard].rows
        if self._on_cuda:
            return held[torch.from_numpy(rows).to(self.device)].cpu().numpy()
        self.shards[shard].ask_for(rows)
        taken, columns = held.numpy().take(rows, axis=0), self._columns(shard)
        return taken if columns is None else taken.take(columns, axis=1)

    def _columns(self, shard: int) -> Array | None:
        """The bytes of a shard's padded rows in those that are held, if these are wider."""
        stored, held = self.layout.shards[shard], self.shards[shard]
        if held.rows.shape[1] == stored.row_bytes:
            return None
        header = scale_bias_bytes(stored.table.data_type)
        columns = np.arange(stored.row_bytes)
        columns[header:] += row_bytes(stored.table.data_type, held.skipped_columns, "cpu") - header
        return columns

    def _run(self, jobs: Sequence[Job]) -> list[torch.Tensor]:
        return [self.kernels[job.kernel](job) for job in jobs]


class Deferred(NamedTuple):
    """A CPU rank's jobs. They run when collected, which is after all ranks have started."""

    run: Callable[[Sequence[Job]], list[torch.Tensor]]
    jobs: Sequence[Job]

    def collect(self) -> list[torch.Tensor]:
        return self.run(self.jobs)

    def abandon(self) -> None:
        """Does nothing, since no job has run."""


class _Launched:
    """Answers that a GPU is still making. The host waits only for those that it reads."""

    def __init__(self, answers: list[torch.Tensor], device: torch.device, to_host: bool) -> None:
        self._answers = answers
        self._copied = None
        if to_host:
            self._answers = [answer.to(HOST, non_blocking=True) for answer in answers]
            self._copied = torch.cuda.current_stream(device).record_event()

    def collect(self) -> list[torch.Tensor]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._answers

    def abandon(self) -> None:
        """Does nothing, since the streams finish by themselves."""
