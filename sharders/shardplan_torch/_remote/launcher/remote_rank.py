"""A rank that workers serve, as the launcher's lookups see it."""

from collections.abc import Sequence

import numpy as np
import torch

from shardplan_torch._fused.slots import NO_WEIGHTS, Array
from shardplan_torch._layout import RankLayout
from shardplan_torch._ranks.protocol import Job, Pending
from shardplan_torch._remote.launcher.replicas import Replicas
from shardplan_torch._remote.wire import Kind
from shardplan_torch._transfer import HOST


class RemoteRank:
    """A rank in worker processes, as the launcher sees it. It survives reconnections."""

    remote = True
    device = HOST

    def __init__(self, layout: RankLayout, replicas: Replicas) -> None:
        self.layout = layout
        self.replicas = replicas

    def is_up(self) -> bool:
        return bool(self.replicas.up())

    def start(self, jobs: Sequence[Job], to_host: bool) -> Pending:
        arrays: list[Array] = [np.array([job.kernel for job in jobs], np.int64)]
        specs = []
        for index, ids, offsets, weights in jobs:
            kernel = self.layout.kernels[index]
            specs.append((kernel.answer_shape(len(ids), len(offsets)), kernel.dtype))
            arrays += ids, offsets, NO_WEIGHTS if weights is None else weights
        return self.replicas.call(Kind.LOOKUP, arrays, specs)

    def take_rows(self, shard: int, rows: Array) -> Array:
        """A worker gives only runs of rows."""
        width, rising = self.layout.shards[shard].row_bytes, rows.argsort()
        taken = np.empty((len(rows), width), np.uint8)
        for run in np.split(rising, np.flatnonzero(np.diff(rows[rising]) > 1) + 1):
            start, stop = int(rows[run[0]]), int(rows[run[-1]]) + 1
            arrays = [np.array([shard], np.int64), np.array([start, stop], np.int64)]
            call = self.replicas.call(Kind.READ, arrays, [((stop - start, width), torch.uint8)])
            taken[run] = call.collect()[0].numpy()
        return taken
