"""Prometheus metrics. Labels come from fixed sets, never from a request's text."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from shardplan import NoPlanError

_BUCKETS_S = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 120)


class Metrics:
    """One replica's counters, histograms and gauges, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "shardplan_requests",
            "HTTP requests answered.",
            ["method", "route", "status", "code"],
            registry=registry,
        )
        self.request_seconds = Histogram(
            "shardplan_request_seconds",
            "Time to answer an HTTP request.",
            ["route"],
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self._searches = Counter(
            "shardplan_searches",
            "Searches that gave a plan, a fleet or a refusal. Stored answers are not counted.",
            registry=registry,
        )
        self._search_seconds = Histogram(
            "shardplan_search_seconds",
            "Time for those searches, with their wait in the queue.",
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self.jobs = Gauge(
            "shardplan_jobs", "Jobs for worker processes.", ["task", "state"], registry=registry
        )

    @contextmanager
    def search(self) -> Iterator[None]:
        """Count and time the search inside, if it ends with an answer or a refusal."""
        started = time.monotonic()
        try:
            yield
        except NoPlanError:
            self._searched(started)
            raise
        self._searched(started)

    def _searched(self, started: float) -> None:
        self._searches.inc()
        self._search_seconds.observe(time.monotonic() - started)
