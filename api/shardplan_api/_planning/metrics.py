"""Prometheus metrics. Labels come from fixed sets, never from a request's text."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from shardplan import NoPlanError
from shardplan_api._planning.pool import Pool

_BUCKETS_S = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 120)


class Metrics:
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
            "Searches that ended with a plan or a refusal. Answers from the store are not counted.",
            registry=registry,
        )
        self._search_seconds = Histogram(
            "shardplan_search_seconds",
            "Time for those searches, with their wait in the queue.",
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self._jobs = Gauge(
            "shardplan_jobs", "Jobs for worker processes.", ["task", "state"], registry=registry
        )

    def watch(self, *pools: Pool) -> None:
        for pool in pools:
            for state in ("running", "waiting"):
                self._jobs.labels(pool.task, state).set_function(partial(getattr, pool, state))

    @contextmanager
    def search(self) -> Iterator[None]:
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
