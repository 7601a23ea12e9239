"""The model that the release's saved exports were made from. Its numbers must never change."""

import torch

from shardplan_torch import Mesh, mark_sharding
from tests.support.builders import (
    Table,
    column_wise,
    data_parallel,
    float_collection,
    plan_for,
    row_wise,
    table_wise,
)

PLACEMENTS = {
    "whole": table_wise(2),
    "means": row_wise(3, ("far", 1), sizes=[2, 4]),
    "columns": column_wise(1, 0, 1, sizes=[2, 4, 2]),
    "copies": data_parallel(0, 1),
}
TABLES = [Table(name, 6, 8, pooling="MEAN" if name == "means" else "SUM") for name in PLACEMENTS]


class Recommender(torch.nn.Module):
    """Uses each of the custom ops that an export can hold."""

    def __init__(self):
        super().__init__()
        self.bags = float_collection(TABLES)
        self.sequences = float_collection(TABLES, pooled=False, need_indices=True)
        for number, weight in enumerate(self.parameters()):
            weight.data[:] = 100 * number + torch.arange(48).view(6, 8)
        self.mesh = Mesh(plan_for(self, PLACEMENTS), "far")

    def forward(self, batch):
        bags = self.bags(batch)
        marked = mark_sharding(bags["whole"], self.mesh, (None, 0))
        return bags, self.sequences(batch), marked.full()
