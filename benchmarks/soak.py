"""A serving tier under faults, on loopback: `python -m benchmarks.soak`.

Three launchers, which follow checkpoints, serve a model of two collections and a dense layer. They
share two ranks of two replicas each, one of them with `--mmap`. A publisher writes 50 changes a
second. About once a second, one of these happens at random: a worker is killed, drained or stopped
for a while, and comes back; a launcher or the publisher is killed or stopped; a compaction runs, or
is killed; a launcher reloads another plan; a checkpoint is saved; one is staged, tried by a canary
and promoted; or the folder is rolled back, within its checkpoint or to the one before. Each rank
always keeps one replica up.

Change n, at step n, writes the number n into the dense layer and into rows of both collections that
follow from n. So in each answer, every row and column must be the state after the change that the
dense layer shows, or it is mixed. It is wrong if its version is lower than one that the caller saw
before, or if some process saw or published that version with another number. At the end every
launcher, and a new load, must show the last change that was acknowledged.

Memory is the resident memory of one launcher and one worker that are never killed, after a fifth of
the calls and at the end.
"""

import argparse
import logging
import os
import random
import signal
import tempfile
import time
from collections import Counter
from functools import cache
from threading import Thread

import numpy as np
import psutil
import torch

from benchmarks.runtime import verdict
from shardplan import ShardplanError, WeightsError
from shardplan_torch import (
    Publisher,
    counters,
    load_dense,
    one_version,
    reload,
    save_weights,
    shard,
    workers,
)
from shardplan_torch._store.save import promote
from shardplan_torch._store.upkeep import compact, rollback, versions
from tests.support.builders import (
    column_wise,
    data_parallel,
    float_collection,
    make_batch,
    plan_for,
    row_wise,
    table_wise,
)
from tests.support.cluster import WORKER_ENVIRONMENT, Cluster, farm, health, topology
from tests.support.processes import FORKS, wait_for
from tests.support.publishing import every_row
from tests.support.remote_models import TABLES

MOST_CHANGES, ROWS, DIM = 60_000, 100, 16
GROWTH_TARGET = 1.02
TIMEOUT_S = 2
# What the processes share: some counts for each launcher, the last version that was acknowledged,
# and then for each version the number that it shows, plus one.
ANSWERED, MIXED, WRONG, FAILED, SEEN, REPLANS, EACH = range(7)
ACKNOWLEDGED, NUMBERS = 3 * EACH, 3 * EACH + 1


class Model(torch.nn.Module):
    """As it is after change `number`."""

    def __init__(self, number=0):
        super().__init__()
        self.first, self.second = float_collection(TABLES[:2]), float_collection(TABLES[2:])
        self.number = torch.nn.Parameter(torch.tensor(float(number)))
        bags = [*self.first.embedding_bags.values(), *self.second.embedding_bags.values()]
        for index, bag in enumerate(bags):
            bag.weight.data = rows_for(index, np.arange(ROWS), changes()[1][number, index])

    def forward(self, batch):
        first, number = self.first(batch).values(), int(self.number)
        return torch.cat([first, self.second(batch).values()], 1), number


def plan_of(local_rank):
    placements = {
        "whole": table_wise(local_rank),
        "rows": row_wise(local_rank, *farm(1, 0)),
        "columns": column_wise(*farm(0, 1)),
        "copies": data_parallel(*farm(0, 1)),
    }
    return plan_for(Model(), placements, topology(2))


def tables_of(number):
    """One of each collection."""
    return number % 2, 2 + number // 2 % 2


@cache
def changes():
    """The ids that each change writes, and `[change, table, id]`: the last one to have written."""
    ids = np.random.default_rng(0).integers(ROWS, size=(MOST_CHANGES, 10))
    last = np.zeros((MOST_CHANGES, len(TABLES), ROWS), np.uint16)
    numbers = np.arange(MOST_CHANGES)[:, None]
    for table in tables_of(numbers):
        last[numbers, table, ids] = numbers
    return ids, np.maximum.accumulate(last)


def rows_for(table, ids, numbers):
    """Even columns have the change's number, and odd ones say which row and column they are."""
    rows = ((table * ROWS + ids)[..., None] * DIM + np.arange(DIM)).astype(np.float32)
    rows[..., ::2] = np.asarray(numbers)[..., None]
    return torch.from_numpy(rows)


def served(plan, **options):
    model = shard(Model().to("meta"), plan, **options)
    load_dense(model, options["weights"])
    return model


def shown(model, batch):
    """The version of an answer, and the change that it shows, or -1 if it is mixed."""
    with one_version(model):
        version = counters(model)["version"]
        found, number = model(batch)
    ids, tables = batch.values().numpy().reshape(len(TABLES), -1), np.arange(len(TABLES))[:, None]
    expected = rows_for(tables, ids, changes()[1][number, tables, ids])
    return version, number if found.view(-1, len(TABLES), DIM).transpose(0, 1).equal(
        expected
    ) else -1


def loaded(folder):
    """What a new load shows."""
    plan = plan_for(Model(), {table.name: table_wise(0) for table in TABLES})
    version, number = shown(served(plan, weights=folder), every_row(TABLES))
    assert number >= 0, "a load is mixed"
    return version, number


def agrees(shared, version, number):
    """Notes what a version shows, and says whether all others have seen the same."""
    before, shared[NUMBERS + version] = shared[NUMBERS + version], number + 1
    return before in (0, number + 1)


def publish(folder, shared):
    while True:
        publisher, (version, first) = Publisher(folder), loaded(folder)
        assert version >= shared[ACKNOWLEDGED], "an acknowledged change was lost"
        try:
            for number in range(first + 1, MOST_CHANGES):
                ids = changes()[0][number]
                rows = {TABLES[t].name: (ids, rows_for(t, ids, number)) for t in tables_of(number)}
                version = publisher.publish(rows, {"number": torch.tensor(float(number))}, number)
                assert agrees(shared, version, number), "a version was read two ways"
                shared[ACKNOWLEDGED] = version
                time.sleep(0.015)
        except WeightsError as error:
            if "make a new Publisher" not in str(error):
                raise


def launch(index, options, shared):
    logging.getLogger("shardplan").setLevel(logging.ERROR)
    own, plans = index * EACH, [plan_of(0), plan_of(1)]
    model = served(plans[0], mmap=index == 1, follow="checkpoints", **options)

    def replan(replans):
        while True:
            time.sleep(0.05)
            try:
                if replans != (replans := shared[own + REPLANS]):
                    reload(model, plans[replans % 2])
            except ShardplanError as error:
                print(f"a reload failed: {error}", flush=True)
                shared[own + FAILED] += 1

    Thread(target=replan, args=[shared[own + REPLANS]], daemon=True).start()
    rng, last = random.Random(index), 0
    batches = [
        make_batch({t.name: [[rng.randrange(ROWS)] for _ in range(n)] for t in TABLES})
        for n in range(1, 40)
    ]
    while True:
        batch = every_row(TABLES) if rng.random() < 0.01 else rng.choice(batches)
        try:
            version, number = shown(model, batch)
        except ShardplanError as error:
            print(f"a call failed: {error}", flush=True)
            shared[own + FAILED] += 1
            continue
        shared[own + MIXED] += number < 0
        shared[own + WRONG] += version < last or not agrees(shared, version, number)
        shared[own + SEEN] = last = version
        shared[own + ANSWERED] += 1


class Fleet:
    """The processes, and the faults. Launcher 0 and worker 0 are never killed."""

    def __init__(self, cluster):
        self.cluster, self.rng, self.folder = cluster, random.Random(0), cluster.weights
        self.shared = FORKS.RawArray("q", NUMBERS + 4 * MOST_CHANGES)
        self.workers = [self._worker(index) for index in range(4)]
        self.launchers = [self._launcher(index) for index in range(3)]
        self.publisher = self._publisher()
        self.faults = [
            *(self.worker_killed, self.worker_drained, self.worker_stopped, self.launcher_killed),
            *(self.launcher_stopped, self.publisher_killed, self.compacted, self.compaction_killed),
            *(self.another_plan, self.checkpoint_saved, self.canary_promoted),
            *(self.publisher_stopped, self.rolled_back, self.rolled_back_a_checkpoint),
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

    def publisher_stopped(self):
        self.publisher.hang()
        self.compacted()
        self.publisher.resume()

    def compacted(self):
        assert self.cluster.run(compact, self.cluster.weights).exit_status() == 0

    def compaction_killed(self):
        process = self.cluster.run(compact, self.cluster.weights)
        time.sleep(self.rng.uniform(0, 0.15))
        process.kill()

    def another_plan(self):
        self.shared[self.rng.randrange(3) * EACH + REPLANS] += 1

    def checkpoint_saved(self):
        self._save()
        self.worker_killed()  # it comes back while the launchers may still serve the old one

    def canary_promoted(self):
        staged, number = self._save(stage=True)
        canary = served(plan_of(0), version=staged, **self._options())
        assert shown(canary, every_row(TABLES)) == (staged, number)
        workers(canary).close()
        promote(self.folder, staged, None)

    def rolled_back(self):
        (own,) = (x for x in versions(self.folder)["checkpoints"] if x["state"] == "current")
        first, last = own["versions"][-1]
        rollback(self.folder, self.rng.randint(max(first, last - 50), last))

    def rolled_back_a_checkpoint(self):
        if len(versions(self.folder)["checkpoints"]) == 1:
            self._save()
        rollback(self.folder, None)

    def _save(self, **options):
        """The trainer's own checkpoint is a little behind what it has published meanwhile."""
        _, number = loaded(self.folder)
        options |= {"step": number, "published": "keep"}
        return save_weights(Model(number), self.folder, **options), number

    def _options(self):
        return self.cluster.options(timeout=TIMEOUT_S, **self.cluster.connecting(self.workers))

    def _stop(self, process):
        process.hang()
        time.sleep(self.rng.uniform(0, 1.5 * TIMEOUT_S))
        process.resume()

    def _worker(self, index, address=None):
        worker = self.cluster.listen(index // 2, *(["--mmap"] if index % 2 else []), at=address)
        wait_for(lambda: health(worker)[0] == 200)
        return worker

    def _launcher(self, index):
        return self.cluster.run(launch, index, self._options(), self.shared)

    def _publisher(self):
        return self.cluster.run(publish, self.folder, self.shared)


def resident_mib(processes):
    return [psutil.Process(each.pid).memory_info().rss / 2**20 for each in processes]


def soak(folder, batches, seconds):
    with Cluster(folder, Model, plan_of(0)) as cluster:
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
        fleet.publisher.kill()
        last, number = loaded(cluster.weights)
        assert last >= fleet.shared[ACKNOWLEDGED], "an acknowledged change was lost"
        wait_for(lambda: fleet.shared[SEEN : 3 * EACH : EACH] == [last] * 3)
        assert agrees(fleet.shared, last, number), "a version was read two ways"
        late, counts = (
            resident_mib(watched),
            [fleet.total(x) for x in (ANSWERED, MIXED, WRONG, FAILED)],
        )
        for launcher in fleet.launchers:  # before their workers
            launcher.kill()
    print(", ".join(f"{name.replace('_', ' ')} {n}" for name, n in sorted(done.items())), "\n")
    print("| Calls | Mixed | Wrong | Failed | Versions | Faults | Launcher MiB | Worker MiB |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    memories = [f"{a:.1f} to {b:.1f}" for a, b in zip(early or late, late, strict=True)]
    print("|", " | ".join([*(f"{n:,}" for n in (*counts, last, done.total())), *memories]), "|\n")
    flat = early is not None and all(
        b <= a * GROWTH_TARGET for a, b in zip(early, late, strict=True)
    )
    print(
        f"No mixed, wrong or failed call: {verdict(counts[0] >= batches and not any(counts[1:]))}."
    )
    print(f"Memory within {GROWTH_TARGET - 1:.0%}: {verdict(flat)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=100_000, help="answered, in all")
    parser.add_argument("--seconds", type=float, default=900, help="after which it stops anyway")
    options = parser.parse_args()
    os.environ.update(WORKER_ENVIRONMENT)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        soak(folder, options.batches, options.seconds)


if __name__ == "__main__":
    main()
