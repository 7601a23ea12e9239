"""Steps run in the launcher, so workers see only rows and know nothing of them."""

import torch
from torch import nn

from shardplan_torch import save_weights
from tests.support.builders import (
    column_wise,
    data_parallel,
    float_collection,
    plan_for,
    row_wise,
    table_wise,
)
from tests.support.cluster import Cluster, farm, topology
from tests.support.step_models import (
    TABLES,
    assert_same,
    feature_processed,
    managed_collision,
    mpzch,
    raw_batch,
    row_batch,
    variable,
)

PLACEMENTS = {
    "whole": table_wise(*farm(1)),
    "rows": row_wise(*farm(1), 0, *farm(0)),
    "means": row_wise(*farm(0, 1)),
    "columns": column_wise(*farm(0, 1)),
    "uneven": table_wise(0),
    "copies": data_parallel(*farm(0, 1)),
    "plain": row_wise(*farm(0, 1)),
}


def build():
    torch.manual_seed(0)
    modules = {
        "mch": managed_collision(),
        "mpzch": managed_collision(mpzch, pooled=False),
        "positions": feature_processed(),
        "bags": float_collection(TABLES),
        "plain": nn.EmbeddingBag(100, 16, padding_idx=3),
    }
    return nn.ModuleDict(modules)


def test_every_kind_of_module_is_served_by_workers(tmp_path):
    source = build()
    with torch.device("meta"):
        empty = build()
    plan = plan_for(empty, PLACEMENTS, topology(2), paths=list(empty))
    save_weights(source, tmp_path / "weights", paths=list(source))
    with Cluster(tmp_path, build, plan) as cluster:
        model = cluster.start_all().shard(empty)
        for path, batch in (
            ("mch", raw_batch(20)),
            ("mpzch", raw_batch(20)),
            ("positions", row_batch(20)),
            ("bags", variable(row_batch(6), 20)),
        ):
            assert_same(model[path](batch), source[path](batch))
        ids = torch.randint(0, 100, (30, 5)) // 3 * 3
        torch.testing.assert_close(model["plain"](ids), source["plain"](ids))
