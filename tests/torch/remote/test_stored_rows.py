"""Where stored rows are smaller than their answer, a worker sends those. Nothing else changes."""

import random

import pytest
import torch
from torch import nn

from shardplan_torch._remote import stored_rows
from tests.support import builders as b
from tests.support.cluster import Cluster, farm, topology
from tests.support.network import forwarder
from tests.support.oracle import Oracle, assert_identical
from tests.support.remote_models import cluster_of


def batch_of(rng, tables, size, dtype):
    """Each feature has bags of its own length, and some ids are out of range."""
    bags = {}
    for table in tables:
        for feature in table.features or [table.name]:
            longest, ids = rng.choice([0, 1, 1, 3, 30]), range(-1, table.rows + 1)
            bags[feature] = [rng.choices(ids, k=rng.randint(0, longest)) for _ in range(size)]
    weights = [rng.uniform(-2, 2) for samples in bags.values() for bag in samples for _ in bag]
    return b.make_batch(bags, weights, dtype)


@pytest.mark.parametrize("storage", ["copied", "mapped", "disk"])
def test_both_forms_give_the_same_bits(tmp_path, monkeypatch, storage):
    rng, layout = random.Random(storage), topology(2)
    tables = {f"m{i}": b.random_tables(rng, pooled=i % 2 == 0) for i in range(6)}
    if storage == "disk":  # whose loops are compiled apart, for each type
        tables = {x: [t._replace(data_type="INT8") for t in tables[x]] for x in ("m0", "m1")}
    tables["m0"] = [table._replace(pooling="SUM") for table in tables["m0"]]
    dtypes = [torch.float32, torch.float32, torch.float16, torch.bfloat16]

    def build():
        return nn.ModuleDict(
            {
                path: b.collection(its, i % 2 == 0, weighted=i == 0, output_dtype=dtypes[i % 4])
                for i, (path, its) in enumerate(tables.items())
            }
        )

    only_farm = {"device_groups": layout["device_groups"][1:]}
    placements = {
        f"{path}:{name}": placement
        for path, its in tables.items()
        for name, placement in b.random_placements(rng, its, only_farm).items()
    }
    layout["device_groups"][1] |= {"storage": "disk"} if storage == "disk" else {}
    with Cluster(tmp_path, build, b.plan_for(build(), placements, layout)) as cluster:
        model = cluster.start_all(*["--mmap"] * (storage == "mapped")).shard(on_bad_id="zero")
        for path, source in build().items():
            for size, dtype in [(40, torch.int64), (7, torch.int32), (1, torch.int64)]:
                batch = batch_of(rng, tables[path], size, dtype)
                monkeypatch.setattr(stored_rows, "LEAST_SAVED_BYTES", 1 << 60)
                as_answers = model[path](batch)
                monkeypatch.setattr(stored_rows, "LEAST_SAVED_BYTES", 0)
                assert_identical(model[path](batch), as_answers)
                Oracle(source).check(as_answers, batch)


@pytest.mark.parametrize(
    ("pooled", "lengths", "row_bytes"),
    [
        (False, (3, 1), 4 * 132),
        (True, (1, 1), 2 * 132),
        (True, (1, 20), 132 + 512),
        (True, (20, 20), 2 * 512),
    ],
)
def test_each_feature_takes_the_fewer_bytes(tmp_path, pooled, lengths, row_bytes):
    tables = [b.Table(name, dim=128) for name in "ab"]
    placements = dict.fromkeys("ab", b.table_wise(*farm(0)))
    cluster = cluster_of(tmp_path, tables, placements, pooled=pooled)
    with cluster, forwarder(cluster.listen(0).address) as tap:
        model = cluster.connect([tap])
        batch = b.make_batch({x: [[7] * n] * 1000 for x, n in zip("ab", lengths, strict=True)})
        before = len(tap.answered)
        cluster.oracle.check(model(batch), batch)
        assert len(tap.answered) - before == pytest.approx(1000 * row_bytes, rel=0.02)
