"""How long one call occupies each resource, and so the samples a second that a placement sustains
when calls overlap to fill the busiest."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardplan._cost.arrays import Floats
from shardplan._cost.cost_model import CostModel
from shardplan._cost.objective import price_splits
from shardplan._cost.splits import Split

#: Threads that take turns in Python need about this many times as long as one, to hand the GIL on.
CONTENTION = 2


class Occupancy(NamedTuple):
    """One call's microseconds on each resource. Arrays are by rank.

    A rank serves other calls while one is on its way, so the links' latencies are in none of them.
    """

    #: The launcher's Python, which runs in one thread at a time.
    python_us: float
    #: The gather's other work on the launcher's cores, and on its GPUs.
    host_gather_us: float
    gpu_gather_us: float
    #: A rank's shards with all its threads, and on one core.
    lookup_us: Floats
    one_core_us: Floats
    #: Its kernel calls and, for a worker, its Python.
    calls_us: Floats
    #: A worker takes as long to send its answers as the launcher does to gather them.
    send_us: Floats


def occupancy(cost: CostModel, splits: Mapping[int, Split]) -> Occupancy:
    ranks = cost.ranks
    placed, costs, calls = price_splits(cost, splits.items())
    module, site = np.array([call[0] for call in calls]), ranks.site[placed]
    python_us, calls_us = cost.python_us, np.zeros(ranks.count)
    made = dict.fromkeys(zip(placed.tolist(), calls, strict=True))
    for rank, call in made:
        python_us += cost.start_us[call[0], ranks.site[rank]]
        calls_us[rank] += cost.launch_us[call[0], ranks.site[rank]]
    for rank, _ in dict.fromkeys((rank, call[0]) for rank, call in made):
        group = ranks.group_of(rank)
        calls_us[rank] += group.hardware.worker_us * group.remote
    outputs = [ranks.group_of(rank) for rank in ranks.output_ranks]
    on_gpu = np.array([g.compute_device == "cuda" and not g.remote for g in outputs])[module]

    def by_rank(times_us: Floats) -> Floats:
        return np.bincount(placed, times_us, ranks.count).astype(np.float64)

    return Occupancy(
        python_us=float(python_us),
        host_gather_us=float(cost.fixed_us - cost.python_us + costs.gather_us @ ~on_gpu),
        gpu_gather_us=float(costs.gather_us @ on_gpu),
        lookup_us=by_rank(costs.time_us),
        one_core_us=by_rank(costs.time_us * cost.speed[module, site]),
        calls_us=calls_us,
        send_us=by_rank(costs.gather_us * ranks.remote[placed]),
    )


def throughput(
    cost: CostModel, splits: Mapping[int, Split], latency_us: float
) -> tuple[float, str]:
    """The samples a second, and the resource that limits them."""
    ranks, used = cost.ranks, occupancy(cost, splits)
    # A disk is a resource of its own, in the launcher too.
    own = ranks.in_launcher & ~ranks.on_disk
    rank_us = used.lookup_us * ~own + used.send_us + used.calls_us
    cores = 1 + (max(cost.request.topology.launcher_cores, 1) - 1) * ranks.thread_gain
    host_us = used.python_us + used.host_gather_us + used.one_core_us @ own
    busy_us = {
        "the launcher's cores": host_us / cores,
        "the launcher's Python": used.python_us * CONTENTION,
        "the gather on the output device": used.gpu_gather_us,
        ranks.label(int(rank_us.argmax())): rank_us.max(),
    }
    busiest = max(busy_us, key=busy_us.__getitem__)
    # One caller alone has no contention.
    return 1e6 * cost.batch_size / max(min(float(busy_us[busiest]), latency_us), 1e-6), busiest
