"""`shardplan bench`. No test here judges a time."""

import json
import os

import numpy as np
import pytest

from shardplan import Plan, make_plan
from shardplan_api._cli import main
from shardplan_torch import save_weights, shard
from shardplan_torch._bench.traffic import draw_batches
from tests.release.surface import KEPT
from tests.support import builders as b
from tests.support.cluster import farm, topology
from tests.support.requests import group, request, table
from tests.support.simulated_cuda import SimulatedCuda

TABLES = [
    b.Table(kind, 3000, 32, kind, pooling=["SUM", "MEAN"][i % 2])
    for i, kind in enumerate(b.DATA_TYPES)
]
GPU = ("gpu", 0)
MIXED = {
    "INT8": b.row_wise(GPU, 0),
    "INT4": b.column_wise(0, 1),
    "INT2": b.table_wise(GPU),
    "FP16": b.data_parallel(GPU, ("gpu", 1)),
    "FP32": b.table_wise(2),
}


@pytest.fixture
def bench(tmp_path, capsys):
    def run(plan, *options):
        plan.save(tmp_path / "plan.json")
        with pytest.raises(SystemExit) as stopped:
            main(["bench", str(tmp_path / "plan.json"), "--seconds", "0.1", *map(str, options)])
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("given", [True, False], ids=["checkpoint", "random rows"])
def test_every_type_and_sharding_type_is_checked_and_measured(bench, tmp_path, pooled, given):
    source = b.collection(TABLES, pooled, weighted=True)
    plan = b.plan_for(source, MIXED, b.MIXED_TOPOLOGY)
    save_weights(source, tmp_path)
    status, out, err = bench(plan, "--emulate", "--json", *["--weights", tmp_path] * given)
    found = json.loads(out)
    assert (status, found["plan"], found["figures"]) == (0, plan.id, "assumed")
    assert found["predicted"]["latency_us"] == plan.latency_us
    assert found["predicted"]["samples_per_s"] == plan.samples_per_s
    assert 0 < found["measured"]["latency_us"] <= found["measured"]["p99_us"]
    assert found["measured"]["samples_per_s"] > 0
    assert found["measured"]["checked_ids"] == 4 * len(TABLES)
    assert "say nothing of a GPU" in err


def test_a_wrong_answer_fails_the_run(bench, monkeypatch):
    def shard_and_spoil(*arguments, **options):
        model = shard(*arguments, **options)
        next(rows for name, rows in model.state_dict().items() if "INT4" in name)[:, 5] ^= 1
        return model

    monkeypatch.setattr("shardplan_torch._bench.served.shard", shard_and_spoil)
    status, out, err = bench(b.plan_for(b.collection(TABLES), MIXED, b.MIXED_TOPOLOGY), "--emulate")
    assert (status, out) == (1, "")
    assert "a wrong answer: output 'INT4'" in err


def test_gpus_are_needed_unless_emulated_and_get_cudas_tolerance(bench, monkeypatch):
    plan = b.plan_for(b.collection(TABLES), MIXED, b.MIXED_TOPOLOGY)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert "torch sees no CUDA device" in bench(plan)[2]
    monkeypatch.setattr("torch.cuda.memory_allocated", lambda _: 0)
    # The pretend GPUs exist in one thread only.
    monkeypatch.setattr("shardplan_torch._bench.served.Served.calls_per_s", lambda *_: 0)
    with SimulatedCuda(monkeypatch):
        assert bench(plan)[0] == 0


def test_remote_groups_get_workers_and_the_memory_is_the_plans(bench, monkeypatch):
    tables = [b.Table("near", 500_000, 124), b.Table("far", 5000)]
    source = b.torchrec.EmbeddingBagCollection([t.config(True) for t in tables], device="meta")
    placements = {"near": b.table_wise(0), "far": b.row_wise(*farm(0, 1))}
    status, out, err = bench(b.plan_for(source, placements, topology(2)), "--json")
    found = json.loads(out)
    assert (status, found["predicted"]["memory_bytes"]) == (0, 64_000_000)
    assert found["measured"]["memory_bytes"] == pytest.approx(64_000_000, rel=0.2)
    assert "on loopback" in err


def test_a_released_plan_has_no_throughput_to_show(bench):
    status, out, _ = bench(Plan.load(KEPT / "export" / "plan.json"), "--emulate")
    assert status == 0
    assert out.splitlines()[5].split()[:4] == ["Samples", "a", "second", "-"]


def test_a_plan_beyond_the_machines_memory_is_refused(bench):
    status, _, err = bench(make_plan(request([table("t", 2**40)], [group("host", 1, "64TiB")])))
    assert status == 1
    assert "20.00 TiB of this machine's memory" in err


def test_long_bags_are_allowed_their_rounding(bench):
    long = table("t", 1, pooling_factors=[20_000])
    assert bench(make_plan(request([long], [group("host")], batch_size=4)))[0] == 0


def test_a_table_name_that_torch_cannot_hold_is_named(bench):
    status, _, err = bench(make_plan(request([table("a.b")], [group("host")])))
    assert status == 2
    assert "no dot in a table's name" in err


def test_shard_warns_of_cores_that_the_machine_lacks(recwarn):
    source, cores = b.collection(TABLES[:1]), len(os.sched_getaffinity(0))

    def warnings(count):
        plan = b.plan_for(
            source, {"INT8": b.table_wise(0)}, {"device_groups": [group("host", cores=count)]}
        )
        recwarn.clear()
        shard(source, plan)
        return [str(warning.message) for warning in recwarn if "cores" in str(warning.message)]

    assert warnings(cores) == []
    assert f"counts on {cores + 1} cores" in warnings(cores + 1)[0]


def test_made_up_traffic_follows_the_description():
    hot = table("t", feature_names=["a", "b"], pooling_factors=[0.5, 6], access_cdf=[[10, 0.8]])
    (module,) = request([hot, table("small", 3)], [group("host")]).model.modules
    for batch in draw_batches(module, 20_000, 2, np.random.default_rng(0)):
        means = batch.lengths().view(3, -1).double().mean(1).tolist()
        assert means == pytest.approx([0.5, 6, 1], rel=0.03)
        assert (batch["b"].values() < 10).double().mean().item() == pytest.approx(0.8, abs=0.01)
        assert (batch["b"].values().max(), batch["small"].values().max()) == (999, 2)


def test_disk_shards_need_a_checkpoint_and_count_as_no_memory(bench, tmp_path):
    source = b.collection(TABLES[:1])
    groups = [group("host"), group("nvme", storage="disk")]
    plan = b.plan_for(source, {"INT8": b.row_wise(0, ("nvme", 0))}, {"device_groups": groups})
    status, _, err = bench(plan)
    assert (status, "--weights: is needed" in err) == (2, True)
    assert "table 'INT8'" in bench(plan, "--weights", tmp_path / "weights")[2]
    save_weights(source, tmp_path / "weights")
    status, out, err = bench(plan, "--json", "--weights", tmp_path / "weights")
    found = json.loads(out)
    assert (status, found["predicted"]["memory_bytes"]) == (0, plan.ranks[0].weight_bytes)
    assert found["measured"]["samples_per_s"] > 0
    assert "page cache" in err


def test_steps_are_left_out_of_both_columns(bench):
    bare, stepped = (
        make_plan(request([table("t", steps=steps)], [group("host")])) for steps in ([], ["mch"])
    )
    code, out, error = bench(stepped, "--json")
    assert (code, json.loads(out)["plan"]) == (0, stepped.id)
    assert json.loads(out)["predicted"]["latency_us"] == bare.latency_us < stepped.latency_us
    assert "leave out the tables' steps" in error


def one_core_plan():
    return make_plan(request([table("a")], [group("host")], batch_size=4))


def test_at_a_rate_each_request_also_does_its_dense_work(bench):
    status, out, _ = bench(one_core_plan(), "--rate", 200, "--dense-ms", 2, "--json")
    predicted, measured = map(json.loads(out).get, ("predicted", "measured"))
    assert (status, measured["requests"]) == (0, 20)
    assert 2 < measured["p50_ms"] <= measured["p99_ms"]
    assert 2 < predicted["p50_ms"] < predicted["p99_ms"] < 12


def test_a_request_is_timed_from_when_it_was_due(bench):
    """The last of 400 requests of 10 ms is due within 0.1 s, and waits until the time runs out."""
    _, out, err = bench(one_core_plan(), "--rate", 4000, "--dense-ms", 10, "--json")
    found = json.loads(out)
    assert found["predicted"]["p99_ms"] is None
    assert found["measured"]["p99_ms"] > 1000
    assert "The machine fell behind" in err


def test_a_rate_reaches_workers_and_leaves_the_process_its_cores(bench):
    plan, before = (
        make_plan(request([table("a")], [group("farm", remote=True)])),
        os.sched_getaffinity(0),
    )
    status, out, _ = bench(plan, "--rate", 100)
    assert (status, os.sched_getaffinity(0)) == (0, before)
    assert "Request, p99" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rate", "0"], "--rate: "),
        (["--rate", "nan"], "--rate: "),
        (["--dense-ms", "4"], "goes only with --rate"),
        (["--rate", "1e6", "--seconds", "3600"], "over the limit"),
    ],
)
def test_a_bad_rate_is_refused(bench, options, message):
    status, _, err = bench(one_core_plan(), *options)
    assert (status, message in err) == (2, True)
