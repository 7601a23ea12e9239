"""`bench --rate`: requests that arrive at random, whether or not earlier ones were answered."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event
from typing import NamedTuple

import numpy as np
import torch

from shardplan import Plan
from shardplan._cores import cores
from shardplan._fleet import threads_for
from shardplan_torch._bench.dense_work import work_for
from shardplan_torch._bench.served import Call, Served
from shardplan_torch._fused.threads import as_caller

_LEAD_S = 0.05  # for the threads to start


class UnderLoad(NamedTuple):
    """Each request is timed from when it was due, so a stall counts for all that it holds up."""

    p50_ms: float
    p99_ms: float
    requests: int
    #: Those that had not begun when the time ran out. Each counts as answered then.
    unanswered: int


def under_load(
    model: Served, plan: Plan, calls: Sequence[Call], per_s: float, dense_ms: float, seconds: float
) -> UnderLoad:
    """Each of the launcher's threads takes the next request, and sleeps until that is due. So no
    other thread competes with them to hand requests out."""
    count = max(round(per_s * seconds), 1)
    due = np.sort(np.random.default_rng(0).uniform(0, seconds, count))
    ended, turns, stop = np.full(count, np.nan), iter(range(count)), Event()
    due += time.perf_counter() + _LEAD_S
    deadline = due[-1] + max(seconds / 4, 1)

    def serve(_: int) -> None:
        torch.set_num_threads(1)
        with torch.inference_mode():
            for index in turns:
                early_s = due[index] - (now := time.perf_counter())
                if now > deadline or stop.wait(max(early_s, 0)):
                    return
                with as_caller():
                    model(calls[index % len(calls)])
                    work_for(dense_ms / 1e3)
                ended[index] = time.perf_counter()

    threads, before = threads_for(plan.request.topology), torch.get_num_threads()
    with _on_own_cores(model, plan), ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(serve, range(threads)))
        finally:
            stop.set()
    torch.set_num_threads(before)
    times_ms = 1e3 * (np.nan_to_num(ended, nan=deadline) - due)
    p50, p99 = np.percentile(times_ms, [50, 99]).tolist()
    return UnderLoad(p50, p99, count, int(np.isnan(ended).sum()))


def cores_of(plan: Plan) -> list[int]:
    """Those that the plan counts on: the launcher's, and then each worker's."""
    topology, used = plan.request.topology, (rank for rank in plan.ranks if rank.weight_bytes)
    groups = (topology.group(rank.device_group) for rank in used)
    of_workers = [max(g.host_cores // g.ranks_per_host, 1) for g in groups if g.remote]
    return [max(topology.launcher_cores, 1), *of_workers]


@contextmanager
def _on_own_cores(model: Served, plan: Plan) -> Iterator[None]:
    """Holds each process to its own cores, as on a machine of its own, if there are enough."""
    everywhere, counts = sorted(os.sched_getaffinity(0)), cores_of(plan)
    if sum(counts) <= cores():
        shares = np.split(everywhere, np.cumsum(counts))
        for process, share in zip([os.getpid(), *model.worker_pids], shares, strict=False):
            _hold(process, share.tolist())
    try:
        yield
    finally:
        for process in (os.getpid(), *model.worker_pids):
            _hold(process, everywhere)


def _hold(process: int, to: list[int]) -> None:
    with suppress(FileNotFoundError):
        for thread in os.listdir(f"/proc/{process}/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), to)
