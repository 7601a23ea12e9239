"""The workers of one rank, over which a launcher spreads its calls."""

import os
from collections.abc import Callable, Sequence
from itertools import count

import torch

from shardplan import ModelError, RankDownError
from shardplan._schema import RankId
from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import RankLayout
from shardplan_torch._remote.launcher.calls import AnswerSpec, Call, Caller, behind
from shardplan_torch._remote.wire import Kind
from shardplan_torch._store.catalog import Version


class Replicas:
    """The links to one rank's workers. `redial` looks for more, and returns when it has tried."""

    def __init__(self, layout: RankLayout, version: Version, errors: dict[RankId, int]) -> None:
        self.place, self.fingerprint = layout.place, layout.fingerprint
        self.version = version  # which the launcher serves. It never changes during a lookup
        self.callers: tuple[Caller, ...] = ()
        self.absence = ""  # why it has no link
        self.refusal: str | None = None  # a mismatch with its last worker, which no wait mends
        self.is_needed = any(
            not kernel.copies for kernel in layout.kernels
        )  # no other has its rows
        self.redial: Callable[[Callable[[], bool]], None] = lambda _: None
        self.errors = errors
        self._turns = count()
        self._pid = os.getpid()

    def connected(self) -> list[Caller]:
        return [caller for caller in self.callers if caller.failure is None]

    def serving(self) -> list[Caller]:
        """Those that have the launcher's version."""
        return [caller for caller in self.connected() if caller.serves == self.version]

    def up(self) -> list[Caller]:
        """Those that can be expected to answer the next lookup."""
        return [caller for caller in self.serving() if not caller.is_draining]

    def call(self, kind: Kind, arrays: Sequence[Array], specs: Sequence[AnswerSpec]) -> "Retried":
        if os.getpid() != self._pid:
            # It shares the parent's sockets, and either could be given the other's answers.
            raise ModelError(
                f"{self.place} is served to process {self._pid}, of which this is a fork. "
                "Threads may share a model with remote groups; each process calls shard() itself"
            )
        return Retried(self, (kind, arrays, specs))

    def choose(self, tried: Sequence[Caller]) -> Caller | None:
        """The least busy of those that are up, or failing that any. Equals take turns."""
        callers = [c for c in self.callers if c.failure is None and c not in tried]
        if len(callers) < 2:
            return callers[0] if callers else None
        turn = next(self._turns) % len(callers)
        return min(callers[turn:] + callers[:turn], key=self._reluctance)

    def _reluctance(self, caller: Caller) -> tuple[bool, bool, int]:
        return caller.serves != self.version, caller.is_draining, caller.waiting

    def down(self) -> RankDownError:
        if (connected := self.connected()) and not self.serving():
            return RankDownError(*self.place, behind(self.version, connected[0].fault))
        failures = [caller.failure for caller in self.callers if caller.failure]
        return RankDownError(*self.place, self.refusal or next(iter(failures), self.absence))


class Retried:
    """A request to a rank, as a `Pending`. If its worker fails, it goes to another."""

    def __init__(
        self, replicas: Replicas, request: tuple[Kind, Sequence[Array], Sequence[AnswerSpec]]
    ) -> None:
        self._replicas, self._request = replicas, request
        self._tried: list[Caller] = []
        self._has_redialled = False
        self._call = self._start(None)

    def collect(self) -> list[torch.Tensor]:
        while True:
            try:
                return self._call.collect()
            except RankDownError as error:
                self._replicas.errors[self._replicas.place] += 1
                self._call = self._start(error)

    def abandon(self) -> None:
        """Does nothing: the answers arrive in the call's own buffers, which are then dropped."""

    def _start(self, error: RankDownError | None) -> Call:
        replicas = self._replicas
        while caller := replicas.choose(self._tried) or self._redialled():
            self._tried.append(caller)
            try:
                return caller.start(replicas.version, *self._request)
            except RankDownError as failure:
                replicas.errors[replicas.place] += 1
                error = failure
        if error is None:
            replicas.errors[replicas.place] += 1
        raise error if error and not replicas.refusal else replicas.down()

    def _redialled(self) -> Caller | None:
        """A worker may be up and not yet found."""
        if self._has_redialled:
            return None
        self._has_redialled = True
        self._replicas.redial(lambda: self._replicas.choose(self._tried) is not None)
        return self._replicas.choose(self._tried)
