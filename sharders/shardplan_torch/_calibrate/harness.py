"""Times a plan on the runtime's own routing and kernels, with made-up weights."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from shardplan import Plan, Request
from shardplan._schema import Model, RankId
from shardplan_torch._calibrate.traffic import draw_batch
from shardplan_torch._layout import RankLayout, lay_out
from shardplan_torch._lookup.batch import BatchReader
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.plan_engine import PlanEngine
from shardplan_torch._lookup.routing import Router
from shardplan_torch._ranks.local import Deferred, kernels_of, on_huge_pages
from shardplan_torch._ranks.protocol import Job
from shardplan_torch._transfer import HOST

_BATCHES = 7
# Before a rank is timed, it looks up this many rows, which leaves in the caches what serving does.
_WARM_IDS = 120_000
_WARM_STEPS = 12


def _finest_clock() -> Callable[[], float]:
    """The thread's CPU time leaves out the turns that other processes take. Some sandboxes count
    it in ticks of milliseconds, and there the wall clock has to do."""
    readings = {time.thread_time() for _ in range(100)}
    return time.thread_time if len(readings) > 10 else time.perf_counter


_clock = _finest_clock()


def made_up_weights(size_bytes: int) -> torch.Tensor:
    """Memory that any number of harnesses can take turns on, as the runtime would allocate it."""
    # In every type, and as a scale or a bias, this byte repeated is an ordinary number.
    return on_huge_pages(size_bytes).fill_(0x3C)


class CallTimes(NamedTuple):
    """The times of a whole lookup in one process, where the ranks take turns."""

    whole_us: float
    outside_kernels_us: float


class TimingHarness:
    """A plan's ranks on the CPU, set up to be timed. It takes any request with the plan's tables,
    whatever its batch size and pooling factors. Every batch has new ids."""

    def __init__(self, plan: Plan, weights: torch.Tensor) -> None:
        self._rng = np.random.default_rng(0)
        layouts = [layout for layout in lay_out(plan).values() if layout.kernels]
        sizes = [layout.size_bytes for layout in layouts]
        self._ranks: dict[RankId, Any] = {
            layout.place: _TimedRank(layout, buffer)
            for layout, buffer in zip(
                layouts, torch.split(weights[: sum(sizes)], sizes), strict=True
            )
        }
        self._engines, self._routers = [], []
        for module in plan.request.model.modules:
            outputs = Outputs(module, [table.name for table in module.tables])
            kernels = [k for x in layouts for k in x.kernels if k.module.path == module.path]
            self._engines.append(PlanEngine(plan.id, outputs, self._ranks, HOST, Gate()))
            self._routers.append((BatchReader(outputs), Router(kernels, outputs, clamp=False)))

    def rank_us(self, requests: Sequence[Request]) -> list[dict[RankId, float]]:
        """Each rank's kernel time while it runs alone, as it would on a device of its own."""
        busiest = max((request.model for request in requests), key=_ids_per_sample)
        size = int(_WARM_IDS * len(self._ranks) / _WARM_STEPS / _ids_per_sample(busiest)) + 1
        warm = [self._route(busiest, size) for _ in range(_WARM_STEPS)]
        timed = [[self._route(r.model, r.batch_size) for _ in range(_BATCHES)] for r in requests]
        times: list[dict[RankId, float]] = [{} for _ in requests]
        for place, rank in self._ranks.items():
            for jobs in warm:
                rank.time(jobs[place])
            for found, batches in zip(times, timed, strict=True):
                found[place] = 1e6 * median(rank.time(jobs[place]) for jobs in batches)
        return times

    def call(self, request: Request) -> CallTimes:
        calls = []
        for _ in range(_BATCHES):
            batches = [draw_batch(m, request.batch_size, self._rng) for m in request.model.modules]
            busy, start = self._busy_s(), _clock()
            for engine, batch in zip(self._engines, batches, strict=True):
                engine(*batch)
            whole = _clock() - start
            calls.append((whole, whole - (self._busy_s() - busy)))
        return CallTimes(*(1e6 * np.median(calls, axis=0)).tolist())

    def _busy_s(self) -> float:
        return float(sum(rank.busy_s for rank in self._ranks.values()))

    def _route(self, model: Model, batch_size: int) -> dict[RankId, list[Job]]:
        jobs: dict[RankId, list[Job]] = {place: [] for place in self._ranks}
        for (reader, router), module in zip(self._routers, model.modules, strict=True):
            batch, _ = reader.read(*draw_batch(module, batch_size, self._rng))
            for share in router.route(batch, lambda _: True)[0]:
                jobs[share.kernel.place].append(share.job)
        return jobs


class _TimedRank:
    """A stand-in for a `Rank` that only looks up, and adds up the time in its kernels."""

    remote = False
    device = HOST

    def __init__(self, layout: RankLayout, buffer: torch.Tensor) -> None:
        self.layout = layout
        self.busy_s = 0.0
        self._kernels = kernels_of(layout, buffer)

    def is_up(self) -> bool:
        return True

    def start(self, jobs: Sequence[Job], to_host: bool) -> Deferred:
        return Deferred(self.run, jobs)

    def run(self, jobs: Sequence[Job]) -> list[torch.Tensor]:
        start = _clock()
        answers = [self._kernels[k](ids, offsets, weights) for k, ids, offsets, weights in jobs]
        self.busy_s += _clock() - start
        return answers

    def time(self, jobs: Sequence[Job]) -> float:
        # In a lookup the ids have just been written, and so are in the cache.
        fresh = [job._replace(ids=job.ids.clone(), offsets=job.offsets.clone()) for job in jobs]
        before = self.busy_s
        self.run(fresh)
        return self.busy_s - before


@contextmanager
def one_thread() -> Iterator[None]:
    """A CPU rank is priced as one core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _ids_per_sample(model: Model) -> float:
    return max(1.0, sum(table.mean_ids for _, table in model.tables()))
