"""A serving tier under faults, on loopback: `python -m benchmarks.soak`.

Three launchers share two ranks of two replicas each, one of them with `--mmap`. A publisher writes
some 50 changes a second. About once a second, one of these happens at random: a worker is killed,
drained or stopped for a while, and comes back; a launcher is killed or stopped; the publisher is
killed; a compaction runs, or is killed; a launcher reloads another plan; or a new checkpoint is
saved over the folder, and all launchers reload it. Each rank always keeps one replica up.

Change n writes the number n into rows that follow from n. So each answer must be, in every row and
column, the state after the highest change that it shows, and no lower one than the caller saw
before. At the end every launcher, and a new load, must show the last change that was acknowledged.
Memory is the resident memory of one launcher and one worker that are never killed, after a fifth of
the batches and at the end.
"""

import argparse
import logging
import os
import random
import signal
import tempfile
import time
from collections import Counter
from functools import cache, partial
from threading import Thread

import numpy as np
import psutil
import torch

from benchmarks.runtime import verdict
from shardplan import ShardplanError
from shardplan_torch import publish_rows, reload, save_weights, shard
from tests.support.builders import (
    collection,
    column_wise,
    data_parallel,
    float_collection,
    make_batch,
    plan_for,
    row_wise,
    table_wise,
)
from tests.support.cluster import FORKS, WORKER_ENVIRONMENT, Cluster, farm, health, topology
from tests.support.publishing import compact, every_row
from tests.support.remote_models import TABLES
from tests.support.server import wait_for

MOST_CHANGES, ROWS, DIM = 40_000, 100, 16
GROWTH_TARGET = 1.02
TIMEOUT_S = 2
# What the processes share: some counts for each launcher, and then these.
ANSWERED, WRONG, FAILED, SEEN, REPLANS, EACH = range(6)
ACKNOWLEDGED, SAVES = 3 * EACH, 3 * EACH + 1


def plan_of(local_rank):
    placements = {
        "whole": table_wise(local_rank),
        "rows": row_wise(local_rank, *farm(1, 0)),
        "columns": column_wise(*farm(0, 1)),
        "copies": data_parallel(*farm(0, 1)),
    }
    return plan_for(collection(TABLES), placements, topology(2))


@cache
def changes():
    """The ids that each change writes, and `[change, table, id]`: the last one to have written."""
    ids = np.random.default_rng(0).integers(ROWS, size=(MOST_CHANGES, 10))
    last = np.zeros((MOST_CHANGES, len(TABLES), ROWS), np.uint16)
    numbers = np.arange(MOST_CHANGES)[:, None]
    last[numbers, numbers % len(TABLES), ids] = numbers
    return ids, np.maximum.accumulate(last)


def rows_for(table, ids, numbers):
    """Even columns have the change's number, and odd ones say which row and column they are."""
    rows = ((table * ROWS + ids)[..., None] * DIM + np.arange(DIM)).astype(np.float32)
    rows[..., ::2] = np.asarray(numbers)[..., None]
    return torch.from_numpy(rows)


def save(folder, number):
    model = float_collection(TABLES)
    for index, bag in enumerate(model.embedding_bags.values()):
        bag.weight.data = rows_for(index, np.arange(ROWS), changes()[1][number, index])
    save_weights(model, folder)


def shown(model, batch):
    """The change that an answer shows, or -1 if it is not the state after any."""
    ids = batch.values().numpy().reshape(len(TABLES), -1)
    found = model(batch).values().view(-1, len(TABLES), DIM).transpose(0, 1)
    number, tables = int(found[..., 0].max()), np.arange(len(TABLES))[:, None]
    expected = rows_for(tables, ids, changes()[1][number % MOST_CHANGES, tables, ids])
    return number if found.equal(expected) else -1


def publish(folder, saved_at, shared):
    number = saved_at + publish_rows(folder, "whole", [], [])
    while (number := number + 1) < MOST_CHANGES:
        table, ids = number % len(TABLES), changes()[0][number]
        publish_rows(folder, TABLES[table].name, ids, rows_for(table, ids, number))
        shared[ACKNOWLEDGED] = number
        time.sleep(0.015)


def launch(index, options, shared):
    logging.getLogger("shardplan").setLevel(logging.ERROR)
    own, plans, saves = index * EACH, [plan_of(0), plan_of(1)], shared[SAVES]
    model = shard(collection(TABLES), plans[0], mmap=index == 1, **options)

    def operate(saves, replans):
        while True:
            time.sleep(0.05)
            try:
                if replans != (replans := shared[own + REPLANS]):
                    reload(model, plans[replans % 2])
                if saves != (saves := shared[SAVES]):
                    reload(model, weights=options["weights"])
            except ShardplanError as error:
                print(f"a reload failed: {error}", flush=True)
                shared[own + FAILED] += 1

    Thread(target=operate, args=(saves, shared[own + REPLANS]), daemon=True).start()
    rng, seen = random.Random(index), np.zeros((len(TABLES), ROWS), np.int64)
    batches = [
        make_batch({t.name: [[rng.randrange(ROWS)] for _ in range(n)] for t in TABLES})
        for n in range(1, 40)
    ]
    while True:
        batch = rng.choice([*batches, every_row(TABLES)] if rng.random() < 0.05 else batches)
        try:
            number = shown(model, batch)
        except ShardplanError as error:
            print(f"a call failed: {error}", flush=True)
            shared[own + FAILED] += 1
            continue
        at = np.arange(len(TABLES))[:, None], batch.values().numpy().reshape(len(TABLES), -1)
        now = changes()[1][number][at]
        shared[own + WRONG] += number < 0 or bool((now < seen[at]).any())
        if number >= 0:
            seen[at], shared[own + SEEN] = now, max(number, shared[own + SEEN])
        shared[own + ANSWERED] += 1


class Fleet:
    """The processes, and the faults. Launcher 0 and worker 0 are never killed."""

    def __init__(self, cluster):
        self.cluster, self.rng, self.saved_at = cluster, random.Random(0), 0
        self.shared = FORKS.RawArray("q", SAVES + 1)
        self.workers = [self._worker(index) for index in range(4)]
        self.launchers = [self._launcher(index) for index in range(3)]
        self.publisher = self._publisher()
        self.faults = [
            *(self.worker_killed, self.worker_drained, self.worker_stopped, self.launcher_killed),
            *(self.launcher_stopped, self.publisher_killed, self.compacted, self.compaction_killed),
            *(self.another_plan, self.checkpoint_saved),
        ]

    def total(self, count):
        return sum(self.shared[count : 3 * EACH : EACH])

    def worker_killed(self, number=signal.SIGKILL):
        old = self.workers[index := self.rng.randrange(1, 4)]
        old.signal(number)
        old.exit_status()
        self.workers[index] = self._worker(index, old.address)

    def worker_drained(self):
        self.worker_killed(signal.SIGTERM)

    def worker_stopped(self):
        self._stop(self.rng.choice(self.workers))

    def launcher_killed(self):
        self.launchers[index := self.rng.randrange(1, 3)].kill()
        self.launchers[index] = self._launcher(index)

    def launcher_stopped(self):
        self._stop(self.rng.choice(self.launchers))

    def publisher_killed(self):
        self.publisher.kill()
        self.publisher = self._publisher()

    def compacted(self):
        assert self.cluster.run(compact, self.cluster.weights).exit_status() == 0

    def compaction_killed(self):
        process = self.cluster.run(compact, self.cluster.weights)
        time.sleep(self.rng.uniform(0, 0.15))
        process.kill()

    def another_plan(self):
        self.shared[self.rng.randrange(3) * EACH + REPLANS] += 1

    def checkpoint_saved(self):
        self.saved_at = self.last_change()
        save(self.cluster.weights, self.saved_at)
        self.publisher = self._publisher()
        self.worker_killed()  # it comes back while the launchers still serve the old one
        self.shared[SAVES] += 1

    def last_change(self):
        """Ends the publisher. The folder must have all that was acknowledged."""
        self.publisher.kill()
        plan = plan_for(collection(TABLES), {table.name: table_wise(0) for table in TABLES})
        loaded = shard(collection(TABLES), plan, weights=self.cluster.weights)
        last = shown(loaded, every_row(TABLES))
        assert last >= self.shared[ACKNOWLEDGED], "an acknowledged change was lost"
        return last

    def _stop(self, process):
        process.hang()
        time.sleep(self.rng.uniform(0, 1.5 * TIMEOUT_S))
        process.resume()

    def _worker(self, index, address=None):
        worker = self.cluster.listen(index // 2, *(["--mmap"] if index % 2 else []), at=address)
        wait_for(lambda: health(worker)[0] == 200)
        return worker

    def _launcher(self, index):
        options = self.cluster.options(timeout=TIMEOUT_S, **self.cluster.connecting(self.workers))
        return self.cluster.run(launch, index, options, self.shared)

    def _publisher(self):
        return self.cluster.run(publish, self.cluster.weights, self.saved_at, self.shared)


def resident_mib(processes):
    return [psutil.Process(each.pid).memory_info().rss / 2**20 for each in processes]


def soak(folder, batches, seconds):
    save(f"{folder}/weights", 0)
    with Cluster(folder, partial(collection, TABLES), plan_of(0)) as cluster:
        fleet, done, early = Fleet(cluster), Counter(), None
        watched, deadline = (fleet.launchers[0], fleet.workers[0]), time.monotonic() + seconds
        while fleet.total(ANSWERED) < batches and time.monotonic() < deadline:
            time.sleep(fleet.rng.uniform(0, 1))
            (fault := fleet.rng.choice(fleet.faults))()
            done[fault.__name__] += 1
            for process in (*fleet.launchers, *fleet.workers, fleet.publisher):
                assert process.is_alive(), process.log()
            if early is None and fleet.total(ANSWERED) > batches / 5:
                early = resident_mib(watched)
        last = fleet.last_change()
        wait_for(lambda: fleet.shared[SEEN : 3 * EACH : EACH] == [last] * 3)
        late, counts = resident_mib(watched), [fleet.total(x) for x in (ANSWERED, WRONG, FAILED)]
        for launcher in fleet.launchers:  # before their workers
            launcher.kill()
    print(", ".join(f"{name.replace('_', ' ')} {n}" for name, n in sorted(done.items())), "\n")
    print("| Answered | Wrong | Failed | Changes, none lost | Faults | Launcher MiB | Worker MiB |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    memories = [f"{a:.1f} to {b:.1f}" for a, b in zip(early or late, late, strict=True)]
    print("|", " | ".join([*(f"{n:,}" for n in (*counts, last, done.total())), *memories]), "|\n")
    flat = early is not None and all(
        b <= a * GROWTH_TARGET for a, b in zip(early, late, strict=True)
    )
    print(
        f"No wrong answer or failed call: {verdict(counts[0] >= batches and not any(counts[1:]))}."
    )
    print(f"Memory within {GROWTH_TARGET - 1:.0%}: {verdict(flat)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=100_000, help="answered, in all")
    parser.add_argument("--seconds", type=float, default=600, help="after which it stops anyway")
    options = parser.parse_args()
    os.environ.update(WORKER_ENVIRONMENT)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        soak(folder, options.batches, options.seconds)


if __name__ == "__main__":
    main()
