"""Managed collision, against TorchRec's own modules in eval mode."""

from functools import partial

import pytest
import torch
from torch import nn

from shardplan import BatchError, ModelError, WeightsError
from shardplan_torch import describe, shard, update_rows
from tests.support.builders import MIXED_TOPOLOGY, make_batch, plan_for, row_wise, sharded
from tests.support.sharded_models import PLACEMENTS
from tests.support.step_models import (
    KEYS,
    RAW_IDS,
    assert_same,
    known_ids,
    managed_collision,
    mch,
    mpzch,
    raw_batch,
    variable,
)

# isort: split
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.mc_modules import MCHManagedCollisionModule

REMAPS = {
    "mch": mch,
    "mch with a hash": partial(mch, input_hash_size=2**40, input_hash_func=lambda x, n: x * 3 % n),
    "mpzch": mpzch,
    "mpzch of uneven buckets": partial(mpzch, output_segments=[0, 10, 40, 70, 100]),
    "mpzch within buckets": partial(mpzch, inference_dispatch_div_train_world_size=True),
    "mpzch in blocks": partial(
        mpzch, input_hash_size=2**62, inference_dispatch_div_train_world_size=True
    ),
    "mpzch with reserved rows": partial(mpzch, opt_in_prob=50, percent_reserved_slots=20),
}


def one_bag(ids):
    return make_batch({key: [ids] for key in KEYS})


@pytest.mark.parametrize("quantized", [False, True], ids=["float", "quantized"])
@pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])
@pytest.mark.parametrize("remap", REMAPS.values(), ids=REMAPS)
def test_raw_ids_are_answered_as_the_source_does(remap, pooled, quantized):
    source = managed_collision(remap, pooled, quantized=quantized, need_indices=True)
    module = sharded(source, PLACEMENTS)
    for size in (1, 40):
        assert_same(module(raw_batch(size)), source(raw_batch(size)))
    assert len(module(raw_batch(40))[1].values().unique()) > 40
    assert module(raw_batch(0))[1].values().numel() == 0


@pytest.mark.parametrize("output", ["gathered", "sharded"])
@pytest.mark.parametrize("remap", [mch, mpzch])
def test_weights_and_variable_batches_pass_through_on_any_device(remap, output):
    source = managed_collision(remap, weighted=True)
    plan = plan_for(source, PLACEMENTS | {"rows": row_wise(("gpu", 1), 0)}, MIXED_TOPOLOGY)
    module = shard(source, plan, emulate=True, output=output)
    assert_same(module(raw_batch(9)), source(raw_batch(9)))
    # TorchRec's module loses the inverse indices if it has to reorder the keys itself.
    batch = variable(raw_batch(5), 12)
    ordered = batch.permute([*range(7, 0, -1)])
    ordered._inverse_indices = batch.inverse_indices()
    assert_same(module(batch), managed_collision(remap, weighted=True)(ordered))


def test_the_remapped_batch_is_given_only_if_the_source_gives_it():
    source = managed_collision(returns=False)
    assert_same(sharded(source, PLACEMENTS)(raw_batch(3)), (source(raw_batch(3))[0], None))


def test_each_batch_may_have_its_own_order_of_keys():
    source = managed_collision()
    module, batch = sharded(source, PLACEMENTS), raw_batch(7)
    assert_same(module(batch), source(batch))
    assert_same(module(batch.permute([3, 1, 2, 7, 6, 5, 4])), source(batch))


def test_a_source_in_training_mode_is_served_as_in_eval_mode_and_left_alone():
    source = managed_collision().train()
    module = sharded(source, PLACEMENTS)
    for _ in range(2):
        assert_same(module(raw_batch(30)), managed_collision()(raw_batch(30)))
    source(raw_batch(30))  # it goes on learning, and the sharded module does not
    assert_same(module(raw_batch(30)), managed_collision()(raw_batch(30)))


def test_mpzch_with_an_eviction_policy_is_served_without_resetting_it():
    policy = {
        "eviction_policy_name": HashZchEvictionPolicyName.SINGLE_TTL_EVICTION,
        "eviction_config": HashZchEvictionConfig(features=[], single_ttl=1),
    }
    source, expected = managed_collision(partial(mpzch, **policy)), managed_collision(mpzch)
    assert_same(sharded(source, PLACEMENTS)(raw_batch(9)), expected(raw_batch(9)))


@pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])
def test_without_a_fallback_an_unknown_id_leaves_its_bag(pooled):
    source = managed_collision(partial(mpzch, disable_fallback=True), pooled)
    module = sharded(source, PLACEMENTS)
    singles = make_batch({key: [[raw] for raw in RAW_IDS] for key in KEYS})
    rows = source(singles)[1]
    assert 0 < len(rows.values()) < len(singles.values())
    assert_same(module(singles), source(singles))
    # TorchRec's unsharded module takes only bags of one id.
    together = module(one_bag(RAW_IDS))[1]
    assert together.values().equal(rows.values())
    assert together.lengths().tolist() == rows.length_per_key()


@pytest.mark.parametrize("remap", [mch, mpzch])
def test_ids_of_any_sign_and_width(remap):
    source = managed_collision(remap)
    module = sharded(source, PLACEMENTS)
    extremes = one_bag([-(2**63), -1, 0, 2**63 - 1])
    assert_same(module(extremes), source(extremes))
    narrow = make_batch({key: [[-5, 7]] for key in KEYS}, dtype=torch.int32)
    assert_same(module(narrow), source(one_bag([-5, 7])))


def test_an_id_beyond_the_input_hash_size_is_a_bad_id():
    source = managed_collision(partial(mpzch, input_hash_size=1000))
    with pytest.raises(
        BatchError, match="'whole' has id 1000, which is outside the input_hash_size"
    ):
        sharded(source, PLACEMENTS)(one_bag([5, 1000]))
    lenient = sharded(source, PLACEMENTS, on_bad_id="zero")
    assert lenient(one_bag([-1, 5, 1000]))[0]["whole"].equal(source(one_bag([5]))[0]["whole"])


def test_updates_take_rows_and_not_raw_ids():
    module = sharded(managed_collision(), PLACEMENTS)
    batch = one_bag(known_ids(0)[:1].tolist())
    update_rows(module, "whole", module(batch)[1]["whole"].values(), torch.ones(1, 16))
    assert module(batch)[0]["whole"].eq(1).all()


@pytest.mark.parametrize(("remap", "per_row", "map_bytes"), [(mch, 16, 134 * 16), (mpzch, 8, 0)])
def test_the_plan_counts_the_state_that_is_held(remap, per_row, map_bytes):
    source = managed_collision(remap)
    module, (spec,) = sharded(source, PLACEMENTS), describe(source).modules
    by_row = [tensor for tensor in module.steps.state.values() if len(tensor) == 100]
    assert sum(tensor.nbytes for tensor in by_row) == 600 * per_row
    assert spec.state_bytes == 600 * per_row + 6 * map_bytes
    assert describe(module).modules[0].state_bytes == spec.state_bytes
    with torch.device("meta"):
        assert describe(managed_collision(remap)) == describe(source)
    with pytest.warns(RuntimeWarning, match=f"state_bytes: {spec.state_bytes}B"):
        shard(source, plan_for(source._embedding_module, PLACEMENTS))


def test_samples_are_measured_in_rows():
    unknown = make_batch({key: [[2**50 + n, 2**51] for n in range(2000)] for key in KEYS})
    source = managed_collision()
    for model in (source, sharded(source, PLACEMENTS)):
        table = describe(model, unknown).modules[0].tables[0]
        assert table.pooling_factors == 2
        assert dict(table.access_cdf)[99] < 0.02  # they all read the last row
    with torch.device("meta"):
        empty = managed_collision()
    table = describe(empty, unknown).modules[0].tables[0]
    assert (table.pooling_factors, table.access_cdf) == (2, None)


def test_state_on_the_meta_device_is_named():
    empty = managed_collision()
    empty._managed_collision_collection.to("meta")
    with pytest.raises(WeightsError, match=r"'whole\._mch_sorted_raw_ids' .* on the meta device"):
        sharded(empty, PLACEMENTS)


class Salted(MCHManagedCollisionModule):
    pass


def remaps(source):
    return source._managed_collision_collection._managed_collision_modules


def share_a_feature(source):
    source._embedding_module.embedding_bag_configs()[0].feature_names.append("rows")


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda m: setattr(remaps(m)["rows"], "__class__", Salted), "table 'rows' is a Salted"),
        (lambda m: remaps(m)["rows"].register_forward_hook(print), "'rows' has a forward hook"),
        (
            lambda m: m._embedding_module.register_forward_hook(print),
            "inside it has a forward hook",
        ),
        (lambda m: remaps(m).update({"whole": remaps(m).pop("whole")}), "in the same order"),
        (lambda m: remaps(m).update({"rows": mch(0, output_global_offset=5)}), "one rank's part"),
        (
            lambda m: remaps(m).update({"rows": mpzch(0, no_bag=True, disable_fallback=True)}),
            "no_bag=True",
        ),
        (share_a_feature, "several tables read feature 'rows'"),
    ],
)
def test_what_would_be_answered_otherwise_is_refused(alter, message):
    model = nn.ModuleDict({"sparse": managed_collision()})
    plan = plan_for(model, PLACEMENTS)
    alter(model["sparse"])
    with pytest.raises(ModelError, match=f"module 'sparse' cannot be sharded: .*{message}"):
        shard(model, plan)


def test_the_collection_inside_cannot_be_planned_without_its_step():
    with pytest.raises(ModelError, match=r"is a part of 'sparse'.*Name 'sparse' instead"):
        describe(nn.ModuleDict({"sparse": managed_collision()}), paths="sparse._embedding_module")
