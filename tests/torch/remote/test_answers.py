"""A remote rank changes where rows are, and nothing of what the model answers."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

from shardplan import Request, ShardplanError, make_plan
from shardplan_torch import describe, publish_rows, save_weights, shard, update_rows
from tests.support.builders import (
    Table,
    collection,
    make_batch,
    plan_for,
    random_batch,
    random_placements,
    random_tables,
    table_wise,
)
from tests.support.cluster import Cluster, farm, states, topology
from tests.support.oracle import Oracle, assert_identical, tensors
from tests.support.publishing import publish, reaches
from tests.support.remote_models import TABLES, check, cluster_of


def all_local(layout):
    return {"device_groups": [{**group, "remote": False} for group in layout["device_groups"]]}


def random_model(seed):
    """Six collections of both kinds, so that one set of workers meets many placements."""
    rng = random.Random(seed)
    tables = {f"m{i}": random_tables(rng, pooled=i % 2 == 0) for i in range(6)}
    dtypes = [torch.float32, torch.float32, torch.float16, torch.float16, torch.bfloat16]

    def build():
        return nn.ModuleDict(
            {
                path: collection(its, i % 2 == 0, output_dtype=dtypes[i % 5])
                for i, (path, its) in enumerate(tables.items())
            }
        )

    return rng, tables, build


@pytest.mark.parametrize("seed", range(6))
def test_random_plans_give_the_answers_of_the_oracle_and_of_one_process(tmp_path, seed):
    rng, tables, build = random_model(seed)
    layout = topology(2, "cuda" if seed % 3 == 2 else "cpu")
    placements = {
        f"{path}:{name}": placement
        for path, its in tables.items()
        for name, placement in random_placements(rng, its, layout).items()
    }
    options = {"output": "sharded" if seed % 2 else "gathered", "emulate": True}
    local = shard(build(), plan_for(build(), placements, all_local(layout)), **options)
    with Cluster(tmp_path, build, plan_for(build(), placements, layout)) as cluster:
        model = cluster.start_all("--emulate").shard(**options, follow=True)
        for path, source in build().items():
            for size, dtype in [(9, torch.int64), (1, torch.int32), (0, torch.int64)]:
                batch = random_batch(tables[path], size, seed, shuffle=True, dtype=dtype)
                Oracle(source).check(model[path](batch), batch)
            for table in tables[path]:
                ids = [rng.randrange(table.rows) for _ in range(30)]
                values = torch.rand(30, table.dim)
                update_rows(local, f"{path}:{table.name}", ids, values)
                reaches(model, publish_rows(cluster.weights, f"{path}:{table.name}", ids, values))
            batch = random_batch(tables[path], 20, seed)
            found, expected = tensors(model[path](batch)), tensors(local[path](batch))
            torch.testing.assert_close(found, expected)


def test_weighted_bags_and_zeroed_ids(tmp_path):
    tables = [Table("a"), Table("b", data_type="INT4")]
    build = partial(collection, tables, weighted=True)
    plan = plan_for(build(), dict.fromkeys("ab", table_wise(*farm(0))), topology())
    with Cluster(tmp_path, build, plan) as cluster:
        model = cluster.start_all().shard(on_bad_id="zero")
        batch = make_batch({"a": [[1, 100], [-5]], "b": [[], [99, 7]]}, [0.5, 2, 3, -1, 4.0])
        Oracle(build()).check(model(batch), batch)


def test_a_plan_of_the_planner_with_every_group_remote_answers_on_the_cpu(tmp_path):
    tables = [Table(f"t{i}", rows=2000) for i in range(4)]
    build = partial(collection, tables)
    groups = [{**topology(2, "cuda")["device_groups"][1], "memory": "200KiB"}]
    request = Request(model=describe(build()), topology={"device_groups": groups}, batch_size=8)
    with Cluster(tmp_path, build, make_plan(request)) as cluster:
        model = cluster.start_all("--emulate").shard()
        assert (model.device.type, states(model), model.state_dict()) == ("cpu", ["up"] * 2, {})
        check(model, Oracle(build()), tables=tables)


def test_threads_get_their_own_answers_and_never_half_a_change(running):
    every_row = make_batch({table.name: [[0], [30], [99]] for table in TABLES})
    for table in ("rows", "columns", "copies"):
        publish_rows(running.weights, table, [0, 30, 99], torch.zeros(3, 16))
    model = running.shard(follow=True)

    def write():
        for step in range(60):
            table = ("rows", "columns", "copies")[step % 3]
            publish_rows(running.weights, table, [0, 30, 99], torch.full((3, 16), float(step)))

    def read(thread):
        for step in range(25):
            found = tensors(model(every_row))
            assert all(len(found[key].unique()) == 1 for key in ("rows", "columns", "copies"))
            batch = random_batch(TABLES, 5 + thread, 100 * thread + step)
            expected = running.oracle(batch)["whole"]
            torch.testing.assert_close(tensors(model(batch))["whole"], expected)

    with ThreadPoolExecutor(5) as threads:
        for done in [threads.submit(write), *(threads.submit(read, i) for i in range(4))]:
            done.result()


def test_requests_larger_than_grpcs_default_limit(tmp_path):
    tables = [Table("wide", rows=150_000, data_type="FP32")]
    with cluster_of(tmp_path, tables, {"wide": table_wise(*farm(0))}) as cluster:
        model = cluster.start_all().shard()
        check(model, cluster.oracle, tables=tables)
        long = make_batch({"wide": [[7] * 1024] * 1100})
        expected = cluster.oracle.weights["wide"][7].float().expand(1100, 16) * 1024
        torch.testing.assert_close(model(long).values(), expected, rtol=1e-4, atol=0)
        check(model, cluster.oracle, tables=tables)


def test_a_call_beyond_the_limit_is_the_callers_error(tmp_path):
    tables = [Table("wide", dim=1024, data_type="FP32")]
    with cluster_of(tmp_path, tables, {"wide": table_wise(*farm(0))}, pooled=False) as cluster:
        model = cluster.start_all().shard()
        with pytest.raises(ShardplanError, match=r"rank 0 of device group 'farm'.* limit is 1"):
            model(make_batch({"wide": [[0] * 300_000]}))
        check(model, cluster.oracle, tables=tables)


def test_save_weights_fetches_the_workers_rows(running, tmp_path):
    model = running.shard(follow=True)
    for table in TABLES:
        reaches(model, publish(running.weights, running.oracle, table.name, [3, 25, 77]))
    running.workers[2].kill()
    save_weights(model, tmp_path / "updated")
    plan = plan_for(running.build(), {table.name: table_wise(0) for table in TABLES})
    check(shard(running.build(), plan, weights=tmp_path / "updated"), running.oracle, size=200)
    running.workers[0].kill()
    with pytest.raises(ShardplanError, match="rank 0 of device group 'farm' is down"):
        save_weights(model, tmp_path / "updated")


def test_a_compiled_lookup_reaches_the_workers(running):
    model = running.shard()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    batch = random_batch(TABLES, 8)
    assert_identical(compiled(batch), model(batch))
    running.workers[0].kill()
    with pytest.raises(ShardplanError, match="rank 0 of device group 'farm' is down"):
        compiled(batch)
