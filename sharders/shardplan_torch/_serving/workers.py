"""A model's workers, as its launcher controls them."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from shardplan import ModelError
from shardplan._schema import Table
from shardplan_torch._fused.row_order import ids_at, rising_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._remote.launcher.replicas import Replicas
from shardplan_torch._serving.options import checked_seconds
from shardplan_torch._serving.served_model import ServedModel
from shardplan_torch._uninterrupted import uninterrupted

_RESTORE_ROWS = 4096


class WorkerStatus(NamedTuple):
    """A remote rank's state. One that is `behind` is connected, but lacks some updates."""

    device_group: str
    rank: int
    state: Literal["up", "behind", "down"]
    reason: str | None


class Workers:
    """The workers of a model's remote ranks, as `workers(model)` gives them. Thread-safe."""

    def __init__(self, served: ServedModel) -> None:
        self._served = served

    def status(self) -> list[WorkerStatus]:
        """The state of each remote rank that holds shards: the best of its replicas'."""
        return [_status(rank) for rank in self._ranks()]

    def wait(self, timeout: float = 600.0) -> None:
        """Returns once no rank is down. Some may still be behind."""
        if links := self._served.deployment.links:
            links.wait(checked_seconds(timeout, "timeout"))

    def missed_rows(self) -> dict[str, torch.Tensor]:
        """The ids that ranks which are behind have missed, by `module.path:table`.

        A rank is up again as soon as `update_rows` has written all of its own.
        """
        orders = self._served.deployment.orders
        return {
            f"{path}:{table}": torch.from_numpy(np.sort(ids_at(orders[path].get(table), rows)))
            for (path, table), rows in self._missed().items()
        }

    def accept_loss(self) -> dict[str, torch.Tensor]:
        """Sets the missed rows to the checkpoint's, and returns them as `missed_rows` does.

        Every copy and column of such a row is set back, so that it has one value under any plan.
        """
        with self._served.gate.switching:
            return uninterrupted(self._accept_loss)

    def close(self) -> None:
        """Ends the links, and frees the rendezvous. The workers stay up for other launchers."""
        self._served.disconnect("workers(model).close() was called")

    def _ranks(self) -> list[Replicas]:
        links = self._served.deployment.links
        return list(links.ranks.values()) if links else []

    def _missed(self) -> dict[tuple[str, str], Array]:
        """Rising stored rows, by module path and table."""
        missed: dict[tuple[str, str], list[Array]] = {}
        for rank in self._ranks():
            for stored, rows in rank.missed.ids() if rank.connected() else ():
                missed.setdefault((stored.shard.module, stored.table.name), []).append(rows)
        return {table: np.unique(np.concatenate(rows)) for table, rows in missed.items()}

    def _accept_loss(self) -> dict[str, torch.Tensor]:
        lost = self.missed_rows()
        for module in list(self._served.modules.values()):
            for table in module.spec.tables:
                if (ids := lost.get(f"{module.spec.path}:{table.name}")) is not None:
                    self._restore(module, table, ids.numpy())
        return lost

    def _restore(self, module: ShardedCollection, table: Table, ids: Array) -> None:
        path, rows = module.spec.path, module.engine.rows
        checkpoint = self._served.deployment.follower.checkpoint
        assert checkpoint is not None
        places, rising = rising_rows(rows.orders.get(table.name), ids)
        cuts = np.flatnonzero(np.diff(places // _RESTORE_ROWS)) + 1
        for run, its_ids in zip(np.split(places, cuts), np.split(ids[rising], cuts), strict=True):
            stored = checkpoint.read(path, table, int(run[0]), int(run[-1]) + 1)
            chosen = stored[torch.from_numpy(run - run[0])]
            rows.write(rows.prepare(table, torch.from_numpy(its_ids), chosen))
            for rank in self._ranks():
                rank.missed.mark_restored(path, table.name, run)


def workers(model: nn.Module) -> Workers:
    """The workers that serve a model's remote groups: their states, and what to do about them."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    hosts = {module.engine.host for module in modules if isinstance(module, ShardedCollection)}
    found = [host for host in hosts if isinstance(host, ServedModel) and host.deployment.links]
    if not found:
        raise ModelError("the model has no workers: pass one that shard() gave remote ranks")
    if len(found) > 1:
        raise ModelError("the model's parts were sharded apart: pass the part that you mean")
    return Workers(found[0])


def _status(rank: Replicas) -> WorkerStatus:
    if not (connected := rank.connected()):
        return WorkerStatus(*rank.place, "down", rank.down().reason)
    if rank.missed.behind:
        return WorkerStatus(*rank.place, "behind", rank.missed.reason())
    if lag := rank.lag():
        return WorkerStatus(*rank.place, "behind", lag)
    if all(caller.fault for caller in connected):
        return WorkerStatus(*rank.place, "behind", connected[0].fault)
    return WorkerStatus(*rank.place, "up", None)
