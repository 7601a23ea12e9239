"""What the modules of one `shard` call share, and what keeps them up with their folder."""

import ctypes
import logging
import os
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Event, Thread, current_thread
from time import monotonic, perf_counter
from typing import Any, TypeVar

from torch import nn

from shardplan import ModelError, Plan, ShardplanError
from shardplan_torch._arguments import check_model
from shardplan_torch._counters import UNSORTED_TIMES, Tally
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._modules.padding import check_published_padding
from shardplan_torch._ranks.follower import POLL_S, RENEW_AGAIN_S
from shardplan_torch._ranks.protocol import OutdatedError
from shardplan_torch._serving.deployment import Deployment
from shardplan_torch._serving.options import Options
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._uninterrupted import uninterrupted

Answer = TypeVar("Answer")

_LOG = logging.getLogger("shardplan.follow")
_CHANGES_AT_ONCE = 32  # lookups wait while they are applied
_MOST_RETRIES = 8  # of a lookup whose workers were ahead


class ServedModel:
    """A `Host`. It lives for as long as any of its modules, and closes its deployment then."""

    def __init__(self, plan: Plan, source: WeightSource, options: Options) -> None:
        self.gate, self.tally = Gate(), Tally()
        self.is_updated = False  # by `update_rows`, so its rows are not its checkpoint's
        self.modules: weakref.WeakValueDictionary[str, ShardedCollection]
        self.modules = weakref.WeakValueDictionary()
        self._running = _Running(Deployment(plan, source, options, self.tally.rank_errors))
        self._renew_at = 0.0
        weakref.finalize(self, self._running.close, "the model was dropped")

    @property
    def deployment(self) -> Deployment:
        return self._running.deployment

    @property
    def follows(self) -> bool:
        return self.deployment.options.follow

    def follows_checkpoint_in(self, folder: Path) -> bool:
        checkpoint = self.deployment.follower.checkpoint
        return self.follows and checkpoint is not None and checkpoint.is_current_in(folder)

    def look_up(self, work: Callable[..., Answer], *arguments: Any) -> Answer:
        start, retries = perf_counter(), _MOST_RETRIES
        while True:
            try:
                with self.gate.reading():
                    answer = work(*arguments)
            except Exception as error:
                if isinstance(error, OutdatedError) and retries and self._meets_workers():
                    retries -= 1
                    continue
                self.tally.errors += 1
                raise
            # `Tally.looked_up`, less the call, which would be 1% of a small lookup.
            (times := self.tally.times).append(perf_counter() - start)
            if len(times) > UNSORTED_TIMES:
                self.tally.latencies()
            return answer

    def start(self) -> None:
        """Once it has its modules."""
        deployment = self.deployment
        padded = {
            (path, table.name): (table, module.padding_rows[table.name])
            for path, module in self.modules.items()
            for table in module.spec.tables
            if table.name in module.padding_rows
        }
        deployment.follower.check = partial(check_published_padding, padded)
        if not (self.follows or deployment.links):
            deployment.follower.close()  # so that the folder need not keep its file
        if self.follows and self._running.thread is None:
            _following.add(self)
            self._running.follow(weakref.ref(self))

    def disconnect(self, reason: str) -> None:
        if os.getpid() == self._running.pid:
            self.deployment.close(reason=reason)

    def switch(self, plan: Plan, source: WeightSource, options: Options, same_rows: bool) -> None:
        """Replaces the deployment. See `Deployment`. The caller holds `gate.switching`."""
        old = self.deployment
        new = Deployment(plan, source, options, self.tally.rank_errors, old, same_rows)
        try:
            new.follower.check = old.follower.check
            switches = [
                module.staged(new.engine(spec, *_form(module), self), None if same_rows else source)
                for spec in plan.request.model.modules
                if (module := self.modules.get(spec.path)) is not None
            ]
            uninterrupted(partial(self._commit, new, switches, same_rows))
        finally:
            unused = old if self.deployment is new else new
            unused.close(but=self.deployment)
            self.start()

    def follow(self) -> None:
        """Applies what has been published, and takes up a compaction."""
        while self._advanced():
            pass
        if monotonic() > self._renew_at and self.gate.switching.acquire(blocking=False):
            try:
                self._renew()
            finally:
                self.gate.switching.release()

    def _commit(self, new: Deployment, switches: list[Callable[[], None]], same_rows: bool) -> None:
        old = self.deployment.follower
        with self.gate.updating:
            if same_rows:  # the old one has gone on following, in the shards that they share too
                new.follower.catch_up_with(old)
            with self.gate.alone():
                for rank in old.ranks.values():
                    rank.settle()
                if new.links:
                    new.links.serve(new.follower.version)
                for switch in switches:
                    switch()
                self._running.deployment = new
                self.is_updated = self.is_updated and same_rows

    def _advanced(self) -> bool:
        """Goes no further than each rank has a worker for, unless another has nothing earlier."""
        with self.gate.updating:
            follower, links = self.deployment.follower, self.deployment.links
            # Asked first, so that a shared folder has this version when it is read.
            least = links.oldest() if links else 0
            follower.read()
            here = follower.version.number
            reach = max(links.newest(), least) if links else follower.newest.number
            target = int(min(follower.newest.number, reach, here + _CHANGES_AT_ONCE))
            if target <= here:
                if links and least > here:
                    links.insist(here)
                return False
            with self.gate.alone():
                follower.move(target)
                if links:
                    links.serve(follower.version)
            follower.forget(target)
            return True

    def _meets_workers(self) -> bool:
        """Catches up with workers that are ahead, or else asks them to go back."""
        if not self.follows or self.gate.read_by_this_thread():
            return False
        while uninterrupted(self._advanced):
            pass
        return True

    def _renew(self) -> None:
        deployment = self.deployment
        with self.gate.updating:
            on_disk = any(rank.layout.on_disk for rank in deployment.follower.ranks.values())
            version = deployment.follower.renewal(deployment.options.mmap or on_disk)
            same_rows = version == deployment.follower.version.number
        if version is None or deployment.follower.checkpoint is None:
            return
        try:
            source = deployment.follower.checkpoint.reopened(version)
            self.switch(deployment.plan, source, deployment.options, same_rows)
        except ShardplanError as error:
            _LOG.warning("cannot take up the compacted checkpoint: %s", error)
            self._renew_at = monotonic() + RENEW_AGAIN_S


def _form(module: ShardedCollection) -> tuple[list[str], bool]:
    return module.engine.outputs.table_order, module.engine.need_indices


class _Running:
    """What must be stopped when a served model is dropped, or Python ends."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.pid = deployment, os.getpid()
        self.thread: Thread | None = None
        self._stopped = Event()

    def follow(self, served: "weakref.ref[ServedModel]") -> None:
        self._stopped = Event()
        self.thread = Thread(target=self._run, args=[served], name="shardplan: follow", daemon=True)
        self.thread.start()

    def close(self, reason: str) -> None:
        self._stopped.set()
        if self.thread is not None and self.thread is not current_thread():
            self.thread.join(5)  # one that is in torch while Python ends would abort the process
        if os.getpid() == self.pid or not self.deployment.links:
            self.deployment.close(reason=reason)
        else:  # destroying the parent's links would wait for threads that a fork does not have
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _run(self, reference: "weakref.ref[ServedModel]") -> None:
        while not self._stopped.wait(POLL_S) and (served := reference()) is not None:
            try:
                served.follow()
            except Exception as error:  # such as a full GPU
                served.deployment.follower.fault = f"{type(error).__name__}: {error}"
                _LOG.exception("following the folder failed, and will be tried again")
                self._stopped.wait(1)
            del served


def served_model(model: nn.Module) -> ServedModel:
    check_model(model)
    found = {m.engine.host for m in model.modules() if isinstance(m, ShardedCollection)}
    if not found:
        raise ModelError("the model has no sharded module: pass the one that shard() returned")
    if len(found) > 1:
        raise ModelError("the model's parts were sharded apart: pass the part that you mean")
    served = found.pop()
    assert isinstance(served, ServedModel)
    return served


_following: "weakref.WeakSet[ServedModel]" = weakref.WeakSet()


def _follow_in_child() -> None:
    """For a server that loads its model and then forks, as gunicorn's --preload does."""
    for served in _following:
        ranks = served.deployment.follower.ranks.values()
        if not served.deployment.links and all(rank.device.type == "cpu" for rank in ranks):
            served._running.follow(weakref.ref(served))


os.register_at_fork(after_in_child=_follow_in_child)
