"""Runs the probes in turn, again and again, and fits the figures to their times."""

from itertools import cycle, islice

import numpy as np
from numpy.typing import ArrayLike

from shardplan import Request
from shardplan._cost import Floats, GlobalShard, Split
from shardplan._schema import Model, Module, ShardingType, Table
from shardplan_torch._calibrate.fit import Fit, Sample, fit
from shardplan_torch._calibrate.harness import TimingHarness, made_up_weights, one_thread
from shardplan_torch._calibrate.probes import Probe, probes

_PROBES = 60
# Fewer leave some figures without a measurement.
_FEWEST_PROBES = 8
# Shards are rounded up, so a probe may pass its size by this much.
_SLACK_BYTES = 1 << 20


class Calibration:
    """A running measurement of this machine: call `step` repeatedly, and then `fit`.

    A shared machine's speed drifts by the second. Each probe is timed several times, far apart, so
    that a slow spell is not taken for a property of the probes that it hit.
    """

    def __init__(self, largest_bytes: int) -> None:
        self._weights = made_up_weights(largest_bytes + _SLACK_BYTES)
        self._probes = list(islice(probes(largest_bytes, seed=0), _PROBES))
        self._turns = cycle(range(_PROBES))
        self._harnesses: dict[int, TimingHarness] = {}
        #: [probe][visit][request]: each rank's time, then the call's outside its kernels.
        self._times: dict[int, list[list[list[float]]]] = {}

    @property
    def can_fit(self) -> bool:
        return len(self._times) >= _FEWEST_PROBES

    def step(self) -> None:
        """Times the next probe, which takes about a tenth of a second."""
        index = next(self._turns)
        probe = self._probes[index]
        if index not in self._harnesses:
            self._harnesses[index] = TimingHarness(probe.plan(), self._weights)
        harness = self._harnesses[index]
        with one_thread():
            visit = [list(ranks.values()) for ranks in harness.rank_us(probe.requests)]
            for times, request in zip(visit, probe.requests, strict=True):
                times.append(harness.call(request).outside_kernels_us if len(times) > 1 else 0.0)
        self._times.setdefault(index, []).append(visit)

    def fit(self) -> Fit:
        return fit(
            [
                Sample(request, self._probes[index].splits, times[:-1], times[-1])
                for index, visits in self._times.items()
                for request, times in zip(
                    self._probes[index].requests, undisturbed(visits).tolist(), strict=True
                )
            ]
        )


def undisturbed(visits: ArrayLike) -> Floats:
    """The lower quartile over the first axis. A neighbour only ever slows a visit down, often by
    half or more, and the minimum would be too lucky."""
    return np.asarray(np.quantile(np.asarray(visits), 0.25, axis=0))


def cached_row_ns() -> float:
    """The time to add one INT8 row of 128 columns to a bag, from a table in the cache."""
    rows, columns, length, samples = 1000, 128, 64, 256
    table = Table(name="t", num_embeddings=rows, embedding_dim=columns, pooling_factors=length)
    group = {"name": "cpu", "compute_device": "cpu", "memory": "1GiB"}
    model = Model(modules=(Module(kind="embedding_bag", tables=(table,)),))
    request = Request.parse(
        {"model": model, "topology": {"device_groups": [group]}, "batch_size": samples}
    )
    probe = Probe(
        {0: Split(ShardingType.TABLE_WISE, (GlobalShard(0, 0, rows, 0, columns),))}, [request]
    )
    with one_thread():
        (times,) = TimingHarness(probe.plan(), made_up_weights(_SLACK_BYTES)).rank_us([request])
    return 1e3 * max(times.values()) / (length * samples)
