"""A placement as the simulation's processes: their resources, and a request's time on each."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardplan._cost import CONTENTION, CostModel, Split, add_up, occupancy
from shardplan._fleet.queues import Process, Resource, Serving
from shardplan._planner import checked_placement
from shardplan._schema import DeviceGroup, Plan, Topology

#: How much a lookup's time varies for the same ids, with the caches and the machine's other work.
JITTER = 0.2
#: What it takes to wake an idle core and warm its caches. That delays the requests of each busy
#: spell, but takes nothing from a process that is never idle.
WAKE_US = 500


class Dense(NamedTuple):
    """A request's work outside the lookups."""

    cores_us: float
    #: The part of that which holds the GIL.
    python_us: float = 0.0
    gpu_us: float = 0.0


def predict_ms(plan: Plan, per_s: float, dense_ms: float) -> tuple[float, float]:
    """The p50 and the p99 of one launcher, with one worker for each remote rank."""
    cost, splits = checked_placement(plan.request, plan.groups)
    serving = serving_of(cost, splits, Dense(1e3 * dense_ms))
    return serving.time_ms(per_s, per_s, 0.5), serving.time_ms(per_s, per_s)


def launcher_threads(cores: int, waits: bool) -> int:
    """The requests that a launcher runs at once: one for each core, and as many again and one more
    if they wait for GPUs, disks or workers."""
    return cores + (cores + 1) * waits


def threads_for(topology: Topology) -> int:
    waits = any(g.remote or g.on_disk or g.compute_device == "cuda" for g in topology.device_groups)
    return launcher_threads(max(topology.launcher_cores, 1), waits)


def gil(role: str, cores: int, python_us: float) -> Resource:
    return Resource(f"the {role}' Python", 1, python_us * min(cores, CONTENTION))


def serving_of(cost: CostModel, splits: Mapping[int, Split], dense: Dense) -> Serving:
    ranks, topology = cost.ranks, cost.request.topology
    used, totals = occupancy(cost, splits), add_up(cost, splits)
    rank_us = used.lookup_us + used.calls_us

    def network_us(rank: int) -> float:
        """A message's bytes are on the wire for this part of the time that gRPC takes."""
        figures = ranks.group_of(rank).hardware
        share = min(figures.message_gb_per_s / figures.network_link.gb_per_s, 1)
        return float(used.send_us[rank]) * share

    def worker_of(rank: int) -> Process:
        group = ranks.group_of(rank)
        cores, is_cpu = max(group.host_cores // group.ranks_per_host, 1), _in_memory(group)
        one_core_us, calls_us = used.one_core_us.item(rank) * is_cpu, used.calls_us.item(rank)
        device = "disks" if group.on_disk else "GPUs"
        busy_us = _crowded(one_core_us, cores, group.hardware.thread_gain) + used.send_us.item(rank)
        resources = (
            gil("workers", cores, calls_us),
            Resource("the workers' cores", cores, calls_us, busy_us),
            Resource(f"the workers' {device}", 1, 0, used.lookup_us.item(rank) * (not is_cpu)),
            Resource("the workers' network", 1, 0, network_us(rank)),
        )
        lookups = totals.time_us.item(rank), used.lookup_us.item(rank) * is_cpu, one_core_us
        return Process(resources, *lookups, cores, group.hardware.thread_gain)

    called = np.flatnonzero(ranks.remote & (totals.weight_bytes > 0)).tolist()
    worker = min(map(worker_of, called), key=lambda one: one.busiest.most_per_s, default=None)
    if worker:
        worker = worker._replace(lookup_us=float(totals.time_us[called].max()))

    own, gpus = ranks.in_launcher & ~ranks.on_disk, ~ranks.remote & ~ranks.in_launcher
    cores, one_core_us = max(topology.launcher_cores, 1), float(used.one_core_us @ own)
    # The output device also gathers, and runs the dense layers.
    gpu_us = rank_us * gpus + used.gpu_gather_us * (np.arange(ranks.count) == ranks.output_ranks[0])
    first_gpu_us = gpu_us.item(ranks.output_ranks[0])
    # The host routes ids and receives workers' answers, wherever the output goes.
    host_us = max(used.host_gather_us, float(used.send_us.sum()))
    host_us += _crowded(one_core_us, cores, ranks.thread_gain)
    resources = (
        gil("launchers", cores, used.python_us + dense.python_us),
        Resource("the launchers' cores", cores, used.python_us + dense.cores_us, host_us),
        Resource("the launchers' disks", 1, 0, float(rank_us @ (ranks.in_launcher & ~own))),
        Resource("the launchers' network", 1, 0, sum(map(network_us, called))),
        Resource("the launchers' first GPU", 1, dense.gpu_us, first_gpu_us),
        Resource("the launchers' other GPUs", 1, 0, float(gpu_us.max()) * (gpus.sum() > 1).item()),
    )
    launcher = Process(
        resources,
        lookup_us=float((totals.time_us * ~ranks.remote).max()),
        on_cores_us=float(used.lookup_us @ own),
        one_core_us=one_core_us,
        cores=cores,
        thread_gain=ranks.thread_gain,
        beside_us=dense.cores_us,
    )
    dense_us, spread = dense.cores_us + dense.gpu_us, spread_of(cost)
    serving = Serving(launcher, worker, len(called), WAKE_US + dense_us, totals.gather_us, spread)
    if (threads := threads_for(topology)) == cores:
        return serving
    pool = Resource("the launchers' threads", threads, dense_us, serving.idle_us - serving.fixed_us)
    return serving._replace(launcher=launcher._replace(resources=(*launcher.resources, pool)))


def _crowded(one_core_us: float, cores: int, thread_gain: float) -> float:
    """How long lookups keep a core while all cores do such work, and share the memory's speed."""
    return one_core_us * cores / (1 + (cores - 1) * thread_gain)


def _in_memory(group: DeviceGroup) -> bool:
    return group.compute_device == "cpu" and not group.on_disk


def spread_of(cost: CostModel) -> float:
    """A bag that is not empty on average has one id, and a Poisson number of others."""
    bags = cost.batch_size * cost.features
    variances = np.where(cost.ids >= bags, cost.ids - bags, cost.ids)
    of_bags = np.sqrt(variances @ cost.dim**2) / max(float(cost.ids @ cost.dim), 1)
    return float(np.hypot(of_bags, JITTER))
