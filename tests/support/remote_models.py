"""The models that most tests serve, and what a launcher in another process is asked to do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Event

import torch

from shardplan_torch import shard, update_rows
from tests.support.builders import (
    Table,
    collection,
    column_wise,
    data_parallel,
    float_collection,
    plan_for,
    random_batch,
    row_wise,
    table_wise,
)
from tests.support.cluster import Cluster, farm, topology
from tests.support.oracle import Oracle

# FP32 rows are stored as they are given, so the oracle can be told of an update.
TABLES = [Table(name, data_type="FP32") for name in ("whole", "rows", "columns", "copies")]
# Ranks 0 and 1 are needed. Rank 2 has only a copy.
MIXED = {
    "whole": table_wise(*farm(0)),
    "rows": row_wise(0, *farm(1, 0), sizes=[20, 30, 50]),
    "columns": column_wise(*farm(0, 1)),
    "copies": data_parallel(*farm(1, 2)),
}


def cluster_of(folder, tables=TABLES, placements=MIXED, rendezvous=None, pooled=True):
    build = partial(collection, tables, pooled)
    cluster = Cluster(folder, build, plan_for(build(), placements, topology()), rendezvous)
    cluster.oracle = Oracle(build())
    return cluster


@contextmanager
def busy(step, threads=1):
    """Threads that repeat `step` during the body. An error of theirs is raised after it."""
    done = Event()

    def repeat():
        step()
        while not done.is_set():
            step()

    with ThreadPoolExecutor(threads) as pool:
        jobs = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield
        finally:
            done.set()
        for job in jobs:
            job.result()


def look_up(model, batch):
    return model(batch)


def check(model, oracle, seed=0, size=40, tables=TABLES):
    batch = random_batch(tables, size, seed)
    oracle.check(model(batch), batch)


def update(model, oracle, table, ids, seed=0):
    """The oracle is told first: an update that raises halfway has still reached other ranks."""
    values = torch.rand(len(ids), 16, generator=torch.Generator().manual_seed(seed))
    oracle.weights[table][ids] = values.double()
    update_rows(model, table, ids, values)


LOCAL = {
    "whole": table_wise(0),
    "rows": row_wise(0, 1, 2, sizes=[20, 30, 50]),
    "columns": column_wise(1, 2),
    "copies": data_parallel(1, 2),
}


def local_plan(**changes):
    return plan_for(collection(TABLES), LOCAL | changes)


def load(folder, plan=None, **options):
    """The same tables, all in this process."""
    model = float_collection(TABLES).to("meta")
    return shard(model, plan or local_plan(), weights=folder, **options)
