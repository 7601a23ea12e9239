"""A model's workers, as its launcher controls them."""

import weakref
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from shardplan import InvalidRequestError, ModelError
from shardplan._documents.messages import shown
from shardplan._schema import Table
from shardplan_torch._fused.slots import Array
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._lookup.rows import TableRows
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._remote.launcher.remote_rank import RemoteRank
from shardplan_torch._remote.launcher.rendezvous import Rendezvous
from shardplan_torch._uninterrupted import uninterrupted
from shardplan_torch._weights.source import WeightSource

_LONGEST_S = 1e6  # gloo's clock overflows on much more
_RESTORE_ROWS = 4096

# The workers stay connected for as long as any module of their model lives.
_OF_MODULE: "weakref.WeakKeyDictionary[Engine, Workers]" = weakref.WeakKeyDictionary()


class WorkerStatus(NamedTuple):
    """A remote rank's state. One that is `behind` is connected, but has missed updates."""

    device_group: str
    rank: int
    state: Literal["up", "behind", "down"]
    reason: str | None


class Workers:
    """The workers of a model's remote ranks, as `workers(model)` gives them. Thread-safe."""

    def __init__(self, rendezvous: Rendezvous, checkpoint: WeightSource) -> None:
        self._rendezvous = rendezvous
        self._checkpoint = checkpoint
        self._close = weakref.finalize(self, rendezvous.close)
        self._tables: dict[str, tuple[str, Table, TableRows]] = {}

    def status(self) -> list[WorkerStatus]:
        """The state of each remote rank that holds shards."""
        return [_status(rank) for rank in self._rendezvous.ranks]

    def wait(self, timeout: float = 600.0) -> None:
        """Returns once no rank is down. Some may still be behind."""
        self._rendezvous.wait(checked_seconds(timeout, "timeout"))

    def missed_rows(self) -> dict[str, torch.Tensor]:
        """The ids that ranks which are behind have missed, by `module.path:table`.

        A rank is up again as soon as `update_rows` has written all of its own.
        """
        missed: dict[str, list[Array]] = {}
        for rank in self._rendezvous.ranks:
            for stored, ids in rank.missed_ids():
                missed.setdefault(_name(stored.shard.module, stored.table), []).append(ids)
        return {name: torch.from_numpy(np.unique(np.concatenate(x))) for name, x in missed.items()}

    def accept_loss(self) -> dict[str, torch.Tensor]:
        """Sets the missed rows to the checkpoint's, and returns them as `missed_rows` does.

        Every copy and column of such a row is set back, so that it has one value under any plan.
        """
        return uninterrupted(self._accept_loss)

    def close(self) -> None:
        """Frees the rendezvous. The workers stay up, and wait for the next launcher."""
        self._close()
        self._checkpoint.close()

    def _accept_loss(self) -> dict[str, torch.Tensor]:
        lost = {}
        for name in self.missed_rows():
            with self._tables[name][2].gate.updating:
                # Asked again, since a row that was written meanwhile is no longer lost.
                if (ids := self.missed_rows().get(name)) is not None:
                    self._restore(*self._tables[name], ids.numpy())
                    lost[name] = ids
        return lost

    def _restore(self, module: str, table: Table, rows: TableRows, ids: Array) -> None:
        for run in np.split(ids, np.flatnonzero(np.diff(ids // _RESTORE_ROWS)) + 1):
            stored = self._checkpoint.read(module, table, int(run[0]), int(run[-1]) + 1)
            chosen = stored[torch.from_numpy(run - run[0])]
            rows.write(rows.prepare(table, torch.from_numpy(run), chosen))
            for rank in self._rendezvous.ranks:
                rank.mark_restored(module, table.name, run)


def workers(model: nn.Module) -> Workers:
    """The workers that serve a model's remote groups: their states, and what to do about them."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    engines = [module.engine for module in modules if isinstance(module, ShardedCollection)]
    found = {_OF_MODULE[engine] for engine in engines if engine in _OF_MODULE}
    if not found:
        raise ModelError("the model has no workers: pass one that shard() gave remote ranks")
    if len(found) > 1:
        raise ModelError("the model's parts were sharded apart: pass the part that you mean")
    return found.pop()


def attach(workers: Workers, engines: Iterable[Engine]) -> None:
    for engine in engines:
        _OF_MODULE[engine] = workers
        spec, rows = engine.outputs.module, engine.rows
        workers._tables |= {_name(spec.path, t): (spec.path, t, rows) for t in spec.tables}


def checked_seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise InvalidRequestError.at(name, f"is a number of seconds above 0, not {shown(value)}")
    return min(value, _LONGEST_S)


def _name(module: str, table: Table) -> str:
    return f"{module}:{table.name}"


def _status(rank: RemoteRank) -> WorkerStatus:
    if (fault := rank.fault()) is None:
        return WorkerStatus(*rank.layout.place, "up", None)
    return WorkerStatus(*rank.layout.place, "behind" if rank.is_connected() else "down", fault)
