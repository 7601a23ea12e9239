"""`counters` and `metrics`: what a model has done, and how it stands."""

import weakref
from collections.abc import Iterator
from contextlib import closing, suppress

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from torch import nn

from shardplan import WeightsError
from shardplan_torch._counters import lookup_metrics, process_counters, version_metrics
from shardplan_torch._serving.group_shares import planned_shares, recent_shares
from shardplan_torch._serving.served_model import ServedModel, served_model
from shardplan_torch._store.checkpoint import newest_file
from shardplan_torch._store.file_format import file_in


def counters(model: nn.Module | None = None) -> dict[str, int]:
    """A snapshot of one sharded model's counts, or of those of the whole process.

    A model has `lookups` (one for each module and call), their `ids`, the `bad_ids` that
    `on_bad_id` let through, the `errors` that it raised, and `rank_errors`, the requests that a
    remote rank failed, retried ones included. These only rise. It also has `replicas_up`, the
    checkpoint's `version` that it serves, and its `lag`: the versions published after that.
    `replaced` is 1 if the folder that it follows has a new checkpoint, which awaits a `reload`.

    The process has `bad_ids`, `gathers` (the times that `Sharded.full()` joined pieces), and
    `gathered_bytes`.
    """
    if model is None:
        return process_counters()
    served = served_model(model)
    tally, links = served.tally, served.deployment.links
    version, lag = _version(served)
    return {
        "lookups": tally.latencies()[0][-1],
        "ids": tally.ids,
        "bad_ids": sum(dict(tally.bad_ids).values()),
        "errors": tally.errors,
        "rank_errors": sum(dict(tally.rank_errors).values()),
        "replicas_up": sum(len(rank.up()) for rank in links.ranks.values()) if links else 0,
        "version": version,
        "lag": lag,
        "replaced": int(served.deployment.follower.is_replaced),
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
        tally, deployment = served.tally, served.deployment
        yield from lookup_metrics(tally)
        yield from version_metrics(*_version(served))
        yield GaugeMetricFamily(
            "shardplan_checkpoint_replaced",
            "1 if the followed folder has a new checkpoint, which awaits a reload.",
            deployment.follower.is_replaced,
        )
        bad_ids = CounterMetricFamily(
            "shardplan_bad_ids", "Ids out of range, let through.", labels=["module", "table"]
        )
        for module, table in deployment.plan.request.model.tables():
            bad_ids.add_metric([module.path, table.name], tally.bad_ids[module.path, table.name])
        by_rank = ["device_group", "rank"]
        errors = CounterMetricFamily(
            "shardplan_rank_errors", "Requests that a remote rank failed.", labels=by_rank
        )
        up = GaugeMetricFamily("shardplan_replicas_up", "Workers that serve.", labels=by_rank)
        for place, rank in deployment.links.ranks.items() if deployment.links else ():
            errors.add_metric(list(map(str, place)), tally.rank_errors[place])
            up.add_metric(list(map(str, place)), len(rank.up()))
        yield from (bad_ids, errors, up)
        yield _by_group(
            "shardplan_group_id_share",
            "The share of recent ids whose rows a device group holds, from a sample.",
            recent_shares(deployment),
        )
        yield _by_group(
            "shardplan_group_id_share_planned",
            "The share of the ids that the plan expects a device group to get.",
            planned_shares(deployment.plan),
        )


def _by_group(name: str, meaning: str, shares: dict[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=["device_group"])
    for group, share in shares.items():
        gauge.add_metric([group], share)
    return gauge


def _version(served: ServedModel) -> tuple[int, int]:
    """The version served, and its lag."""
    follower = served.deployment.follower
    version, published = follower.version.number, follower.published
    if (checkpoint := follower.checkpoint) and not served.follows:
        path = file_in(checkpoint.folder)
        with suppress(WeightsError), closing(newest_file(path, checkpoint.lineage)) as file:
            published = max(checkpoint.newest(), file.version.number)
    return version, max(published - version, 0)
