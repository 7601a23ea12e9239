"""The path that cuda groups take without `emulate`: on real GPUs, and on simulated ones."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import typer

from shardplan import BatchError, DeviceError, ModelError, Plan, Request, WeightsError
from shardplan_api._cli.doctor import doctor
from shardplan_torch import describe, shard, update_rows
from tests.release.surface import KEPT
from tests.support import builders as b
from tests.support import step_models
from tests.support.oracle import Oracle, tensors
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
        oracle.check_on_cuda(result, batch)
        oracle.check_on_cuda(gathered(on_gpu(batch)), batch)
        oracle.check_on_cuda(pieces(batch), batch)


def test_shards_and_pieces_are_on_their_devices_and_take_updates(cuda):
    source = b.collection([b.Table("a", 10, 16, "FP16")])
    plan = plan_for(source, {"a": b.row_wise(("gpu", 0), 0)}, "gpu")

    def serve():
        model = shard(source, plan, output="sharded")
        devices = [rows.device.type for rows in model.state_dict().values()]
        update_rows(model, "a", [0, 9], torch.ones(2, 16).to(FIRST_GPU))
        result = model(b.make_batch({"a": [[0, 9]]}))["a"]
        assert devices == [piece.device.type for piece in result.pieces] == ["cpu", "cuda"]
        assert result.full().cpu().tolist() == [[2] * 16]
        assert model.read_rows("a", 0, 1).view(torch.float16).tolist() == [[1] * 16]

    # The pretend GPUs exist in one thread, and the main thread hands its updates to another.
    with ThreadPoolExecutor(1, initializer=cuda.__enter__) as thread:
        thread.submit(serve).result()


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_int2_beside_other_types_with_any_output(cuda, pooled, dtype):
    tables = [b.Table(kind, data_type=kind) for kind in ("INT8", "INT2", "FP16")]
    source, batch = b.collection(tables, pooled, output_dtype=dtype), b.random_batch(tables, 9)
    plan = plan_for(source, {table.name: b.table_wise(("gpu", 0)) for table in tables}, "gpu")
    with cuda:
        Oracle(source).check_on_cuda(shard(source, plan)(batch), batch)


@pytest.mark.parametrize("pooled", [True, False])
def test_a_gpu_rounds_to_bf16_as_a_cpu_does(cuda, pooled):
    tables = [b.Table("a", data_type="FP16")]
    source = b.collection(tables, pooled, output_dtype=torch.bfloat16)
    plan = plan_for(source, {"a": b.table_wise(("gpu", 0))}, "gpu")
    batch = b.random_batch(tables, 200, longest=1)
    expected = source(batch)
    with cuda:
        assert torch.equal(tensors(shard(source, plan)(batch))["a"], tensors(expected)["a"])


def test_a_pinned_tensor_may_be_refilled_as_soon_as_the_call_returns(simulated):
    source = b.collection(TABLES, weighted=True)
    plan = plan_for(source, {table.name: b.table_wise(("gpu", 0)) for table in TABLES}, "gpu")
    on_host, given = {table.name: b.table_wise(0) for table in TABLES}, b.random_batch(TABLES, 900)
    with simulated:
        fields = [x.pin_memory() for x in (given.values(), given.weights(), given.lengths())]
        shard(source, plan)(b.torchrec.KeyedJaggedTensor(given.keys(), *fields))
        # `full()` copies a piece that the caller owns.
        pieces = shard(source, plan_for(source, on_host, "gpu"), output="sharded")(given)["a"]
        pieces.partial([term := pieces.pieces[0].pin_memory()]).full()
        for field in (*fields, term):
            field.zero_()
        simulated.wait(FIRST_GPU)
        # And the pretend GPU does notice it.
        fields[0].to(FIRST_GPU, non_blocking=True)
        fields[0].add_(1)
        with pytest.raises(AssertionError, match="changed before its copy"):
            simulated.wait(FIRST_GPU)


def test_a_gpu_with_no_kernels_and_a_cuda_graph_are_refused(simulated, capsys):
    source = b.collection(TABLES)
    plan = plan_for(source, {table.name: b.table_wise(("gpu", 0)) for table in TABLES}, "gpu")
    with simulated:
        model, simulated.capturing = shard(source, plan), True
        with pytest.raises(ModelError, match="cannot be captured in a CUDA graph"):
            model(b.random_batch(TABLES, 2))
        simulated.capability = (7, 5)
        cause = r"cuda:0 \(Pretend GPU, sm_75\): .* no kernel image .* only from sm_80 on"
        with pytest.raises(DeviceError, match=cause):
            shard(source, plan)
        with pytest.raises(typer.Exit):
            doctor()
    assert re.search(cause, " ".join(capsys.readouterr().err.split()))


@pytest.mark.parametrize(
    ("data_type", "low", "high"),
    [("INT8", 0, 32_640), ("INT4", -960, 960), ("INT2", 0, 384), ("INT8", 60_000, 70_000)],
)
def test_a_row_that_cuda_would_misread_never_reaches_a_cuda_rank(data_type, low, high):
    source = b.float_collection([b.Table("a", 10)])
    row = torch.linspace(low, high, 16)
    split = {"a": b.row_wise(("gpu", 0), 0)}
    plan = b.plan_for(source, split, b.MIXED_TOPOLOGY, data_type=data_type)
    source.embedding_bags["a"].weight.data[7] = row
    model = shard(source, plan, emulate=True)
    update_rows(model, "a", [8], row[None])
    with pytest.raises(BatchError, match=r"id 2 of table 'a' of module '' spans .* a cpu group"):
        update_rows(model, "a", [9, 2], row.expand(2, 16))
    assert model(b.make_batch({"a": [[7], [8], [9]]}))["a"][:, -1].gt(300).tolist() == [1, 1, 0]
    source.embedding_bags["a"].weight.data[3] = row
    with pytest.raises(WeightsError, match=r"row 3 of table 'a' of module '' spans .* as NaN"):
        shard(source, plan, emulate=True)


def test_a_stored_plan_with_more_rows_on_a_gpu_than_its_ids_reach_is_refused():
    config = b.Table("a", 3 * 10**9, 4, "FP32").config(pooled=True)
    source = b.torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    with pytest.raises(DeviceError, match=r"table 'a' .* 3,000,000,000 rows .* Plan again"):
        shard(source, Plan.load(KEPT / "tall_plan.json"), emulate=True)


KERNELS = [("kernel", "cuda:1"), ("kernel", "cuda:0")]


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
    Oracle(source).check_on_cuda(result, batch)


def test_steps_take_a_batch_on_a_gpu_and_a_variable_one_is_spread_there(cuda):
    source = step_models.managed_collision(weighted=True)
    placements = {table.name: b.row_wise(("gpu", 0), 1) for table in step_models.TABLES}
    batch = step_models.variable(step_models.raw_batch(4), 9)
    expected = b.sharded(source, dict.fromkeys(placements, b.table_wise(0)))(batch)
    with cuda:
        module = shard(source, plan_for(source, placements, "gpu"))
        pooled, rows = module(batch.to(FIRST_GPU))
        assert pooled.values().device == rows.values().device == FIRST_GPU
        torch.testing.assert_close(tensors(pooled), tensors(expected[0]), rtol=0, atol=1e-5)
        assert rows.values().cpu().equal(expected[1].values())
