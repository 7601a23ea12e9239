"""Tables with skewed traffic, and checkpoints that store their hot rows first."""

import numpy as np
import torch
from safetensors import safe_open

from benchmarks.traffic import batches, zipf
from shardplan_torch import save_weights, shard
from tests.support.builders import (
    Table,
    collection,
    column_wise,
    data_parallel,
    float_collection,
    plan_for,
    row_wise,
    table_wise,
    weights_file,
)
from tests.support.oracle import Oracle
from tests.support.publishing import every_row

ROWS = 2000
TABLES = [Table(name, ROWS, data_type="FP32") for name in ("whole", "rows", "columns", "copies")]
PLACEMENTS = {
    "whole": table_wise(0),
    "rows": row_wise(0, ("far", 0), 2, sizes=[20, 180, 1800]),
    "columns": column_wise(1, 2),
    "copies": data_parallel(1, 2),
}


def drifted(rows, count, rng):
    """As skewed as `zipf`, with other hot rows."""
    return (zipf(rows, count, rng) + 7) % rows


def uniform(rows, count, rng):
    return rng.integers(rows, size=count)


def traffic(tables=TABLES, kind=zipf, count=20, seed=0, size=500):
    features = {f: table.rows for table in tables for f in table.features or [table.name]}
    return list(batches(kind, features, size, count, seed))


def save_ordered(folder, source=None, kind=zipf, **options):
    save_weights(source or collection(TABLES), folder, samples=traffic(kind=kind), **options)
    assert len(ordered_tables(folder)) == len(TABLES)


def ordered_tables(folder):
    """The stored rows of each table that has an order."""
    with safe_open(weights_file(folder), "pt") as file:
        keys = [key for key in list(file.keys()) if key.endswith(".ordered_rows")]
        return {key.split(".")[-2]: file.get_tensor(key) for key in keys}


def on_meta():
    return float_collection(TABLES).to("meta")


def load(folder, placements=PLACEMENTS, **options):
    return shard(on_meta(), plan_for(on_meta(), placements), weights=folder, **options)


def assert_serves(model, oracle: Oracle):
    batch = every_row(TABLES)
    oracle.check(model(batch), batch)


def some_ids(seed):
    """Hot ones, those that hot ones displace, and any others."""
    rng = np.random.default_rng(seed)
    ids = np.r_[zipf(ROWS, 30, rng), drifted(ROWS, 30, rng), 0:10, uniform(ROWS, 30, rng)]
    return torch.from_numpy(rng.permutation(np.unique(ids)))
