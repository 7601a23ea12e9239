import json
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from shardplan import ShardplanError
from shardplan_torch import counters, shard, update_rows
from tests.support import builders
from tests.support.builders import collection, make_batch, plan_for, random_batch
from tests.support.oracle import Oracle, assert_identical, tensors
from tests.support.sharded_models import PLACEMENTS, TABLES, dlrm, dlrm_inputs, sharded_collection


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def compiled(model, backend="aot_eager", **options):
    return torch.compile(model, fullgraph=True, backend=backend, **options)


def test_a_dlrm_compiles_whole_on_inductor_with_a_dynamic_batch():
    model = dlrm()
    model = shard(model, plan_for(model, PLACEMENTS))
    backend = CompileCounterWithBackend("inductor")
    fast = compiled(model, backend, dynamic=True)
    with torch.no_grad():
        for size in (8, 2, 3, 21, 55, 200):
            inputs = dlrm_inputs(size)
            torch.testing.assert_close(fast(*inputs), model(*inputs))
    assert backend.frame_count == 1


@pytest.mark.parametrize("output", ["gathered", "sharded"])
@pytest.mark.parametrize("pooled", [True, False])
def test_one_graph_gives_the_eager_answer_for_every_batch(pooled, output):
    module = sharded_collection(pooled, output=output)
    backend = CompileCounterWithBackend("aot_eager")
    fast = compiled(module, backend, dynamic=True)
    for size in (8, 1, 2, 5, 33):
        batch = random_batch(TABLES, size, seed=size)
        assert_identical(fast(batch), module(batch))
    assert backend.frame_count <= 2  # torch gives a batch of one a graph of its own
    assert_identical(fast(empty := random_batch(TABLES, 0)), module(empty))


@pytest.mark.parametrize("seed", range(6))
def test_the_lookup_op_passes_opcheck_under_random_plans(seed):
    rng, pooled = random.Random(seed), seed % 2 == 0
    tables = builders.random_tables(rng, pooled)
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    flags = {"weighted": pooled and rng.random() < 0.5, "need_indices": rng.random() < 0.5}
    source = collection(tables, pooled, output_dtype=dtype, **flags)
    topology = builders.MIXED_TOPOLOGY
    plan = plan_for(source, builders.random_placements(rng, tables, topology), topology)
    module = shard(source, plan, emulate=True, output="sharded" if seed % 3 else "gathered")
    batch = random_batch(tables, 5, seed, dtype=rng.choice([torch.int32, torch.int64]))
    arguments = (
        module.traced.handle,
        json.dumps(batch.keys()),
        batch.values(),
        batch.lengths(),
        batch.weights(),
        module.traced.forms,
        "",
    )
    results = torch.library.opcheck(torch.ops.shardplan.lookup.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_keys_are_matched_by_name_and_offsets_serve_for_lengths():
    source = collection(TABLES, weighted=True)
    oracle, fast = Oracle(source), compiled(shard(source, plan_for(source, PLACEMENTS)))
    for seed in range(3):
        batch = random_batch(TABLES, 4, seed, shuffle=True, extra_keys=["unused"])
        oracle.check(fast(batch), batch)
    with_offsets = type(batch)(batch.keys(), batch.values(), batch.weights(), None, batch.offsets())
    oracle.check(fast(with_offsets), batch)


def test_models_of_one_form_share_a_graph_and_keep_their_own_tables():
    backend, batch = CompileCounterWithBackend("aot_eager"), random_batch(TABLES, 4)
    for seed in range(10):
        module = sharded_collection(seed=seed)
        assert_identical(compiled(module, backend)(batch), module(batch))
    assert backend.frame_count == 1


def test_a_compiled_model_sees_updates_and_bad_ids():
    keys = [table.name for table in TABLES]
    good, bad = (make_batch({key: [[3], [id_]] for key in keys}) for id_ in (4, 100))
    fast = compiled(sharded_collection())
    fast(good)
    update_rows(fast, "rows", [4], torch.full((1, 16), 0.5))
    assert torch.equal(fast(good)["rows"][1], torch.full((16,), 0.5))
    with pytest.raises(ShardplanError, match="feature 'whole' has id 100"):
        fast(bad)
    with pytest.raises(ShardplanError, match="no feature 'whole'"):
        fast(make_batch({key: [[3], [4]] for key in keys[1:]}))
    lenient, before = compiled(sharded_collection(on_bad_id="zero")), counters()["bad_ids"]
    assert not lenient(bad).values()[1].any()
    assert counters()["bad_ids"] == before + len(keys)


def test_an_eager_call_dispatches_no_op():
    module = sharded_collection(output="sharded")
    with torch.profiler.profile() as profile:
        tensors(module(random_batch(TABLES, 4)))
    names = {event.name for event in profile.events()}
    assert "aten::empty" in names
    assert not any(name.startswith("shardplan::") for name in names)
