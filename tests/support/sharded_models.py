"""Models with a table of every sharding type."""

import torch

from tests.support.builders import (
    Table,
    collection,
    column_wise,
    data_parallel,
    float_collection,
    random_batch,
    row_wise,
    sharded,
    table_wise,
)

# isort: split
from torchrec.models.dlrm import DLRM

PLACEMENTS = {
    "whole": table_wise(2),
    "rows": row_wise(3, ("far", 1), 0, sizes=[10, 60, 30]),
    "means": row_wise(0, 1),
    "columns": column_wise(0, 1, 2, 3),
    "uneven": column_wise(1, 0, 1, sizes=[4, 8, 4]),
    "copies": data_parallel(0, 1, 2, 3),
}
TABLES = [Table(name, pooling="MEAN" if name == "means" else "SUM") for name in PLACEMENTS]


def sharded_collection(pooled=True, seed=0, **options):
    return sharded(collection(TABLES, pooled, need_indices=True, seed=seed), PLACEMENTS, **options)


def dlrm(seed=0):
    torch.manual_seed(seed)
    model = DLRM(float_collection(TABLES), 5, [8, 16], [8, 1]).eval()
    model.sparse_arch.embedding_bag_collection = collection(TABLES, seed=seed)
    return model


def dlrm_inputs(size):
    return torch.randn(size, 5), random_batch(TABLES, size, seed=size)
