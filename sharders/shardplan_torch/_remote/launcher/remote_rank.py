"""A rank that a worker serves, as the launcher's lookups and updates see it."""

import os
from collections.abc import Iterator, Sequence
from threading import Lock

import numpy as np
import torch

from shardplan import ModelError, RankDownError
from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import RankLayout, StoredShard
from shardplan_torch._ranks.protocol import Job, Pending, RowWrite
from shardplan_torch._remote.launcher.calls import Caller
from shardplan_torch._remote.launcher.row_set import RowSet
from shardplan_torch._remote.wire import Kind
from shardplan_torch._transfer import HOST

_NO_WEIGHTS = np.empty(0, np.float32)
# An update is sent in chunks, so that its size meets neither the limit nor the timeout.
_WRITE_BYTES = 4 << 20


class RemoteRank:
    """A rank in a worker process, as the launcher sees it. It survives reconnections."""

    remote = True
    device = HOST

    def __init__(self, layout: RankLayout, absence: str) -> None:
        self.layout = layout
        self.absence = absence  # why it has no link
        self.caller: Caller | None = None
        self._pid = os.getpid()
        self._lock = Lock()  # keeps a new worker from being adopted during a write
        self._updated = RowSet(layout)  # rows that are no longer the checkpoint's
        self._missed = RowSet(layout)  # rows whose last write this worker may not have
        self._behind = 0  # their count between writes, for lookups, which take no lock

    def adopt(self, caller: Caller, restored: bool) -> None:
        """`restored` says that the worker's rows are the checkpoint's."""
        with self._lock:
            if restored:
                self._missed = self._updated.copy()
                self._behind = self._missed.count
            self.caller = caller

    def is_connected(self) -> bool:
        return (caller := self.caller) is not None and caller.failure is None

    def is_up(self) -> bool:
        return self.is_connected() and not self._behind

    def fault(self) -> str | None:
        """Why it serves no lookups."""
        try:
            self._up_to_date()
        except RankDownError as error:
            return error.reason
        return None

    def start(self, jobs: Sequence[Job], to_host: bool) -> Pending:
        caller = self._up_to_date()
        arrays: list[Array] = [np.array([job.kernel for job in jobs], np.int64)]
        specs = []
        for index, ids, offsets, weights in jobs:
            kernel = self.layout.kernels[index]
            specs.append((kernel.answer_shape(ids.numel(), offsets.numel()), kernel.dtype))
            factors = _NO_WEIGHTS if weights is None else weights.numpy()
            arrays += ids.numpy(), offsets.numpy(), factors
        return caller.start(Kind.LOOKUP, arrays, specs)

    def write_rows(self, writes: Sequence[RowWrite]) -> None:
        if not writes:
            self._connected().start(Kind.PING).collect()
            return
        with self._lock:
            try:
                self._write(writes)
            except RankDownError as error:
                reason = f"{error.reason}. It missed this update, which the other ranks took"
                raise RankDownError(*self.layout.place, reason) from None
            finally:
                self._behind = self._missed.count

    def read_rows(self, shard: int, start: int, stop: int) -> torch.Tensor:
        arrays = [np.array([shard], np.int64), np.array([start, stop], np.int64)]
        spec = (stop - start, self.layout.shards[shard].row_bytes), torch.uint8
        return self._up_to_date().start(Kind.READ, arrays, [spec]).collect()[0]

    def missed_ids(self) -> list[tuple[StoredShard, Array]]:
        """The updated rows that its worker lacks. While none is connected, they are not known."""
        with self._lock:
            return list(self._missed.ids()) if self.is_connected() else []

    def mark_restored(self, module: str, table: str, ids: Array) -> None:
        """These rows are the checkpoint's again, so a new worker will not have missed them."""
        with self._lock:
            for stored in self.layout.shards:
                if (stored.shard.module, stored.table.name) == (module, table):
                    rows = ids - stored.shard.offsets[0]
                    held = (rows >= 0) & (rows < stored.shard.sizes[0])
                    self._updated.remove(stored.index, rows[held])

    def _write(self, writes: Sequence[RowWrite]) -> None:
        for shard, rows, _ in writes:
            self._updated.add(shard, rows.numpy())
            self._missed.add(shard, rows.numpy())
        for shard, rows, data in _chunks(writes):
            arrays = [np.array([shard], np.int64), rows.numpy(), data.numpy()]
            self._connected().start(Kind.WRITE, arrays).collect()
            self._missed.remove(shard, rows.numpy())

    def _connected(self) -> Caller:
        if os.getpid() != self._pid:
            # It shares the parent's sockets, and either could be given the other's answers.
            raise ModelError(
                f"{self.layout.place} is served to process {self._pid}, of which this is a fork. "
                "Threads may share a model with remote groups; processes may not"
            )
        if (caller := self.caller) is None:
            raise RankDownError(*self.layout.place, self.absence)
        if caller.failure is not None:
            raise RankDownError(*self.layout.place, caller.failure)
        return caller

    def _up_to_date(self) -> Caller:
        # In this order: `adopt` counts what a new worker lacks before it shows its link.
        caller = self._connected()
        if behind := self._behind:
            rows = "1 row" if behind == 1 else f"{behind:,} rows"
            raise RankDownError(
                *self.layout.place,
                f"its worker missed updates of {rows}. Replay "
                "workers(model).missed_rows() with update_rows, or call "
                "workers(model).accept_loss()",
            )
        return caller


def _chunks(writes: Sequence[RowWrite]) -> Iterator[RowWrite]:
    for shard, rows, data in writes:
        step = max(1, _WRITE_BYTES // (data.shape[1] + rows.itemsize))
        for first in range(0, len(rows), step):
            yield RowWrite(shard, rows[first : first + step], data[first : first + step])
