"""One plan of many distinct tables, in a process of its own: its CPU seconds and peak memory."""

import json
import random
import resource
import subprocess
import sys
import time
from typing import Any, NamedTuple

from benchmarks.scenarios import scenario
from shardplan import make_plan


class Usage(NamedTuple):
    """What one plan took, and its latency over its bound."""

    cpu_seconds: float
    #: The whole process at its peak.
    peak_bytes: int
    #: The same, less the interpreter and the imports.
    added_bytes: int
    gap: float


def distinct_tables(count: int) -> dict[str, Any]:
    """Rows are log-uniform from 100 to 100 million, and ids a bag from 1 to 100."""
    rng = random.Random(0)
    tables = [
        {
            "name": f"t{index}",
            "num_embeddings": int(10 ** rng.uniform(2, 8)),
            "embedding_dim": rng.choice([16, 32, 64, 96, 128, 256]),
            "pooling_factors": round(10 ** rng.uniform(0, 2), 2),
        }
        for index in range(count)
    ]
    return {"modules": [{"path": "sparse", "kind": "embedding_bag", "tables": tables}]}


def in_new_process(count: int, topology: str) -> Usage:
    command = [sys.executable, "-m", "benchmarks.planner_growth", str(count), topology]
    return Usage(*json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts at the parent's size, which has torch in it.
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def _measure(count: int, topology: str) -> Usage:
    idle = _peak_bytes()
    request = scenario(distinct_tables(count), topology)
    start = time.process_time()
    plan = make_plan(request)
    seconds, peak = time.process_time() - start, _peak_bytes()
    return Usage(seconds, peak, peak - idle, plan.latency_us / plan.lower_bound_us)


if __name__ == "__main__":
    print(json.dumps(_measure(int(sys.argv[1]), sys.argv[2])))
