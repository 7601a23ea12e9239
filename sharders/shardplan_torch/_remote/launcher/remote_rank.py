"""A rank that workers serve, as the launcher's lookups and updates see it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from shardplan import RankDownError
from shardplan_torch._fused.slots import NO_WEIGHTS, Array
from shardplan_torch._layout import RankLayout
from shardplan_torch._ranks.protocol import Job, Pending, RowWrite
from shardplan_torch._remote.launcher.replicas import Replicas
from shardplan_torch._remote.wire import Kind
from shardplan_torch._transfer import HOST

# An update is sent in chunks, so that its size meets neither the limit nor the timeout.
_WRITE_BYTES = 4 << 20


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

    def write_rows(self, writes: Sequence[RowWrite]) -> None:
        """Only for a model that does not follow, which has one worker for each rank."""
        if not writes:
            self.replicas.call(Kind.PING, (), ()).collect()
            return
        with self.replicas.missed.writing(writes) as arrived:
            try:
                for shard, rows, data in _chunks(writes):
                    arrays = [np.array([shard], np.int64), rows.numpy(), data.numpy()]
                    self.replicas.call(Kind.WRITE, arrays, ()).collect()
                    arrived(shard, rows.numpy())
            except RankDownError as error:
                reason = f"{error.reason}. It missed this update, which the other ranks took"
                raise RankDownError(*self.layout.place, reason) from None

    def read_rows(self, shard: int, start: int, stop: int) -> torch.Tensor:
        arrays = [np.array([shard], np.int64), np.array([start, stop], np.int64)]
        spec = (stop - start, self.layout.shards[shard].row_bytes), torch.uint8
        return self.replicas.call(Kind.READ, arrays, [spec]).collect()[0]


def _chunks(writes: Sequence[RowWrite]) -> Iterator[RowWrite]:
    for shard, rows, data in writes:
        step = max(1, _WRITE_BYTES // (data.shape[1] + rows.itemsize))
        for first in range(0, len(rows), step):
            yield RowWrite(shard, rows[first : first + step], data[first : first + step])
