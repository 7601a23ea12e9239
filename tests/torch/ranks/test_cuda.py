"""The path that cuda groups take without `emulate`: on real GPUs, and on simulated ones."""

import random

import pytest
import torch

from shardplan import Request
from shardplan_torch import describe, shard, update_rows
from tests.support import builders as b
from tests.support.oracle import Oracle
from tests.support.simulated_cuda import SimulatedCuda

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
FIRST_GPU = torch.device("cuda", 0)
TABLES = [b.Table("a"), b.Table("b", pooling="MEAN"), b.Table("c")]


@pytest.fixture
def simulated(monkeypatch):
    return SimulatedCuda(monkeypatch)


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_gpu)])
def cuda(request):
    """A context in which there are GPUs."""
    return request.getfixturevalue("simulated") if request.param == "simulated" else torch.no_grad()


def topology():
    gpu = {**b.MIXED_TOPOLOGY["device_groups"][0], "world_size": min(2, torch.cuda.device_count())}
    return {"device_groups": [gpu, *b.TOPOLOGY["device_groups"]]}


def plan_for(source, placements, output_group):
    spec = describe(source).model_dump()
    spec["modules"][0]["output_device"] = {"device_group": output_group}
    request = Request(model=spec, topology=topology(), batch_size=8)
    return b.priced(request, b.groups_of(request.model, placements))


def on_gpu(batch):
    values, weights, lengths = (
        tensor.to(FIRST_GPU) for tensor in (batch.values(), batch.weights(), batch.lengths())
    )
    return b.torchrec.KeyedJaggedTensor(batch.keys(), values, weights, lengths)


@pytest.mark.parametrize("seed", range(16))
def test_any_placement_over_gpus_and_cpus(cuda, seed):
    rng, pooled, output_group = random.Random(seed), seed % 2 == 0, ["gpu", "host"][seed % 3 == 0]
    tables = b.random_tables(rng, pooled)
    source = b.collection(tables, pooled, weighted=seed % 4 == 0, need_indices=True)
    plan = plan_for(source, b.random_placements(rng, tables, topology()), output_group)
    oracle, batch = Oracle(source), b.random_batch(tables, rng.choice([1, 30]), shuffle=True)
    batch.values()[:1] = -7
    with cuda:
        gathered = shard(source, plan, on_bad_id="zero")
        pieces = shard(source, plan, on_bad_id="zero", output="sharded")
        result = gathered(batch)
        first = result.values() if pooled else next(iter(result.values())).values()
        assert first.device.type == {"gpu": "cuda", "host": "cpu"}[output_group]
        oracle.check(result, batch)
        oracle.check(gathered(on_gpu(batch)), batch)
        oracle.check(pieces(batch), batch)


def test_shards_and_pieces_are_on_their_devices_and_take_updates(cuda):
    source = b.collection([b.Table("a", 10, 16, "FP16")])
    plan = plan_for(source, {"a": b.row_wise(("gpu", 0), 0)}, "gpu")
    with cuda:
        model = shard(source, plan, output="sharded")
        devices = [rows.device.type for rows in model.state_dict().values()]
        update_rows(model, "a", [0, 9], torch.ones(2, 16).to(FIRST_GPU))
        result = model(b.make_batch({"a": [[0, 9]]}))["a"]
        assert devices == [piece.device.type for piece in result.pieces] == ["cpu", "cuda"]
        assert result.full().cpu().tolist() == [[2] * 16]
        assert model.read_rows("a", 0, 1).view(torch.float16).tolist() == [[1] * 16]


KERNELS = [("kernel", "cuda:1"), ("kernel", "cuda:0"), ("kernel", "cpu")]


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize(
    ("output_group", "prepare", "expected"),
    [
        ("gpu", lambda batch: batch, KERNELS),
        ("host", lambda batch: batch, [*KERNELS, ("wait", "cuda:0"), ("wait", "cuda:1")]),
        ("gpu", on_gpu, [("wait", "cuda:0"), *KERNELS]),
    ],
    ids=["host to gpu", "host to host", "gpu to gpu"],
)
def test_gpus_start_first_and_the_host_seldom_waits(
    simulated, pooled, output_group, prepare, expected
):
    source = b.collection(TABLES, pooled, weighted=True, need_indices=True)
    first, second = ("gpu", 0), ("gpu", 1)
    placements = {
        "a": b.table_wise(second),
        "b": b.row_wise(first, 0, second),
        "c": b.table_wise(0),
    }
    plan = plan_for(source, placements, output_group)
    with simulated:
        model, batch = shard(source, plan), prepare(b.random_batch(TABLES, 20))
        simulated.log.clear()
        model(batch)
    assert simulated.log == expected


@needs_gpu[0]
@needs_gpu[1]
@pytest.mark.parametrize("pooled", [True, False])
def test_a_real_gpu_is_not_waited_for(pooled):
    source = b.collection(TABLES, pooled)
    gpu = ("gpu", 0)
    placements = {"a": b.table_wise(gpu), "b": b.row_wise(gpu, 0), "c": b.column_wise(gpu, gpu)}
    model, batch = shard(source, plan_for(source, placements, "gpu")), b.random_batch(TABLES, 20)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = model(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    Oracle(source).check(result, batch)
