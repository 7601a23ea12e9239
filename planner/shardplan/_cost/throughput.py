"""The samples a second that a placement sustains, when calls overlap to fill its busiest part."""

from collections.abc import Mapping

import numpy as np

from shardplan._cost.cost_model import CostModel
from shardplan._cost.objective import price_splits
from shardplan._cost.splits import Split

# Threads that take turns in Python need about this many times as long as one, to hand the GIL on.
_CONTENTION = 2


def throughput(
    cost: CostModel, splits: Mapping[int, Split], latency_us: float
) -> tuple[float, str]:
    """The samples a second, and the resource that limits them."""
    ranks = cost.ranks
    placed, costs, calls = price_splits(cost, splits.items())
    module, site = np.array([call[0] for call in calls]), ranks.site[placed]
    # A disk is a resource of its own, in the launcher too.
    own = (ranks.in_launcher & ~ranks.on_disk)[placed]
    # Python runs in one thread at a time. The lookup, the router and the copies let others run.
    python_us, compiled_us = cost.python_us, cost.fixed_us - cost.python_us
    # A rank serves other calls while one is on its way, so the links' latencies do not count.
    # A worker takes as long to send its answers as the launcher does to gather them.
    sends = np.array([group.remote for group in ranks.groups])[ranks.group[placed]]
    rank_us = np.bincount(
        placed, costs.time_us * ~own + costs.gather_us * sends, ranks.count
    ).astype(np.float64)
    made = dict.fromkeys(zip(placed.tolist(), calls, strict=True))
    for rank, call in made:
        python_us += cost.start_us[call[0], ranks.site[rank]]
        rank_us[rank] += cost.launch_us[call[0], ranks.site[rank]]
    for rank, _ in dict.fromkeys((rank, call[0]) for rank, call in made):
        group = ranks.group_of(rank)
        rank_us[rank] += group.hardware.worker_us * group.remote

    outputs = [ranks.group_of(rank) for rank in ranks.output_ranks]
    on_gpu = np.array([g.compute_device == "cuda" and not g.remote for g in outputs])[module]
    one_core_us = (costs.time_us * cost.speed[module, site]) @ own + costs.gather_us @ ~on_gpu
    gain = min((g.hardware.thread_gain for g in ranks.groups if g.host_cores), default=0)
    cores = 1 + (max(cost.request.topology.launcher_cores, 1) - 1) * gain
    busy_us = {
        "the launcher's cores": (python_us + compiled_us + one_core_us) / cores,
        "the launcher's Python": python_us * _CONTENTION,
        "the gather on the output device": costs.gather_us @ on_gpu,
        ranks.label(int(rank_us.argmax())): rank_us.max(),
    }
    busiest = max(busy_us, key=busy_us.__getitem__)
    # One caller alone has no contention.
    return 1e6 * cost.batch_size / max(min(float(busy_us[busiest]), latency_us), 1e-6), busiest
