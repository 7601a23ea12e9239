"""`reload` in one process."""

import gc
import random

import psutil
import pytest
import torch
from torch import nn

from shardplan import InvalidRequestError, ModelError, WeightsError
from shardplan_torch import counters, reload, save_weights, shard, update_rows
from tests.support.builders import (
    MIXED_TOPOLOGY,
    Table,
    collection,
    column_wise,
    float_collection,
    plan_for,
    random_batch,
    random_placements,
    random_tables,
    table_wise,
    weights_file,
)
from tests.support.oracle import Oracle, assert_identical
from tests.support.publishing import publish
from tests.support.remote_models import LOCAL, TABLES, busy, check, load, local_plan, update


def addresses(model):
    return {key: rows.data_ptr() for key, rows in model.state_dict().items()}


@pytest.mark.parametrize("seed", range(8))
def test_any_plan_follows_any_other_and_updated_rows_stay(seed):
    rng, pooled = random.Random(seed), seed % 2 == 0
    tables = random_tables(rng, pooled)
    source = collection(tables, pooled)
    plans = [
        plan_for(source, random_placements(rng, tables, MIXED_TOPOLOGY), MIXED_TOPOLOGY)
        for _ in range(4)
    ]
    options = {"emulate": True, "output": "sharded" if seed % 4 > 1 else "gathered"}
    model, updates = shard(source, plans[0], **options), []
    for plan in plans[1:] + plans[-1:]:
        table = rng.choice(tables)
        updates.append((table.name, rng.choices(range(table.rows), k=5), torch.rand(5, table.dim)))
        update_rows(model, *updates[-1])
        reload(model, plan)
        expected = shard(source, plan, **options)
        for each in updates:
            update_rows(expected, *each)
        batch = random_batch(tables, 60, seed)
        assert_identical(model(batch), expected(batch))


@pytest.mark.parametrize("how", ["own rows", "folder", "folder again", "following"])
def test_shards_that_stay_are_not_copied(folder, oracle, how):
    own = how == "own rows"
    model = shard(collection(TABLES), local_plan()) if own else load(folder, follow=how[-1] == "g")
    before = addresses(model)
    reload(model, local_plan(whole=column_wise(0, 3)), folder if how == "folder again" else None)
    stayed = {key: at for key, at in addresses(model).items() if ".rows." in key or ".col" in key}
    assert len(stayed) == 5
    assert stayed.items() <= before.items()
    check(model, oracle, size=200)


def test_the_memory_of_shards_that_left_is_given_back():
    tables = [Table(name, 100_000, 128, "FP32") for name in "ab"]
    source = float_collection(tables)
    plans = [
        plan_for(source, {"a": table_wise(0), "b": b}) for b in (table_wise(0), column_wise(1, 2))
    ]
    model = shard(source, plans[0])
    gc.collect()
    before = psutil.Process().memory_info().rss
    reload(model, plans[1])
    assert psutil.Process().memory_info().rss - before < 100_000 * 512 / 3


def test_lookups_see_the_old_weights_or_the_new(folder, tmp_path):
    save_weights(collection(TABLES, seed=1), other := tmp_path / "other")
    model, batch, seen = load(folder), random_batch(TABLES, 20), []
    either = [load(weights)(batch).values() for weights in (folder, other)]

    def look_up():
        found = model(batch).values()
        seen.append([found.equal(each) for each in either].index(True))

    with busy(look_up, threads=2):
        for step in range(12):
            reload(model, local_plan(whole=table_wise(step % 3)), (other, folder)[step % 2])
    assert set(seen) == {0, 1}
    assert counters(model)["errors"] == 0


def test_weights_bring_what_was_published_and_undo_updates(folder, oracle):
    model = load(folder)
    publish(folder, oracle, "rows", [1, 60])
    reload(model, weights=folder)
    check(model, oracle, size=200)
    update_rows(model, "whole", range(100), torch.ones(100, 16))
    reload(model, weights=folder)
    check(model, oracle, size=200)
    assert counters(model)["version"] == 1
    reload(model, weights=float_collection(TABLES, seed=2).state_dict())
    check(model, Oracle(collection(TABLES, seed=2)))


def test_a_plan_may_change_types_while_a_float_checkpoint_has_the_rows(folder, oracle):
    model, source = load(folder), float_collection(TABLES)
    smaller, batch = plan_for(source, LOCAL, data_type="INT4"), random_batch(TABLES, 30)
    reload(model, smaller)
    assert_identical(model(batch), shard(source, smaller)(batch))
    assert {config.data_type.name for config in model.embedding_bag_configs()} == {"INT4"}
    update(model, oracle, "rows", [1])
    with pytest.raises(
        InvalidRequestError, match=r"weights: is needed.*is INT4 and the plan has FP32"
    ):
        reload(model, local_plan())


@pytest.mark.parametrize("output", ["gathered", "sharded"])
@pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])
def test_a_compiled_model_goes_on(tmp_path, pooled, output):
    torch._dynamo.reset()
    old, new = (collection(TABLES, pooled, seed=seed) for seed in (0, 1))
    save_weights(new, tmp_path)
    model, batch = shard(old, plan_for(old, LOCAL), output=output), random_batch(TABLES, 5)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(batch)
    plan = plan_for(old, LOCAL | {"whole": column_wise(0, 3)})
    reload(model, plan, tmp_path)
    with torch.compiler.set_stance("fail_on_recompile" if output == "gathered" else "default"):
        assert_identical(compiled(batch), shard(new, plan, output=output)(batch))


def test_after_an_error_the_old_goes_on(folder, oracle, tmp_path):
    model = load(folder, follow=True)
    save_weights(collection(TABLES, seed=1), damaged := tmp_path / "damaged")
    file = weights_file(damaged)
    file.write_bytes(file.read_bytes()[:-99] + bytes(9) + file.read_bytes()[-90:])
    halves = collection(TABLES, output_dtype=torch.float16)
    nested = nn.ModuleDict({"m": collection(TABLES)})
    for arguments, error, message in [
        ({"weights": damaged}, WeightsError, "fails its checksum"),
        ({"weights": tmp_path / "nowhere"}, WeightsError, "cannot open"),
        ({"plan": "plan.json"}, InvalidRequestError, "must be a Plan"),
        ({"plan": plan_for(collection(TABLES[:3]), LOCAL)}, ModelError, "'copies' is in the model"),
        ({"plan": plan_for(nested, LOCAL)}, ModelError, r"has the modules \['m'\]"),
        ({"plan": plan_for(halves, LOCAL)}, ModelError, "FP32 on cpu, .* would give FP16"),
        ({"connect": []}, InvalidRequestError, "connect: is a list of workers"),
    ]:
        with pytest.raises(error, match=message):
            reload(model, **arguments)
        check(model, oracle)
    publish(folder, oracle, "rows", [1])
    reload(model, weights=folder)
    assert counters(model)["version"] == 1
    with pytest.raises(ModelError, match="no sharded module"):
        reload(nested)
