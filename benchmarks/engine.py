"""The engine's threads, routing, compiled form and start-up: `python -m benchmarks.engine [PART]`.

The cases, plans and timing are those of `benchmarks.runtime`.

- threads: one thread's time ÷ two threads', at a batch size that gives some 15 ms of work.
- routing: the router's time for each id, to four emulated cuda ranks at batch 1,024. It includes
  checking the ids and cutting the jobs. The peer is FBGEMM's `block_bucketize_sparse_features` with
  its running sum, which checks nothing and takes only even cuts of bags.
- compiled: a lookup under `torch.compile` ÷ an eager one. "Empty" is a compiled call that only
  takes the batch's values, which is torch's own cost for each compiled call.
- start: the seconds that `shard` takes for MLPerf's DLRM, cut to 1,000 rows a table, beyond those
  of a second `shard` in the same process. Numba's cache is first empty, and then warm.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.runtime import (
    RANKS,
    Case,
    batches_of,
    build,
    keep_freed_memory,
    median_us,
    plan_of,
    verdict,
)
from benchmarks.scenarios import models
from shardplan import Request, make_plan
from shardplan_torch import describe, shard
from tests.support.builders import Table, collection

SECONDS = 2.0
BAGS, NARROW = Case("bags", 26, 128, 20_000), Case("bags", 200, 32, 20_000)
SEQUENCES, MANY_SEQUENCES = BAGS._replace(kind="sequences"), NARROW._replace(kind="sequences")


def sharded(case, sharding, group=None, **options):
    model = build(*case[:5])
    return shard(model, plan_of(model, sharding, RANKS, **group or {}), **options)["sparse"]


def batches(case, size):
    return batches_of(case.tables, case.rows, size, case.longest)


def threads():
    print("| Case | Plan | Batch | One thread, ms | One ÷ two | At least 1.6 |")
    print("|---|---|--:|--:|--:|---|")
    for case, sharding, size in [
        (BAGS, "planned", 8192),
        (NARROW, "row_wise", 2048),
        (Case("bags", 26, 128, 400_000, longest=15), "planned", 2048),
        (Case("bags", 1, 64, 4_000_000, longest=100), "table_wise", 16384),
        (SEQUENCES, "planned", 4096),
    ]:
        pair = [sharded(case, sharding, threads=count) for count in (1, 2)]
        one, two = median_us(pair, batches(case, size), SECONDS)
        met = verdict(one / two >= 1.6)
        print(f"| {case} | {sharding} | {size:,} | {one / 1e3:.1f} | {one / two:.2f} | {met} |")


def bucketize(case):
    heights = torch.full([case.tables], case.rows // RANKS)

    def run(batch):
        lengths, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
            batch.lengths(), batch.values(), False, False, heights, RANKS
        )
        torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)

    return run


def route(engine):
    def run(batch):
        checked, *_ = engine._books.reader.read(batch.keys(), batch.values(), batch.lengths(), None)
        engine._router.route(checked, lambda _: True)

    return run


def routing():
    print("| Case | Plan | ns an id | Ours ÷ FBGEMM's even cut |\n|---|---|--:|--:|")
    for case in (BAGS, NARROW, BAGS._replace(longest=40), SEQUENCES):
        for sharding in ("table_wise", "row_wise", "planned"):
            engine = sharded(case, sharding, {"compute_device": "cuda"}, emulate=True).engine
            given = batches(case, 1024)
            ours, peer = median_us([route(engine), bucketize(case)], given, SECONDS / 2)
            each = 1e3 * ours / len(given[0].values())
            print(f"| {case} | {sharding} | {each:.1f} | {ours / peer:.2f} |")


def compiled():
    print("| Case | Batch | Eager, µs | Compiled ÷ eager | At most 1.5 | Empty, µs |")
    print("|---|--:|--:|--:|---|--:|")
    for case in (BAGS, NARROW, SEQUENCES):
        module = sharded(case, "planned", threads=1)
        for size in (1, 64, 1024):
            torch._dynamo.reset()
            calls = [module, lambda batch: batch.values() + 0]
            fast, empty = (torch.compile(call, fullgraph=True, dynamic=True) for call in calls)
            given = batches(case, size)
            for batch in given:
                fast(batch), empty(batch)
            eager, ours = median_us([module, fast], given, SECONDS)
            (fixed,) = median_us([empty], batches(case, 1)[:1], 0.2)
            met = verdict(ours / eager <= 1.5)
            print(
                f"| {case} | {size:,} | {eager:,.0f} | {ours / eager:.2f} | {met} | {fixed:.0f} |"
            )


def first_shard():
    (module,) = models()["mlperf_dlrm_dcnv2"]["modules"]
    source = collection([Table(t["name"], 1000, t["embedding_dim"]) for t in module["tables"]])
    group = {
        "name": "host",
        "compute_device": "cpu",
        "world_size": RANKS,
        "memory": "1GiB",
        "cores": 1,
    }
    plan = make_plan(Request(model=describe(source), topology={"device_groups": [group]}))
    times = [time.perf_counter()]
    for _ in range(2):
        shard(source, plan)
        times.append(time.perf_counter())
    print((times[1] - times[0]) - (times[2] - times[1]))


def start():
    print("| Numba's cache | Seconds | Target |\n|---|--:|---|")
    command = [sys.executable, "-c", "from benchmarks.engine import *; first_shard()"]
    with tempfile.TemporaryDirectory() as folder:
        for state, target in [("empty", 10), ("warm", 1)]:
            seconds = float(
                subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": folder})
            )
            print(f"| {state} | {seconds:.2f} | {target}: {verdict(seconds <= target)} |")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    keep_freed_memory()
    parts = {part.__name__: part for part in (threads, routing, compiled, start)}
    for name in sys.argv[1:] or parts:
        with torch.inference_mode():
            parts[name]()
        print()
