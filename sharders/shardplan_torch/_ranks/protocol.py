"""What a lookup needs of a rank, in this process or in another."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import RankLayout


class Job(NamedTuple):
    """One call of `layout.kernels[kernel]`, as flat, contiguous arrays.

    `ids` are int32 or int64 rows of their slots' stacks, or `ZERO_ROW`. `offsets` have the same
    type and rise from 0 to `len(ids)`, with one bag per slot and sample for a pooled kernel, and
    one per slot for a sequence. `weights` are float32, one per id, for a weighted module.
    The answer has the kernel's `dtype` and `answer_shape`.
    """

    kernel: int
    ids: Array
    offsets: Array
    weights: Array | None

    def slot_bounds(self, slots: int) -> Array:
        """Where each slot's ids start, and where the last one's end, as int64."""
        if not (bags := (len(self.offsets) - 1) // slots):
            return np.zeros(slots + 1, np.int64)
        return self.offsets[::bags].astype(np.int64)


class Pending(Protocol):
    """Started jobs. Exactly one of the two methods is called, once, by the starting thread."""

    def collect(self) -> list[torch.Tensor]:
        """One answer per job, which the caller owns and may change."""

    def abandon(self) -> None:
        """Drops the answers, because the lookup failed elsewhere. Never raises."""


class Rank(Protocol):
    """One rank's shards and kernels. Threads share it; any method may raise `RankDownError`."""

    layout: RankLayout
    remote: bool
    device: torch.device  # where the answers are made: the CPU, for a remote rank

    def is_up(self) -> bool:
        """Whether to send it a share of a data-parallel table's batch. Does not wait."""

    def start(self, jobs: Sequence[Job], to_host: bool) -> Pending:
        """Sets the jobs going without waiting for them. `to_host` asks for answers on the CPU.

        A lookup starts all its ranks, always in the same order, before it collects any.
        """

    def take_rows(self, shard: int, rows: Array) -> Array:
        """A copy of some of a shard's padded rows, on the CPU."""
