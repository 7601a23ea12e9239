"""What `shard` does to a model, and what it refuses."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from shardplan import ShardplanError
from shardplan_torch import save_weights, shard
from tests.support import builders as b
from tests.support.oracle import Oracle

TABLES = [b.Table("a"), b.Table("b", 50, data_type="INT4")]
PLACEMENTS = {"a": b.row_wise(0, ("far", 1)), "b": b.column_wise(1, 2)}
BATCH = b.random_batch(TABLES, 6)


def two_modules(second=None):
    second = second or b.collection(TABLES, seed=1)
    first = b.collection(TABLES, pooled=False)
    return nn.ModuleDict({"first": first, "second": second, "dense": nn.Linear(2, 2)})


@pytest.fixture(scope="module")
def plan():
    return b.plan_for(two_modules(), PLACEMENTS)


def test_modules_are_swapped_in_place_and_keep_torchrecs_accessors(plan):
    model = two_modules().eval()
    oracles = {path: Oracle(model[path]) for path in ("first", "second")}
    assert shard(model, plan) is model
    for path, oracle in oracles.items():
        oracle.check(model[path](BATCH), BATCH)
    first, second = model["first"], model["second"]
    assert [config.name for config in second.embedding_bag_configs()] == ["a", "b"]
    assert (first.embedding_dim(), first.need_indices(), second.is_weighted()) == (16, False, False)
    assert first.embedding_names_by_table() == [["a"], ["b"]]
    assert (second.device.type, second.output_dtype(), second.training) == (
        "cpu",
        torch.float32,
        False,
    )


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (TABLES[:1], {}, "table 'b' is in the plan and not in the model"),
        ([*TABLES, b.Table("c")], {}, "table 'c' is in the model and not in the plan"),
        ([b.Table("a", dim=32), TABLES[1]], {}, "embedding_dim is 16 in the plan and 32 in"),
        ([TABLES[0], b.Table("b", 50)], {}, "'b': data_type is INT4 in the plan and INT8 in"),
        ([b.Table("a", pooling="MEAN"), TABLES[1]], {}, "pooling is SUM in the plan and MEAN in"),
        ([b.Table("a", features=("x",)), TABLES[1]], {}, r"is \['a'\] in the plan and \['x'\]"),
        (TABLES, {"weighted": True}, "is_weighted is False in the plan and True in"),
        (TABLES, {"output_dtype": torch.float16}, "output_dtype is FP32 in the plan and FP16 in"),
        (TABLES, {"pooled": False}, "kind is embedding_bag in the plan and embedding in"),
    ],
)
def test_a_mismatch_is_named_and_the_model_is_left_as_it_was(plan, tables, options, message):
    model = two_modules(b.collection(tables, **options))
    before = dict(model.named_modules())
    with pytest.raises(ShardplanError, match=f"(?s)module 'second'.*{message}"):
        shard(model, plan)
    assert dict(model.named_modules()) == before
    Oracle(model["first"]).check(model["first"](BATCH), BATCH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "split"}, "output: is 'gathered' or 'sharded', not 'split'"),
        ({"on_bad_id": "ignore"}, "on_bad_id: is 'raise', 'zero' or 'clamp', not 'ignore'"),
        ({"plan": "plan.json"}, "must be a Plan, not a str"),
        ({"model": "model"}, "must be a torch.nn.Module, not str"),
    ],
)
def test_bad_arguments_are_named(plan, options, message):
    with pytest.raises(ShardplanError, match=message):
        shard(**{"model": two_modules(), "plan": plan, **options})


def test_a_model_is_sharded_only_once(plan):
    with pytest.raises(ShardplanError, match="'first' is already sharded"):
        shard(shard(two_modules(), plan), plan)


def test_a_subclass_is_not_taken_for_its_base_class(plan):
    model = two_modules()
    model["second"].__class__ = type("Hashing", (type(model["second"]),), {"forward": hash})
    with pytest.raises(ShardplanError, match="'second' is a Hashing"):
        shard(model, plan)


def test_a_missing_gpu_is_an_error_and_emulation_has_cudas_row_layout():
    gpu = {**b.MIXED_TOPOLOGY["device_groups"][0], "devices": [100, 101]}
    topology = {"device_groups": [gpu, *b.TOPOLOGY["device_groups"]]}
    source = b.collection(TABLES)
    plan = b.plan_for(source, {"a": b.row_wise(("gpu", 1), 0), "b": b.table_wise(0)}, topology)
    with pytest.raises(ShardplanError, match=r"'gpu' runs on cuda:100, .* Pass emulate=True"):
        shard(source, plan)
    model = shard(source, plan, emulate=True)
    Oracle(source).check(model(BATCH), BATCH)
    rows = model.state_dict()
    assert rows["shards.a.gpu.1.0_0"].shape == (50, 32)
    assert rows["shards.a.host.0.50_0"].shape == (50, 20)


@pytest.mark.parametrize("build", [b.collection, b.float_collection])
def test_the_source_is_released_at_once_under_all_its_names(build):
    source = build(TABLES)
    model = nn.ModuleDict({"sparse": source, "again": nn.Sequential(source)})
    plan = b.plan_for(model, PLACEMENTS)
    is_float = build is b.float_collection
    weights = source.embedding_bags["a"].weight if is_float else source._emb_modules[0].weights_host
    held = [weakref.ref(source), weakref.ref(weights.untyped_storage())]
    del source, weights
    gc.disable()
    try:
        shard(model, plan)
        assert [reference() for reference in held] == [None, None]
        assert model["again"][0] is model["sparse"]
        shards = weakref.ref(next(iter(model.state_dict().values())).untyped_storage())
        model["sparse"](BATCH)
        assert shards() is not None
        del model
        assert shards() is None
    finally:
        gc.enable()


def test_shards_large_enough_for_huge_pages():
    tables = [b.Table("a", 40_000, 128)]
    source, batch = b.collection(tables), b.random_batch(tables, 200)
    plan = b.plan_for(source, {"a": b.row_wise(0, 1)})
    model = shard(source, plan)
    Oracle(source).check(model(batch), batch)
    sizes = [rows.untyped_storage().nbytes() for rows in model.state_dict().values()]
    assert sorted(sizes) == sorted(rank.weight_bytes for rank in plan.ranks if rank.weight_bytes)


def test_a_sharded_model_is_saved_and_sharded_again_by_another_plan(plan, tmp_path):
    model = two_modules()
    oracle = Oracle(model["second"])
    save_weights(shard(model, plan), tmp_path)
    other = two_modules(b.collection(TABLES, seed=99))
    placements = {"a": b.data_parallel(0, 1), "b": b.table_wise(3)}
    b.sharded(other, placements, weights=tmp_path)
    oracle.check(other["second"](BATCH), BATCH)


def test_the_sources_hooks_still_run(plan):
    model = two_modules()
    model["second"].register_forward_pre_hook(lambda module, args: BATCH)
    model["second"].register_forward_hook(lambda *call: -call[3].values(), with_kwargs=True)
    expected = model["second"](None)
    torch.testing.assert_close(shard(model, plan)["second"](None), expected)


def test_converting_the_model_leaves_the_shards_alone(plan):
    model = two_modules()
    oracle = Oracle(model["second"])
    shard(model, plan).half().to("meta")
    assert model["dense"].weight.is_meta
    oracle.check(model["second"](BATCH), BATCH)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_copying_is_refused(plan, duplicate):
    with pytest.raises(ShardplanError, match="cannot be copied or pickled"):
        duplicate(shard(two_modules(), plan))


def test_a_state_dict_loads_dense_weights_and_never_drops_tables_silently(plan):
    source_state = two_modules().state_dict()
    model = shard(two_modules(), plan)
    model.load_state_dict({**model.state_dict(), "dense.bias": torch.ones(2)})
    assert model["dense"].bias.tolist() == [1, 1]
    with pytest.raises(ShardplanError, match=r"cannot write 'first\..*update_rows"):
        model.load_state_dict(copy.deepcopy(model.state_dict()), strict=False)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"first\.embeddings'):
        model.load_state_dict(source_state)
    missing, unexpected = model.load_state_dict(source_state, strict=False)
    assert model["dense"].bias.equal(source_state["dense.bias"])
    assert (missing, unexpected) == ([], [key for key in source_state if "dense" not in key])
