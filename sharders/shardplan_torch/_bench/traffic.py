"""Random batches with the bag lengths and hot rows that a module's description gives."""

import logging

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from shardplan._cost import Ints
from shardplan._schema import Module, Table
from shardplan_torch._fused.row_order import Orders, ids_at

# TorchRec's first batch makes torch log advice to TorchRec, which would clutter the commands.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


def draw_batches(
    module: Module, size: int, count: int, rng: np.random.Generator, orders: Orders | None = None
) -> list[KeyedJaggedTensor]:
    """A feature that several tables share is drawn for the smallest. A table's curve is over its
    stored rows, so those that are drawn are turned into ids by its order."""
    features: dict[str, tuple[Table, float]] = {}
    for table in sorted(module.tables, key=lambda table: -table.num_embeddings):
        factors = np.broadcast_to(table.pooling_factors, len(table.feature_names))
        features |= {
            name: (table, mean) for name, mean in zip(table.feature_names, factors, strict=True)
        }
    means = np.array([mean for _, mean in features.values()])[:, None]
    # A bag that is not empty on average has one id, and a Poisson number of others.
    first = np.minimum(means, 1).astype(np.int64)
    lengths = first + rng.poisson(means - first, (count, len(features), size))
    counts = lengths.sum(2)
    feature_of = np.tile(np.arange(len(features), dtype=np.int32), count).repeat(counts.ravel())
    totals = zip(features.values(), counts.sum(0).tolist(), strict=True)
    ids = np.empty(len(feature_of), np.int64)
    ids[feature_of.argsort(kind="stable")] = np.concatenate(
        [
            ids_at((orders or {}).get(table.name), _draw_ids(table, total, rng))
            for (table, _), total in totals
        ]
    )
    return [
        KeyedJaggedTensor(
            list(features),
            values,
            torch.from_numpy(rng.random(len(values), np.float32)) if module.is_weighted else None,
            torch.from_numpy(bags.ravel()),
        )
        for values, bags in zip(
            torch.from_numpy(ids).split_with_sizes(counts.sum(1).tolist()), lengths, strict=True
        )
    ]


def _draw_ids(table: Table, count: int, rng: np.random.Generator) -> Ints:
    if not table.access_cdf:
        return rng.integers(table.num_embeddings, size=count)
    rows, shares = zip((0, 0.0), *table.access_cdf, (table.num_embeddings, 1.0), strict=True)
    ids = np.interp(rng.random(count), shares, rows).astype(np.int64)
    return np.asarray(np.minimum(ids, table.num_embeddings - 1))
