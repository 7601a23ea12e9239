"""Skewed traffic whose hot rows lie all over a table, as those of hashed ids do.

`KINDS` has the two kinds by name. Each is a function `(rows, count, rng)` that draws ids. Which
rows are hot depends only on `rows`, so two draws are two samples of the same traffic.
"""

from math import gcd

import numpy as np
import torch

import shardplan_torch  # noqa: F401  (it loads FBGEMM's fast kernels before TorchRec does)

# isort: split
from torchrec import KeyedJaggedTensor

ZIPF_EXPONENT = 1.05
# The share of lookups that go to rows which are read 1, 2, 3-4, 5-8, ... times, in the first batch
# of Meta's synthetic traces: facebookresearch/dlrm_datasets, embedding_bag/2021/locality_stats.txt.
META_SHARES = np.array([69, 44, 68, 101, 121, 104, 73, 58, 52, 50, 49, 48, 48, 43, 31, 23, 19])


def zipf(rows, count, rng):
    """The row of rank r is read in proportion to r^-1.05."""
    power = 1 - ZIPF_EXPONENT
    ranks = (1 + rng.random(count) * ((rows + 1) ** power - 1)) ** (1 / power) - 1
    return scattered(ranks, rows)


def meta(rows, count, rng):
    """Meta's published reuse: 5% of the rows take 60% of lookups, and the coldest 47% take 7%.

    The traces say nothing of rows that they do not touch. Here every row is touched, which is the
    least skewed reading of them.
    """
    most = 2.0 ** np.arange(len(META_SHARES))
    reads = np.sqrt((most // 2 + 1) * most)
    shares, heights = (np.r_[0, x[::-1].cumsum()] for x in (META_SHARES, META_SHARES / reads))
    ranks = np.interp(rng.random(count), shares / shares[-1], heights / heights[-1] * rows)
    return scattered(ranks, rows)


KINDS = {"hashed Zipf": zipf, "Meta's reuse": meta}


def scattered(ranks, rows):
    """A row of its own for each rank, far from those of the ranks around it. Up to 2^31 rows."""
    stride = int(rows * 0.6180339887)
    while gcd(stride, rows) != 1:
        stride += 1
    return (np.minimum(ranks.astype(np.int64), rows - 1) + 1) * stride % rows


def batches(kind, rows_by_feature, size, count, seed, bag=1):
    """Yields `count` batches of `size` samples, with `bag` ids in each bag."""
    rng = np.random.default_rng(seed)
    lengths = torch.full([size * len(rows_by_feature)], bag, dtype=torch.int32)
    for _ in range(count):
        ids = np.concatenate([kind(rows, size * bag, rng) for rows in rows_by_feature.values()])
        yield KeyedJaggedTensor(list(rows_by_feature), torch.from_numpy(ids), lengths=lengths)
