"""`counters` and `metrics`: what a model has done, and how it stands."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from threading import Thread

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from torch import nn

from shardplan import WeightsError
from shardplan._schema import RankId
from shardplan_torch._counters import lookup_metrics, process_counters, version_metrics
from shardplan_torch._serving.group_shares import planned_shares, recent_shares
from shardplan_torch._serving.served_model import ServedModel, served_model
from shardplan_torch._serving.snapshot import Snapshot
from shardplan_torch._store.folder import open_log

_LOOK_S = 1.0


def counters(model: nn.Module | None = None) -> dict[str, int]:
    """A snapshot of one sharded model's counts, or of those of the whole process.

    A model has `lookups` (one for each module and call), their `ids`, the `bad_ids` that
    `on_bad_id` let through, the `errors` that it raised, and `rank_errors`, the requests that a
    remote rank failed, retried ones included. These only rise. It also has `replicas_up`, the
    `version` that it serves, and its `lag`: how far the folder's current version is beyond that.
    `replaced` is 1 if the folder that it follows has gone on in a way that awaits a `reload`.

    The process has `bad_ids`, `gathers` (the times that `Sharded.full()` joined pieces), and
    `gathered_bytes`.
    """
    if model is None:
        return process_counters()
    served = served_model(model)
    tally = served.tally
    version, lag, is_replaced = _standing(served.snapshot)
    return {
        "lookups": tally.lookups.totals()[0][-1],
        "ids": tally.ids,
        "bad_ids": sum(dict(tally.bad_ids).values()),
        "errors": tally.errors,
        "rank_errors": sum(dict(tally.rank_errors).values()),
        "replicas_up": sum(_replicas_up(served.snapshot).values()),
        "version": version,
        "lag": lag,
        "replaced": int(is_replaced),
    }


def metrics(model: nn.Module) -> Collector:
    """A Prometheus collector of a sharded model's counts: `REGISTRY.register(metrics(model))`.

    It goes on through a `reload`, and does not keep the model alive.
    """
    return _Collector(served_model(model))


class _Collector(Collector):
    def __init__(self, served: ServedModel) -> None:
        self._served = weakref.ref(served)

    def collect(self) -> Iterator[Metric]:
        if (served := self._served()) is None:
            return
        tally, snapshot = served.tally, served.snapshot
        version, lag, is_replaced = _standing(snapshot)
        yield from lookup_metrics(tally)
        yield tally.calls.metric("shardplan_call_seconds", "Time of the whole forward calls.")
        yield from version_metrics(version, lag)
        yield GaugeMetricFamily(
            "shardplan_checkpoint_replaced",
            "1 if the followed folder has gone on in a way that awaits a reload.",
            is_replaced,
        )
        bad_ids = CounterMetricFamily(
            "shardplan_bad_ids", "Ids out of range, let through.", labels=["module", "table"]
        )
        for module, table in snapshot.plan.request.model.tables():
            bad_ids.add_metric([module.path, table.name], tally.bad_ids[module.path, table.name])
        by_rank = ["device_group", "rank"]
        errors = CounterMetricFamily(
            "shardplan_rank_errors", "Requests that a remote rank failed.", labels=by_rank
        )
        up = GaugeMetricFamily("shardplan_replicas_up", "Workers that serve.", labels=by_rank)
        for place, count in _replicas_up(snapshot).items():
            errors.add_metric(list(map(str, place)), tally.rank_errors[place])
            up.add_metric(list(map(str, place)), count)
        yield from (bad_ids, errors, up)
        yield _by_group(
            "shardplan_group_id_share",
            "The share of recent ids whose rows a device group holds, from a sample.",
            recent_shares(snapshot),
        )
        yield _by_group(
            "shardplan_group_id_share_planned",
            "The share of the ids that the plan expects a device group to get.",
            planned_shares(snapshot.plan),
        )


def _by_group(name: str, meaning: str, shares: dict[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=["device_group"])
    for group, share in shares.items():
        gauge.add_metric([group], share)
    return gauge


def _replicas_up(snapshot: Snapshot) -> dict[RankId, int]:
    links = snapshot.links
    return {x: len(rank.up(links.version)) for x, rank in links.ranks.items()} if links else {}


def _standing(snapshot: Snapshot) -> tuple[int, int, bool]:
    """The version served, its lag, and whether only a `reload` takes it further."""
    version, follower = max(snapshot.replica.version.number, 0), snapshot.follower
    if follower is None:
        return version, 0, False

    def look() -> None:
        with suppress(WeightsError):
            follower.published = open_log(follower.log.storage.root).head().catalog.current.number

    if not snapshot.options.follows:  # storage that is away must not hold up a scrape
        (thread := Thread(target=look, name="shardplan: lag", daemon=True)).start()
        thread.join(_LOOK_S)
    return version, max(follower.published - version, 0), follower.is_replaced
