"""A model while it serves: following its folder, and switching from one snapshot to the next."""

import ctypes
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, TypeVar

import torch
from torch import nn

from shardplan import BatchError, ModelError, Plan, ShardplanError, WeightsError
from shardplan_torch._arguments import check_model
from shardplan_torch._bucket.client import fork_fault
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._modules.host import Host
from shardplan_torch._modules.padding import check_new_padding
from shardplan_torch._modules.swap import ModuleForm
from shardplan_torch._replica.follower import DENSE_LAYERS, Follower, ReplacedError, refusal_of
from shardplan_torch._replica.owner import Owner, retry_time
from shardplan_torch._replica.replica import VersionMove
from shardplan_torch._replica.writes import Write
from shardplan_torch._rows.quantize import decoded
from shardplan_torch._serving.dense import DenseLayers, DenseWrite, write_dense
from shardplan_torch._serving.options import Options
from shardplan_torch._serving.snapshot import Snapshot, load_snapshot
from shardplan_torch._serving.step_changes import prepare_steps
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.catalog import Version
from shardplan_torch._store.entry import state_key, state_name
from shardplan_torch._store.opening import open_folder
from shardplan_torch._uninterrupted import uninterrupted

Result = TypeVar("Result")

_LOG = logging.getLogger("shardplan.follow")
_OWN_LAYERS = (
    "the model's dense layers are not those of the version that it serves, so they are left alone, "
    "and would not go with {}. load_dense(model, folder) takes the version's, and "
    "reload(model, weights=folder) takes only the new rows"
)


class ServedModel(Host):
    """A model's snapshot and its owner, which live for as long as any of its modules. But for
    `start`, each method that changes it is called in its owner's turn."""

    def __init__(
        self,
        plan: Plan,
        source: WeightSource,
        options: Options,
        forms: Mapping[str, ModuleForm],
        layers: DenseLayers,
    ) -> None:
        super().__init__()
        self.owner, self.forms, self._layers = Owner(), forms, layers
        self.is_updated = False  # by `update_rows`, so its rows are not its version's
        self.modules: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._renew_at, self._said, self._pid = 0.0, "", os.getpid()
        self._serve(load_snapshot(self, plan, source, options, forms, layers))
        _served.add(self)

    def start(self, modules: Mapping[str, nn.Module]) -> None:
        """Starts following, once the model has its sharded modules."""
        self.modules.update(modules)
        snapshot = self.snapshot
        if snapshot.follower and (snapshot.options.follows or snapshot.replica.mappings):
            padded = (
                (path, name) for path, form in self.forms.items() for name in form.padding_rows
            )
            dense = [] if self._layers.tensors() == {} else [DENSE_LAYERS]
            state = (state_key(p, x) for p, own in self.engines.items() for x in own.steps.state)
            snapshot.follower.watched = {*padded, *self._layers.tied(), *dense, *state}
            on_cpus = all(rank.device.type == "cpu" for rank in snapshot.replica.ranks)
            self.owner.survives_fork = on_cpus and not (snapshot.links or snapshot.follows_bucket)
            self.owner.start(self._keep_up)

    def disconnect(self, reason: str) -> None:
        if os.getpid() == self._pid:
            self.snapshot.close(reason)

    def retry(self) -> None:
        """Tries to follow again at once, after something has changed that may have kept it from
        following."""
        self._renew_at = 0.0
        if self.snapshot.follower:
            self.snapshot.follower.retry()

    def room_bytes(self, path: str) -> int:
        plan, place = self.snapshot.plan, self.engines[path].outputs.module.output_device
        assert place is not None
        if plan.request.topology.group(place.device_group).compute_device == "cuda":
            ranks = [
                x
                for x in plan.ranks
                if (x.device_group, x.rank) == (place.device_group, place.rank)
            ]
        else:
            groups = plan.request.topology.device_groups
            own = {
                g.name for g in groups if g.compute_device == "cpu" and not (g.remote or g.on_disk)
            }
            ranks = [rank for rank in plan.ranks if rank.device_group in own]
        room = sum(x.capacity_bytes - x.weight_bytes - x.buffer_bytes for x in ranks)
        return room - sum(each.values.nbytes for each in self.float_rows.values())

    def refresh_floats(self, writes: Iterable[Write]) -> None:
        """Decodes the written rows into plain embeddings' `weight`. The caller holds the gate
        alone."""
        for write in writes if self.float_rows else ():
            if floats := self.float_rows.get(write.rank.layout.shards[write.shard].shard.module):
                floats.refresh(write.ids)

    def has_own_layers(self) -> bool:
        """Whether its dense layers are the user's own, and not those of its version."""
        return not self._layers.belong_to(self.snapshot.dense)

    def switch(
        self,
        plan: Plan,
        source: WeightSource,
        options: Options,
        same_rows: bool,
        whole: bool = False,
    ) -> None:
        """Replaces the snapshot, and the dense layers that came with it. See `load_snapshot`.
        With `whole`, it switches nothing unless all dense layers switch too."""
        old, writes = self.snapshot, [] if same_rows else self._dense_from(plan, source, whole)
        new = load_snapshot(self, plan, source, options, self.forms, self._layers, old, same_rows)

        def commit() -> None:
            with self.gate.alone():
                for rank in old.replica.ranks:
                    rank.settle()
                write_dense(writes)
                self._serve(new)
                for path, module in self.modules.items():
                    module.take_up(old.engines[path])
                self.is_updated, self.damage = self.is_updated and same_rows, None

        try:
            uninterrupted(commit)
        finally:
            (old if self.snapshot is new else new).close("it was replaced", but=self.snapshot)
            self.start({})

    def follow(self) -> None:
        """Takes what has been published, as far as every rank has a worker for."""
        replica, follower, links = (
            self.snapshot.replica,
            self.snapshot.follower,
            self.snapshot.links,
        )
        assert follower is not None
        follower.read(self._check)
        while ahead := replica.versions_after(replica.version.number):
            if (version := links.agree_on(ahead) if links else ahead[-1]) is None:
                break
            self._move(version)
        follower.hold(is_moving=True)

    def _serve(self, snapshot: Snapshot) -> None:
        self.snapshot, self.engines = snapshot, snapshot.engines
        if finalizer := getattr(self, "_finalizer", None):
            finalizer.detach()
        self._finalizer = weakref.finalize(self, _end, self.owner, snapshot, self._pid)

    def _keep_up(self) -> None:
        snapshot = self.snapshot
        if snapshot.follower and snapshot.options.follows:
            self.follow()
        if snapshot.follower and monotonic() >= self._renew_at:
            self._load_anew(snapshot.follower)

    def _load_anew(self, follower: Follower) -> None:
        """Loads the shards again, if no move leads to what it should serve, such as a new
        checkpoint."""
        snapshot, start = self.snapshot, monotonic()
        try:
            if source := follower.open_for_reloading():
                if self.is_updated:
                    raise WeightsError("the rows that update_rows wrote may be lost")
                same_rows = source.version == snapshot.replica.version
                self.switch(snapshot.plan, source, snapshot.options, same_rows)
            elif snapshot.options.follow == "checkpoints" and follower.has_successor:
                if self.has_own_layers():
                    raise ReplacedError(_OWN_LAYERS.format("the new checkpoint"))
                source = open_folder(follower.path, "follow")
                if (
                    source.log.storage.root != follower.log.storage.root
                    or source.version > snapshot.replica.version
                ):
                    self.switch(snapshot.plan, source, snapshot.options, False, whole=True)
        except ShardplanError as error:
            if follower.was_written_into():
                self.damage = f"another program has written into the file that is mapped: {error}"
            if str(error) != self._said:
                _LOG.warning("staying at version %d: %s", snapshot.replica.version.number, error)
            self._renew_at, self._said = retry_time(start, error), str(error)

    def _check(self, move: VersionMove) -> None:
        assert move.bookmark is not None
        for key, (ids, data, _) in move.others:
            if key[0] is not None and not state_name(key):
                row = self.forms[key[0]].padding_rows.get(key[1])
                try:
                    check_new_padding(move.bookmark.file.tables[key], row, ids, data)
                except BatchError as error:
                    raise refusal_of(move.version, error) from None
        if move.adds_dense and self.has_own_layers():
            raise ReplacedError(_OWN_LAYERS.format(f"version {move.version.number}"))

    def _move(self, version: Version) -> None:
        snapshot, replica = self.snapshot, self.snapshot.replica
        way, dense, writes = replica.way_to(version), {}, list[DenseWrite]()
        tied = self._layers.tied() if any(move.others for move in way) else {}
        for move in way:
            assert move.bookmark is not None
            for key, (ids, data, _) in move.others:
                if key[0] is None:
                    dense[key[1]] = move.bookmark.file.as_tensor(key, data)
                elif key in tied:
                    values = decoded(torch.tensor(data), move.bookmark.file.tables[key].data_type)
                    writes += [DenseWrite.of(tensor, values, ids) for tensor in tied[key][1]]
        if dense:
            if not self.has_own_layers():
                writes += self._layers.writes_from(dense, all_or_none=False)
            elif any(move.adds_dense for move in way):  # they have changed since it was read
                replica.forget_after(replica.version)
                return
            snapshot = replace(
                snapshot, dense={**snapshot.dense, **self._layers.checksums_in(dense)}
            )

        def commit() -> None:
            with self.gate.alone():
                replica.forget_before(version)
                self.refresh_floats(rows)
                for change_steps in new_steps:
                    change_steps()
                write_dense(writes)
                if snapshot.links:
                    snapshot.links.version = version
                self.snapshot = snapshot

        replica.prepare(version)
        new_steps = prepare_steps(self.engines, way)
        rows = [write for move in way for write in move.writes]
        uninterrupted(commit)

    def _dense_from(self, plan: Plan, source: WeightSource, whole: bool) -> list[DenseWrite]:
        for module in plan.request.model.modules:
            source.check(module)
        writes: list[DenseWrite] = []
        if self._layers.tensors() and not self.has_own_layers():
            writes = self._layers.writes_from(source.dense(), all_or_none=True)
            if whole and not writes:
                raise ReplacedError("the new checkpoint has no dense layers to go with its rows")
        return writes + self._layers.tied_writes(source, plan.request.model.modules)


def _end(owner: Owner, snapshot: Snapshot, pid: int) -> None:
    """Stops following and closes the snapshot, when a served model is dropped or Python ends."""
    owner.stop()
    if os.getpid() == pid or not snapshot.links:
        snapshot.close("the model was dropped")
    else:  # destroying the parent's links would wait for threads that a fork does not have
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(snapshot))


def _in_child() -> None:
    """Marks, in a fork, the models that followed a bucket. A fork cannot follow a bucket, and must
    not go on with ever older rows unnoticed."""
    for served in _served:
        if served.snapshot.follows_bucket:
            served.damage = f"this model cannot follow its bucket: {fork_fault()}"


_served: weakref.WeakSet[ServedModel] = weakref.WeakSet()
os.register_at_fork(after_in_child=_in_child)


def served_models(model: nn.Module) -> list[ServedModel]:
    """A model's `ServedModel`s: one for each `shard` call that made some of its modules."""
    check_model(model)
    hosts = {module.host for module in model.modules() if isinstance(module, ShardedCollection)}
    return sorted((host for host in hosts if isinstance(host, ServedModel)), key=id)


def served_model(model: nn.Module) -> ServedModel:
    if not (found := served_models(model)):
        raise ModelError("the model has no sharded module: pass the one that shard() returned")
    if len(found) > 1:
        raise ModelError("the model's parts were sharded apart: pass the part that you mean")
    return found[0]


def in_turn(hosts: Sequence[ServedModel], function: str, work: Callable[[], Result]) -> Result:
    """Runs a public function's work in each owner's turn, so that nothing else changes the models.
    Nested `with` statements release their locks wherever Ctrl-C strikes."""
    if not hosts:
        return work()
    turn: Any = hosts[0].owner.turn
    if hosts[0].gate.is_held_by_this_thread() or turn._is_owned():
        raise ModelError(
            f"{function} was called in the middle of this thread's own lookup or update, as by "
            "a signal handler, and would wait for ever. Hand it to another thread"
        )
    with turn:
        return in_turn(hosts[1:], function, work)
