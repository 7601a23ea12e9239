"""A model's workers, as its launcher sees them."""

from typing import Literal, NamedTuple

from torch import nn

from shardplan import ModelError
from shardplan_torch._remote.launcher.links import Links
from shardplan_torch._remote.launcher.replicas import Replicas
from shardplan_torch._serving.options import checked_seconds
from shardplan_torch._serving.served_model import ServedModel, served_models


class WorkerStatus(NamedTuple):
    """A remote rank's state. One that is up has a `reason` if it cannot get to later versions."""

    device_group: str
    rank: int
    state: Literal["up", "down"]
    reason: str | None


class Workers:
    """The workers of a model's remote ranks, as `workers(model)` gives them. Thread-safe."""

    def __init__(self, served: ServedModel) -> None:
        self._served = served

    def status(self) -> list[WorkerStatus]:
        """The state of each remote rank that holds shards: the best of its replicas'."""
        links = self._served.snapshot.links
        return [_status(links, rank) for rank in links.ranks.values()] if links else []

    def wait(self, timeout: float = 600.0) -> None:
        """Returns once no rank is down."""
        if links := self._served.snapshot.links:
            links.wait(checked_seconds(timeout, "timeout"))

    def close(self) -> None:
        """Ends the links, and frees the rendezvous. The workers stay up for other launchers."""
        self._served.disconnect("workers(model).close() was called")


def workers(model: nn.Module) -> Workers:
    """The workers that serve a model's remote groups: their states, and waiting for them."""
    hosts = served_models(model) if isinstance(model, nn.Module) else []
    if not (found := [host for host in hosts if host.snapshot.links]):
        raise ModelError("the model has no workers: pass one that shard() gave remote ranks")
    if len(found) > 1:
        raise ModelError("the model's parts were sharded apart: pass the part that you mean")
    return Workers(found[0])


def _status(links: Links, rank: Replicas) -> WorkerStatus:
    if not (faults := [link.standing.fault for link in rank.serving(links.version)]):
        return WorkerStatus(*rank.place, "down", links.why_down(rank))
    return WorkerStatus(*rank.place, "up", faults[0] if all(faults) else None)
