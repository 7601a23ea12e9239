"""Serves one probe after another, times its whole calls, and fits the figures to those times."""

from statistics import median

import numpy as np
import torch

from shardplan import Request
from shardplan._cores import cores
from shardplan_torch._bench.served import Served, draw_calls, served
from shardplan_torch._calibrate.fit import FittedFigures, Sample, fit
from shardplan_torch._calibrate.probes import CYCLE, Probe, cached_probe, probes, threaded_probe

# Each request is timed for this long, on batches with this many ids in all.
_SECONDS, _IDS = 0.03, 200_000


def usable_cores() -> int:
    """The most that `shard` gives a call by default."""
    return min(cores(), torch.get_num_threads())


class Calibration:
    """A running measurement of this machine: call `step` repeatedly, and then `fit`.

    A shared machine's speed drifts by the second. So the kinds of probe take turns, and the fit
    counts a time that is far off for little.
    """

    def __init__(self, largest_bytes: int) -> None:
        torch.set_num_threads(usable_cores())  # torch does not heed a cgroup's quota
        self._probes, self._largest_bytes = probes(largest_bytes, seed=0), largest_bytes
        self._rng, self._steps = np.random.default_rng(0), 0
        self._samples: list[Sample] = []
        self._gains: list[float] = []

    @property
    def can_fit(self) -> bool:
        """Whether enough probes have run for every figure to have a measurement."""
        return self._steps >= len(CYCLE)

    def step(self) -> None:
        """Times the next probe, which takes some tenths of a second."""
        if self._steps % len(CYCLE) == 0 and (count := usable_cores()) > 1:
            self._gains.append(self._thread_gain(count))
        self._steps += 1
        probe = next(self._probes)
        with served(probe.plan(), threads=1) as model:
            self._samples += [self._sample(model, probe, request) for request in probe.requests]

    def fit(self) -> FittedFigures:
        figures, error = fit(self._samples)
        if self._gains:
            figures["thread_gain"] = round(min(max(median(self._gains), 0), 1), 2)
        return FittedFigures(figures, error)

    def _sample(self, model: Served, probe: Probe, request: Request) -> Sample:
        calls = draw_calls(request, _IDS, self._rng)
        call_us = median(model.latencies_us(calls, _SECONDS))
        remote = request.topology.device_groups[-1].remote
        return Sample(
            request, probe.splits, call_us, model.busy_share * call_us if remote else None
        )

    def _thread_gain(self, count: int) -> float:
        probe = threaded_probe(self._largest_bytes // 8, count)
        calls = draw_calls(probe.requests[0], _IDS, self._rng)
        with served(probe.plan(), threads=1) as one, served(probe.plan(), threads=count) as every:
            alone, together = (
                median(model.latencies_us(calls, _SECONDS)) for model in (one, every)
            )
        return (alone / together - 1) / (count - 1)


def cached_row_ns() -> float:
    """The time to add one INT8 row of 128 columns to a bag, from a table in the cache."""
    probe = cached_probe()
    calls = draw_calls(probe.requests[0], _IDS, np.random.default_rng(0))
    with served(probe.plan(), threads=1) as model:
        return 1e3 * median(model.latencies_us(calls, _SECONDS)) / len(calls[0][0].values())
