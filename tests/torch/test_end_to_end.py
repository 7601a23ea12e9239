"""A model's whole way: described, planned by a real service through the client, and run."""

import pytest
import torch

from shardplan import Request
from shardplan_torch import describe, shard
from tests.support import builders as b
from tests.support.oracle import Oracle, assert_close, tensors

TABLES = [
    b.Table("users", 60_000, 32),
    b.Table("goods", 30_000, 32, features=("item", "history")),
    b.Table("shops", 20_000, 32, "INT4", pooling="MEAN"),
    b.Table("tags", 5_000, 32, "FP16"),
    b.Table("hours", 24, 32),
]
# No group can hold the model alone, and no rank its largest table.
TOPOLOGIES = {
    "two CPU groups": [
        {"name": "small", "compute_device": "cpu", "world_size": 2, "memory": "1.2MB"},
        {"name": "wide", "compute_device": "cpu", "world_size": 3, "memory": "1MB"},
    ],
    "cuda and CPU": [
        {"name": "gpu", "compute_device": "cuda", "world_size": 2, "memory": "1.5MB"},
        {"name": "host", "compute_device": "cpu", "world_size": 2, "memory": "1.6MB"},
    ],
}


@pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])
@pytest.mark.parametrize("groups", TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_a_plan_from_the_service_gives_the_unsharded_answers(server, groups, pooled):
    model = torch.nn.Sequential(b.collection(TABLES, pooled))
    batch = b.random_batch(TABLES, 16)
    unsharded, oracle = tensors(model(batch)), Oracle(model[0])

    topology = {"device_groups": groups}
    plan = server.client.plan(
        Request(model=describe(model, [batch]), topology=topology, batch_size=16)
    )
    assert {group.device_group for group in plan.groups} == {group["name"] for group in groups}
    assert {group.sharding_type for group in plan.groups} != {"table_wise"}
    result = shard(model, plan, emulate=groups[0]["compute_device"] == "cuda")(batch)

    oracle.check(result, batch)
    assert list(result.keys()) == list(unsharded)
    for key, value in tensors(result).items():
        assert_close(value, unsharded[key], key)
