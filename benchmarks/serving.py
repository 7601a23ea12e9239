"""The serving tier: `python -m benchmarks.serving [PART...]`.

Freshness. A process publishes 50 changes a second, of 1,000 INT8 rows of 128 columns each, to a
table of 2,000,000 rows that is cut over the launcher and two listening workers. Halfway, another
compacts the folder. Each change also marks one row of the last worker with its number. The launcher
looks that row up every millisecond, and notes when it first sees each number.

Disturbance. A model of such a table and three dense layers follows the folder in one process, and
is called again and again on fresh batches. Rounds of 2 s take turns: with no publisher, with the
same one at another folder, which shows what sharing the host costs, and with it at this folder.

Backlog. A table of 100,000 rows of 16 columns gets 100,000 changes of 10 rows. `shard` and
`publish_rows` on that folder and on one with no change take turns.

Idle. The processor time of a model and of a worker that follow a folder in which nothing happens.

Sharing. Four processes load 26 such tables of 1 GiB in all, with the file in the page cache, and
look up until they have touched nearly every page. Their memory is the growth of their proportional
set sizes, added up, from after the same lookups in a tiny model.
Then one process times `shard` and lookups, with shards mapped and copied.

Counting. A batch-1 lookup of 26 tables, with and without the lines that count and time it. The
sum of its ids, which the compiled check of its lengths makes, and their sampling, are in both.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings
from functools import partial
from itertools import cycle
from pathlib import Path
from types import MethodType

import numpy as np
import psutil
import torch

from benchmarks.memory import DIM, TABLES, floats
from benchmarks.parts import parse_with_parts
from benchmarks.runtime import batches_of, build, median_us, plan_of, planned, verdict
from shardplan_torch import Publisher, counters, publish_rows, save_weights, shard
from tests.support.builders import Table, collection, make_batch, plan_for, row_wise, weights_file
from tests.support.cluster import WORKER_ENVIRONMENT, Cluster, farm, health, topology
from tests.support.processes import FORKS, wait_for
from tests.support.publishing import compact

CHANGES_PER_S, ROWS_PER_CHANGE, PUBLISHED_ROWS = 50, 1000, 2_000_000
DISTURBANCE_TARGET, BACKLOG, LOAD_TARGET_S, PUBLISH_TARGET, IDLE_TARGET = 1.5, 100_000, 3, 2, 0.01
FRESH_S, SHARED_TARGET, START_TARGET, COUNTING_TARGET = 0.25, 1.1, 10, 0.03
SHARED_ROWS = 2**30 // (TABLES * (DIM + 4))
MIB = 2**20


def publish(folder, returned):
    rng, values, start = np.random.default_rng(), torch.rand(ROWS_PER_CHANGE, DIM), None
    publisher = Publisher(folder)
    for index in range(len(returned)):
        ids = rng.integers(PUBLISHED_ROWS, size=ROWS_PER_CHANGE)
        # FP16 holds a constant row's value exactly, up to 2,048.
        ids[-1], values[-1] = PUBLISHED_ROWS - 1, index + 1
        publisher.publish({"t": (ids, values)})
        returned[index] = time.monotonic()
        start = start or returned[0]
        time.sleep(max(0, start + (index + 1) / CHANGES_PER_S - time.monotonic()))


def freshness(folder, options):
    source = collection([Table("t", PUBLISHED_ROWS, DIM)])
    plan = plan_for(source, {"t": row_wise(0, *farm(0, 1))}, topology(2))
    count = min(int(options.seconds * CHANGES_PER_S), 2048)
    returned, seen, marked = (
        FORKS.RawArray("d", count),
        [],
        make_batch({"t": [[PUBLISHED_ROWS - 1]]}),
    )
    with Cluster(tempfile.mkdtemp(dir=folder), lambda: source, plan) as cluster:
        model = cluster.connect([cluster.listen(rank) for rank in range(2)])
        publisher, compaction = cluster.run(publish, cluster.weights, returned), None
        while len(seen) < count:
            number = int(model(marked).values()[0, 0])
            seen += [time.monotonic()] * (number - len(seen))
            if compaction is None and len(seen) > count / 2:
                compaction = cluster.run(compact, cluster.weights)
            time.sleep(0.001)
        assert publisher.exit_status() == compaction.exit_status() == 0
    rate = (count - 1) * ROWS_PER_CHANGE / (returned[-1] - returned[0])
    median, p99, worst = np.percentile(np.array(seen) - returned[:], [50, 99, 100])
    print("| Rows a second | Median ms | p99 ms | Worst ms |\n|--:|--:|--:|--:|")
    print(f"| {rate:,.0f} | {1e3 * median:.0f} | {1e3 * p99:.0f} | {1e3 * worst:.0f} |\n")
    kept_up = rate > 0.99 * CHANGES_PER_S * ROWS_PER_CHANGE
    print(f"p99 under {FRESH_S:g} s at that rate: {verdict(kept_up and p99 < FRESH_S)}.\n")


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = collection([Table("t", PUBLISHED_ROWS, DIM)])
        layers = [torch.nn.Linear(*sizes) for sizes in ((DIM, 512), (512, 384), (384, 1))]
        self.dense = torch.nn.Sequential(
            layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2]
        )

    def forward(self, batch):
        return self.dense(self.sparse(batch).values())


def disturbance(folder, options):
    def times_us(is_running):
        times = []
        with torch.inference_mode():
            while is_running():
                batch, start = next(batches), time.perf_counter()
                model(batch)
                times.append(1e6 * (time.perf_counter() - start))
        return times

    save_weights(source := Ranker().eval(), weights := folder / "followed")
    save_weights(source, folder / "other")
    model = shard(source, plan_for(source, {"t": row_wise(0, 1)}), weights=weights, follow=True)
    bags = np.random.default_rng(1).integers(PUBLISHED_ROWS, size=(2000, 128, 8))
    batches, rounds = cycle([make_batch({"t": each.tolist()}) for each in bags]), options.seconds
    quiet, beside, busy = [], [], []
    for _ in range(int(rounds)):
        deadline = time.monotonic() + 2
        quiet += times_us(lambda deadline=deadline: time.monotonic() < deadline)
        for times, target in ((beside, folder / "other"), (busy, weights)):
            returned = FORKS.RawArray("d", 2 * CHANGES_PER_S)
            (publisher := FORKS.Process(target=publish, args=(target, returned))).start()
            wait_for(lambda returned=returned: returned[0])
            times += times_us(lambda returned=returned: not returned[-1])
            publisher.join()
    wait_for(lambda: counters(model)["version"] == int(rounds) * len(returned))
    print("| | Calls | Median µs | p99 µs | Worst µs |\n|---|--:|--:|--:|--:|")
    for name, times in (("Idle", quiet), ("Publishing elsewhere", beside), ("Publishing", busy)):
        figures = len(times), *np.percentile(times, [50, 99, 100])
        print(f"| {name} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |")
    ratio = np.percentile(busy, 99) / np.percentile(quiet, 99)
    print(f"\np99 is {ratio:.2f} times as long: {verdict(ratio <= DISTURBANCE_TARGET)}.\n")


def backlog(folder, options):
    def median_s(work, repeats):
        times = {name: [] for name in ("none", "backlog")}
        for name in [*times] * repeats:
            start = time.perf_counter()
            work(folder / name)
            times[name].append(time.perf_counter() - start)
        return map(statistics.median, times.values())

    source, rng = collection([Table("t", 100_000, 16)]), np.random.default_rng(0)
    plan, values = plan_for(source, {"t": row_wise(0, 1)}), torch.rand(10, 16)
    for name in ("none", "backlog"):
        save_weights(source, folder / name)
    publisher = Publisher(folder / "backlog")
    for _ in range(BACKLOG - 500):  # it ends up among the entries of a half full folder of the log
        publisher.publish({"t": (rng.integers(100_000, size=10), values)})
    publishes = [*median_s(lambda weights: publish_rows(weights, "t", range(10), values), 50)]
    for _ in range(450):
        publisher.publish({"t": (rng.integers(100_000, size=10), values)})
    save_weights(source, folder / "none", published="drop")
    loads = [*median_s(lambda weights: shard(source, plan, weights=weights), 3)]
    print("| Changes | `shard`, s | `publish_rows`, ms |\n|--:|--:|--:|")
    for count, load_s, publish_s in zip((0, BACKLOG), loads, publishes, strict=True):
        print(f"| {count:,} | {load_s:.2f} | {1e3 * publish_s:.2f} |")
    longer, ratio = loads[1] - loads[0], publishes[1] / publishes[0]
    print(f"\nA load takes {longer:.2f} s longer: {verdict(longer <= LOAD_TARGET_S)}.")
    print(f"Publishing takes {ratio:.2f} times as long: {verdict(ratio <= PUBLISH_TARGET)}.\n")


def idle(folder, options):
    def share_of(process):
        before = sum(process.cpu_times()[:2])
        time.sleep(options.seconds)
        return (sum(process.cpu_times()[:2]) - before) / options.seconds

    source = collection([Table("t")])
    plan = plan_for(source, {"t": row_wise(0, *farm(0))}, topology(1))
    with Cluster(tempfile.mkdtemp(dir=folder), lambda: source, plan) as cluster:
        for _ in range(900):  # a listing of the log is then about as long as it gets
            publish_rows(cluster.weights, "t", [0], torch.ones(1, 16))
        worker = cluster.listen(0)
        wait_for(lambda: health(worker)[0] == 200)
        local = plan_for(source, {"t": row_wise(0, 1)})
        model = shard(source, local, weights=cluster.weights, follow=True, mmap=True)
        shares = [share_of(psutil.Process(pid)) for pid in (None, worker.pid)]
        assert counters(model)["version"] == 900
    print(f"An idle model takes {shares[0]:.2%} of a core, and a worker {shares[1]:.2%}: ", end="")
    print(f"{verdict(max(shares) < IDLE_TARGET)}.\n")


def load(folder, plan, rows, mmap):
    return shard(floats(rows, "meta"), plan, weights=folder / str(rows), mmap=mmap)["sparse"]


def serve(folder, plans, mmap, turn, grown, index):
    warnings.simplefilter("ignore")
    tiny = load(folder, plans[100], 100, mmap)
    for batch in batches_of(TABLES, 100, 1024):
        tiny(batch)
    batches = batches_of(TABLES, SHARED_ROWS, 1024)
    turn.wait()
    before = psutil.Process().memory_full_info().pss
    turn.wait()
    model = load(folder, plans[SHARED_ROWS], SHARED_ROWS, mmap)
    for batch in batches:
        model(batch)
    turn.wait()
    grown[index] = psutil.Process().memory_full_info().pss - before
    turn.wait()


def sharing(folder, options):
    plans = {}
    for rows in (100, SHARED_ROWS):
        source = build("bags", TABLES, DIM, rows)
        save_weights(source, folder / str(rows))
        plans[rows] = planned(source, 4) if rows == SHARED_ROWS else plan_of(source, "row_wise", 4)
    del source
    size = weights_file(folder / str(SHARED_ROWS)).stat().st_size
    memory, seconds, models = {}, {}, {}
    for mmap in (False, True):
        turn, grown = FORKS.Barrier(4), FORKS.RawArray("q", 4)
        arguments = [(folder, plans, mmap, turn, grown, index) for index in range(4)]
        processes = [FORKS.Process(target=serve, args=each) for each in arguments]
        for step in ("start", "join"):
            for process in processes:
                getattr(process, step)()
        assert not any(process.exitcode for process in processes)
        memory[mmap] = sum(grown) / size
    for mmap in (False, True):
        load(folder, plans[100], 100, mmap)
        times = []
        for _ in range(3):
            start, models[mmap] = time.perf_counter(), None
            models[mmap] = load(folder, plans[SHARED_ROWS], SHARED_ROWS, mmap)
            times.append(time.perf_counter() - start)
        seconds[mmap] = statistics.median(times)
    lookups = []
    for batch_size in (1024, 64, 1):
        batches = batches_of(TABLES, SHARED_ROWS, batch_size)
        lookups.insert(0, median_us(list(models.values()), batches, options.seconds / 10))
    print("| Shards | Four processes ÷ the weights | `shard`, s | Batch 1, µs | 64 | 1,024 |")
    print("|---|--:|--:|--:|--:|--:|")
    for mmap, name in ((False, "Copied"), (True, "Mapped")):
        each = " | ".join(f"{times[mmap]:,.0f}" for times in lookups)
        print(f"| {name} | {memory[mmap]:.2f} | {seconds[mmap]:.3f} | {each} |")
    speed_up = seconds[False] / seconds[True]
    print(f"\nAt most {SHARED_TARGET} times the weights: {verdict(memory[True] <= SHARED_TARGET)}.")
    print(f"`shard` is {speed_up:.0f} times as fast: {verdict(speed_up >= START_TARGET)}.\n")


def counting(folder, options):
    def uncounted(host, work, path, batch):
        with host.gate.lookups.enter():
            return work(host.engines[path], batch)

    source = build("bags", TABLES, DIM, 8000)
    plan = planned(source, 4)
    model = shard(source, plan)["sparse"]
    host, batches = model.host, batches_of(TABLES, 8000, 1)

    # One model, so that both read the same memory.
    def call(look_up, batch):
        host.look_up = look_up
        return model(batch)

    ways = [partial(call, host.look_up), partial(call, MethodType(uncounted, host))]
    with_counts, without = median_us(ways, batches, options.seconds / 4)
    share = with_counts / without - 1
    print(f"Counting takes a batch-1 lookup from {without:.1f} to {with_counts:.1f} µs, ", end="")
    print(f"or {share:.1%} more: {verdict(share <= COUNTING_TARGET)}.\n")


def main():
    parts = {
        part.__name__: part for part in (freshness, disturbance, backlog, idle, sharing, counting)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=20, help="of publishing")
    options = parse_with_parts(parser, parts)
    os.environ.update(WORKER_ENVIRONMENT)
    torch.set_num_threads(1)
    logging.getLogger("shardplan").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or parts:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
