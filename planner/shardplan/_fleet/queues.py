"""The queueing simulation: requests that arrive at random, and wait for a process's resources.

A request waits for each resource in turn, first come first served, and all runs replay the same
draws. So its time can only grow with the rate, or with any work. The search relies on that, and it
is why a harder target never costs less.

Such queues are a recurrence over arrays. An event library would take seconds for each of the
hundreds of runs that a search makes.
"""

from functools import cache, lru_cache
from heapq import heapreplace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan._cost import Floats

#: The requests of one run.
REQUESTS = 2**17
#: No resource is planned to be busier than this, since a small error would then overload it.
MOST_LOAD = 0.95
# Nothing waits below this, and arrival times would lose their precision.
_LEAST_LOAD = 1e-4


class Resource(NamedTuple):
    """Something that a request waits for, such as a GIL or some cores, and how long it keeps it."""

    name: str
    servers: int
    fixed_us: float
    #: This part varies with the request's ids.
    varying_us: float = 0.0

    @property
    def most_per_s(self) -> float:
        return 1e6 * self.servers / max(self.fixed_us + self.varying_us, 1e-6)


class Process(NamedTuple):
    """A launcher or a worker, as its requests see it."""

    resources: tuple[Resource, ...]
    #: Its lookups in an idle process, where large ones get helper threads.
    lookup_us: float
    #: The part of that which is on its cores, and what that part takes on one.
    on_cores_us: float
    one_core_us: float
    cores: int
    thread_gain: float
    #: A request's other time on a core.
    beside_us: float = 0.0

    @property
    def busiest(self) -> Resource:
        return min(self.resources, key=lambda resource: resource.most_per_s)

    def takes(self, per_s: float) -> bool:
        return per_s <= MOST_LOAD * self.busiest.most_per_s

    def run(self, per_s: float, arrivals: Floats, sizes: Floats) -> tuple[Floats, Floats]:
        """Each request's wait, and the time of its lookups. `arrivals` are for one a second."""
        at = arrivals = arrivals * (1e6 / max(per_s, _LEAST_LOAD * self.busiest.most_per_s))
        for _, servers, fixed_us, varying_us in self.resources:
            if fixed_us or varying_us:
                at = starts(at, fixed_us + varying_us * sizes, servers)
        return at - arrivals, (self.lookup_us + self._lost_help_us(arrivals)) * sizes

    def _lost_help_us(self, arrivals: Floats) -> Floats | float:
        """The requests that are under way together share the cores."""
        if self.one_core_us <= self.on_cores_us:
            return 0.0
        ended = arrivals.searchsorted(arrivals - self.one_core_us - self.beside_us)
        others = np.arange(len(arrivals)) - ended
        speed = 1 + np.maximum(self.cores / (1 + others) - 1, 0) * self.thread_gain
        return np.asarray(np.maximum(self.one_core_us / speed - self.on_cores_us, 0))


def starts(arrivals: Floats, times: Floats, servers: int) -> Floats:
    """When each request gets one of the servers, which it then keeps for its time."""
    if servers == 1:  # Lindley's recurrence, in closed form
        earlier = np.cumsum(times) - times
        return np.asarray(np.maximum(np.maximum.accumulate(arrivals - earlier) + earlier, arrivals))
    if (np.maximum.accumulate(arrivals + times)[:-servers] <= arrivals[servers:]).all():
        return arrivals
    free = [0.0] * servers
    freed = [
        heapreplace(free, (first if (first := free[0]) > at else at) + time)
        for at, time in zip(arrivals.tolist(), times.tolist(), strict=True)
    ]
    return np.asarray(np.maximum(np.fromiter(freed, np.float64, len(freed)), arrivals))


class Draws(NamedTuple):
    """The random numbers of one process."""

    arrivals: Floats
    normal: Floats
    uniform: Floats


@cache
def draws(seed: int, requests: int) -> Draws:
    random = np.random.RandomState(seed)  # the one generator whose stream NumPy will never change
    arrivals = np.cumsum(random.standard_exponential(requests))
    arrivals *= requests / arrivals[-1]
    return Draws(arrivals, random.standard_normal(requests), random.random_sample(requests))


@lru_cache(4)
def _sizes(seed: int, requests: int, spread: float) -> Floats:
    """Log-normal, with a mean of 1 and this standard deviation."""
    variance = np.log1p(spread**2)
    return np.asarray(np.exp(draws(seed, requests).normal * np.sqrt(variance) - variance / 2))


@lru_cache(4)
def _slowest_of(ranks: int, requests: int) -> NDArray[np.int64]:
    """Places among sorted times. The most of n even draws is the nth root of one."""
    return np.asarray(draws(1, requests).uniform ** (1 / ranks) * (requests - 1), np.int64)


class Serving(NamedTuple):
    """A launcher, and the busiest of the worker ranks that each of its requests calls."""

    launcher: Process
    worker: Process | None
    ranks: int
    #: What the launcher does before and after the lookups: waking, the dense layers, the gather.
    fixed_us: float
    gather_us: float
    #: The standard deviation of a request's lookups, as a share of their mean.
    spread: float

    @property
    def idle_us(self) -> float:
        """A request of the mean size, which waits for nothing."""
        lookups_us = max(each.lookup_us for each in (self.launcher, self.worker) if each)
        return self.fixed_us + self.gather_us + lookups_us

    def time_ms(self, launcher_per_s: float, worker_per_s: float, share: float = 0.99) -> float:
        """The time within which this share of the requests is answered, at these rates of each
        launcher and each worker. It is infinite past `MOST_LOAD`."""
        if not self.launcher.takes(launcher_per_s) or (
            self.worker and not self.worker.takes(worker_per_s)
        ):
            return np.inf
        serial_us, lookups_us = _in_launcher(self, launcher_per_s, REQUESTS)
        if self.worker:
            lookups_us = np.maximum(lookups_us, _slowest_worker(self, worker_per_s, REQUESTS))
        times_us, place = serial_us + lookups_us, int(share * len(serial_us))
        times_us.partition(place)
        return round(float(times_us[place]) / 1e3, 3)


@lru_cache(16)
def _in_launcher(serving: Serving, per_s: float, requests: int) -> tuple[Floats, Floats]:
    arrivals, sizes = draws(0, requests).arrivals, _sizes(0, requests, serving.spread)
    waits_us, lookups_us = serving.launcher.run(per_s, arrivals, sizes)
    return waits_us + serving.fixed_us + serving.gather_us * sizes, lookups_us


@lru_cache(16)
def _slowest_worker(serving: Serving, per_s: float, requests: int) -> Floats:
    """Each rank is taken to be as busy as the busiest, and to queue by itself."""
    assert serving.worker
    arrivals, sizes = draws(1, requests).arrivals, _sizes(1, requests, serving.spread)
    waits_us, lookups_us = serving.worker.run(per_s, arrivals, sizes)
    return np.asarray(np.sort(waits_us + lookups_us)[_slowest_of(serving.ranks, requests)])
