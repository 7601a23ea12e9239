"""A search for cliffs in the planner: `python -m benchmarks.planner_sweep [--help]`.

A request with less memory, or with fewer sharding types, allows only placements that the original
allows too. If it gets a much faster plan, the search missed that plan: this is a cliff.

Each seed draws a public model, a batch size, and GPUs that hold from a fifth to three times its
weights, with CPU ranks wherever they are needed and sometimes where they are not. A plan within
`CLIFF` of its own bound cannot be on a cliff. For any other, all the narrower requests are planned.
"""

import argparse
import functools
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.scenarios import models, needs
from shardplan import NoPlanError, Plan, Request, make_plan

#: No plan may be this many times as slow as that of a narrower request.
CLIFF = 1.1
LESS_MEMORY = 0.98
FEWER_TYPES = (
    ("table_wise", "row_wise", "column_wise"),
    ("table_wise", "row_wise", "data_parallel"),
    ("table_wise", "column_wise", "data_parallel"),
    ("table_wise", "row_wise"),
    ("table_wise",),
)
_models = functools.cache(models)


class Case(NamedTuple):
    """One seed's plan, beside the fastest plan of any narrower request."""

    seed: int
    model: str
    seconds: float
    #: Latency ÷ bound. None if there was no plan.
    gap: float | None
    #: Latency ÷ that of the narrower request, which is named. Infinite if only that has a plan.
    cliff: float
    narrower: str


def drawn(seed: int, names: Sequence[str] | None = None) -> tuple[str, Request]:
    """A model's name, and a request for it."""
    rng = random.Random(seed)
    name = rng.choice(names or list(_models()))
    data = {"model": _models()[name], "batch_size": rng.choice([1, 32, 256, 512, 2048])}
    need = needs(data)
    gpus, part = rng.choice([1, 2, 4, 8, 8, 16, 32]), 0.2 * 15 ** rng.random()
    gpu = {"name": "gpu", "compute_device": "cuda", "world_size": gpus}
    gpu["hardware"] = rng.choice(["a100", "h100", "l4", "a10g", "t4"])
    gpu["local_world_size"] = rng.choice([None, 8])
    gpu["memory"] = int(need.tables * part / gpus) + need.one_shard + need.output_rank
    groups: list[dict[str, Any]] = [gpu]
    if part < 1.05 or rng.random() < 0.5:
        cpus = rng.choice([1, 2, 4])
        cpu = {"name": "cpu", "compute_device": "cpu", "world_size": cpus}
        memory = 2 * need.tables // cpus + need.one_shard
        groups.append({**cpu, "remote": rng.random() < 0.3, "memory": memory})
    return name, Request.parse({**data, "topology": {"device_groups": groups}})


def narrower(request: Request) -> Iterator[tuple[str, Request]]:
    groups = [
        group.model_copy(update={"memory": int(group.capacities()[0] * LESS_MEMORY)})
        for group in request.topology.device_groups
    ]
    yield "less memory", request.model_copy(update={"topology": {"device_groups": groups}})
    for types in FEWER_TYPES:
        constraints = {"*": {"sharding_types": types}}
        yield " ".join(types), request.model_copy(update={"constraints": constraints})


def _plan(request: Request) -> Plan | None:
    try:
        return make_plan(request)
    except NoPlanError:
        return None


def measure(seed: int, names: Sequence[str] | None = None) -> Case:
    name, request = drawn(seed, names)
    start = time.process_time()
    plan = _plan(request)
    seconds = time.process_time() - start
    gap = plan.latency_us / plan.lower_bound_us if plan else None
    cliffs = [(1.0, "")]
    if gap is None or gap > CLIFF:
        latency_us = plan.latency_us if plan else float("inf")
        others = ((label, _plan(other)) for label, other in narrower(request))
        cliffs += [(latency_us / other.latency_us, label) for label, other in others if other]
    return Case(seed, name, seconds, gap, *max(cliffs))


def main() -> None:
    parser = argparse.ArgumentParser(description="A search for cliffs in the planner.")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    cases = []
    for seed in range(options.first, options.first + options.count):
        cases.append(case := measure(seed))
        if case.cliff > CLIFF:
            print(f"seed {seed}, {case.model}: {case.cliff:.2f} times that of {case.narrower}")
    gaps = [case.gap for case in cases if case.gap]
    print(
        f"{len(cases)} requests, {len(gaps)} with a plan. "
        f"Cliffs: {sum(case.cliff > CLIFF for case in cases)}, "
        f"and the worst ratio is {max(case.cliff for case in cases):.3f}. "
        f"Latency ÷ bound: mean {statistics.geometric_mean(gaps):.3f}, worst {max(gaps):.2f}. "
        f"Mean time {statistics.geometric_mean(case.seconds for case in cases):.3f} s."
    )


if __name__ == "__main__":
    main()
