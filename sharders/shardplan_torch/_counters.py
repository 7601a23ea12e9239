"""Counts of what the runtime has done: in this process, and for one model or worker."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from shardplan._schema import RankId

_BUCKETS_S = tuple(float(f"{step}e{power}") for power in range(-5, 1) for step in (2.5, 5, 10))
UNSORTED_TIMES = 512

_lock = threading.RLock()  # a signal handler may count, or fork, while it is held
_counts = {"gathers": 0, "gathered_bytes": 0, "bad_ids": 0}
# A child would find the lock held for ever, by a thread that it does not have.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def process_counters() -> dict[str, int]:
    with _lock:
        return dict(_counts)


def count(**amounts: int) -> None:
    """Add to several counts at once, so that no snapshot sees one without the others."""
    with _lock:
        for name, amount in amounts.items():
            _counts[name] += amount


class Histogram:
    """A histogram of times in seconds. They are sorted into buckets many at a time, which is
    quicker."""

    def __init__(self) -> None:
        self.unsorted: list[float] = []
        self._buckets, self._seconds = np.zeros(len(_BUCKETS_S) + 1, np.int64), 0.0

    def add(self, seconds: float) -> None:
        self.unsorted.append(seconds)
        if len(self.unsorted) > UNSORTED_TIMES:
            self.totals()

    def totals(self) -> tuple[list[int], float]:
        """How many took at most each bucket's time, and the seconds of them all."""
        with _lock:
            times = np.array(self.unsorted.copy())
            del self.unsorted[: len(times)]
            self._buckets += np.bincount(
                np.searchsorted(_BUCKETS_S, times), minlength=len(self._buckets)
            )
            self._seconds += float(times.sum())
            return self._buckets.cumsum().tolist(), self._seconds

    def metric(self, name: str, meaning: str) -> Metric:
        counts, seconds = self.totals()
        buckets = list(zip([*map(str, _BUCKETS_S), "+Inf"], counts, strict=True))
        return HistogramMetricFamily(name, meaning, buckets, seconds)


class Tally:
    """One model's counts, or one worker's. Threads add to them with no lock, which would cost a
    small lookup too much: CPython does not switch threads within such a `+=`."""

    def __init__(self) -> None:
        self.ids = self.errors = 0
        self.bad_ids: dict[tuple[str, str], int] = defaultdict(int)  # by module path and table
        self.rank_errors: dict[RankId, int] = defaultdict(int)
        self.lookups, self.calls = Histogram(), Histogram()


def lookup_metrics(tally: Tally) -> Iterator[Metric]:
    """What launchers and workers both report."""
    times = tally.lookups.metric("shardplan_lookup_seconds", "Time of the lookups answered.")
    count = next(sample.value for sample in times.samples if sample.name.endswith("_count"))
    yield CounterMetricFamily("shardplan_lookups", "Lookups answered.", count)
    yield CounterMetricFamily("shardplan_ids", "Ids looked up.", tally.ids)
    yield CounterMetricFamily("shardplan_errors", "Lookups that failed.", tally.errors)
    yield times


def version_metrics(version: int, lag: int) -> Iterator[Metric]:
    yield GaugeMetricFamily("shardplan_version", "The version served.", version)
    yield GaugeMetricFamily("shardplan_version_lag", "Versions published and not served.", lag)
