"""A rank that workers serve, as the launcher's lookups see it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardplan_torch._fused.slots import NO_WEIGHTS, Array
from shardplan_torch._layout import RankLayout
from shardplan_torch._ranks.protocol import Job, Pending
from shardplan_torch._remote.launcher.call import Call
from shardplan_torch._remote.launcher.links import Links
from shardplan_torch._remote.stored_rows import Decoder, Form
from shardplan_torch._remote.wire import LOOK_UP, READ
from shardplan_torch._transfer import HOST


class RemoteRank:
    """A `Rank` in worker processes. It survives reconnections. `threads` decode stored rows."""

    remote = True
    device = HOST

    def __init__(self, layout: RankLayout, links: Links, threads: int) -> None:
        self.layout, self.links, self.replicas = layout, links, links.ranks[layout.place]
        self._decoders = [Decoder(x, layout.compute_device, threads) for x in layout.kernels]

    def is_up(self) -> bool:
        return not all(link.is_silent() for link in self.replicas.up(self.links.version))

    def start(self, jobs: Sequence[Job], to_host: bool) -> Pending:
        arrays: list[Array] = [np.array([job.kernel for job in jobs], np.int64)]
        parts, size = [], 0
        for job in jobs:
            form = (decoder := self._decoders[job.kernel]).smallest(job)
            weights = NO_WEIGHTS if job.weights is None else job.weights
            arrays += job.ids, job.offsets, weights, form.as_rows
            parts.append((decoder, job, form))
            size += form.size_bytes
        return _Asked(Call(self.links, self.replicas, LOOK_UP, arrays, size), parts)

    def take_rows(self, shard: int, rows: Array) -> Array:
        width = self.layout.shards[shard].row_bytes
        arrays = [np.array([shard], np.int64), rows.astype(np.int64)]
        answer = Call(self.links, self.replicas, READ, arrays, len(rows) * width).answer()
        return np.frombuffer(bytearray(answer), np.uint8).reshape(len(rows), width)


class _Asked(NamedTuple):
    """A `Pending` whose jobs are all in one call."""

    call: Call
    parts: list[tuple[Decoder, Job, Form]]

    def collect(self) -> list[torch.Tensor]:
        received, answers, at = np.frombuffer(self.call.answer(), np.uint8), [], 0
        for decode, job, (as_rows, size) in self.parts:
            answers.append(decode(job, as_rows, received[at : (at := at + size)]))
        return answers

    def abandon(self) -> None:
        self.call.abandon()
