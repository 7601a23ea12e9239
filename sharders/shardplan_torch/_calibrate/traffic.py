"""Random batches with the bag lengths and hot rows that a module's description gives."""

from typing import NamedTuple

import numpy as np
import torch

from shardplan._cost import Ints
from shardplan._schema import Module, Table


class Inputs(NamedTuple):
    """A raw batch, as an `Engine` takes it."""

    keys: list[str]
    values: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor | None


def draw_batch(module: Module, size: int, rng: np.random.Generator) -> Inputs:
    """A feature that several tables share is drawn for the smallest."""
    features: dict[str, tuple[Table, float]] = {}
    for table in sorted(module.tables, key=lambda table: -table.num_embeddings):
        factors = np.broadcast_to(table.pooling_factors, len(table.feature_names))
        features |= {
            name: (table, mean) for name, mean in zip(table.feature_names, factors, strict=True)
        }
    means = np.array([mean for _, mean in features.values()])[:, None]
    # A bag that is not empty on average has one id, and a Poisson number of others.
    first = np.minimum(means, 1).astype(np.int64)
    lengths = first + rng.poisson(means - first, (len(features), size))
    counts = lengths.sum(1).tolist()
    ids = [
        _draw_ids(t, count, rng) for (t, _), count in zip(features.values(), counts, strict=True)
    ]
    values = torch.from_numpy(np.concatenate(ids))
    weights = torch.ones(len(values)) if module.is_weighted else None
    return Inputs(list(features), values, torch.from_numpy(lengths.ravel()), weights)


def _draw_ids(table: Table, count: int, rng: np.random.Generator) -> Ints:
    if not table.access_cdf:
        return rng.integers(table.num_embeddings, size=count)
    rows, shares = zip((0, 0.0), *table.access_cdf, (table.num_embeddings, 1.0), strict=True)
    ids = np.interp(rng.random(count), shares, rows).astype(np.int64)
    return np.asarray(np.minimum(ids, table.num_embeddings - 1))
