"""Batches in which each key has its own number of bags, against TorchRec's float collections."""

import random

import pytest
import torch

from shardplan import BatchError
from shardplan_torch import counters, describe, shard
from tests.support.builders import (
    MIXED_TOPOLOGY,
    Table,
    float_collection,
    plan_for,
    random_batch,
    random_placements,
    random_tables,
    sharded,
    table_wise,
)
from tests.support.step_models import assert_same, variable

# isort: split
from torchrec import KeyedJaggedTensor

TABLES = [Table("user"), Table("item")]
WHOLE = {"user": table_wise(0), "item": table_wise(1)}


def candidates(values=(7, 8, 1, 2, 3), lengths=(2, 1, 1, 1), strides=(1, 3), **changes):
    """One user and three items."""
    fields = {"keys": ["user", "item"], "inverse": [[0, 0, 0], [0, 1, 2]]} | changes
    return KeyedJaggedTensor(
        ["user", "item"],
        torch.tensor(values),
        lengths=torch.tensor(lengths),
        stride_per_key_per_rank=strides and [[stride] for stride in strides],
        inverse_indices=fields["inverse"] and (fields["keys"], torch.tensor(fields["inverse"])),
    )


@pytest.mark.parametrize("seed", range(24))
def test_any_placement_answers_as_the_source_does(seed):
    rng = random.Random(seed)
    pooled, output = seed % 3 > 0, rng.choice(["gathered", "sharded"])
    tables = [table._replace(data_type="FP32") for table in random_tables(rng, pooled)]
    weighted = pooled and all(table.pooling == "SUM" for table in tables)
    source = float_collection(tables, pooled, weighted=weighted, need_indices=True)
    plan = plan_for(source, random_placements(rng, tables, MIXED_TOPOLOGY), MIXED_TOPOLOGY)
    module = shard(source, plan, emulate=True, output=output)
    for bags, samples in ((1, 1), (4, 13), (9, 2), (3, 3), (2, 2)):
        batch = variable(random_batch(tables, bags, seed, extra_keys=["x"], shuffle=True), samples)
        assert_same(module(batch), source(batch))


def test_a_users_ids_are_looked_up_once_for_all_candidates():
    module = sharded(float_collection(TABLES), WHOLE, on_bad_id="zero")
    before = counters()["bad_ids"]
    assert module(candidates(values=(-1, 8, 1, 2, 3))).values().shape == (3, 32)
    assert counters()["bad_ids"] == before + 1


@pytest.mark.parametrize(
    "batch",
    [
        candidates(keys=["item", "other", "user"], inverse=[[2, 0], [9, 9], [0, 0]]),
        candidates(lengths=(1, 1, 2, 1), strides=None, inverse=[[1, 1, 0], [0, 1, 1]]),
        candidates(lengths=(1, 1, 2, 1), strides=(2, 2), inverse=None),
    ],
    ids=["its own order of keys", "no strides", "equal strides and no indices"],
)
def test_other_spellings(batch):
    source = float_collection(TABLES)
    assert_same(sharded(source, WHOLE)(batch), source(batch))


def test_no_candidates():
    batch = candidates(values=(7, 8), lengths=(2,), strides=(1, 0), inverse=[[], []])
    assert sharded(float_collection(TABLES), WHOLE)(batch).values().shape == (0, 32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inverse": None}, r"\{'user': 1, 'item': 3\}, so the batch needs inverse_indices"),
        ({"inverse": [[0, 1], [0, 1]]}, "'user' has 1 bags, and the inverse index 1"),
        ({"inverse": [[0], [-1]]}, "'item' has 3 bags, and the inverse index -1"),
        ({"inverse": [[0.5], [0.5]]}, "inverse_indices must be int32 or int64"),
        ({"inverse": [0, 0]}, r"2 keys, and shape \[2\]"),
        ({"keys": ["user", "itme"]}, "inverse_indices have no feature 'item'"),
        ({"strides": (1, 2)}, "4 lengths for 2 keys, and strides"),
        ({"strides": (5, -1)}, "4 lengths for 2 keys, and strides"),
        ({"lengths": (2, 1, 1, 2)}, "add up to 6, but it has 5 ids"),
        ({"lengths": (4, -1, 1, 1)}, "a bag of length -1"),
        ({"values": (7, 8, 1, 2, 100)}, "feature 'item' has id 100"),
    ],
)
def test_a_malformed_batch_is_named(changes, message):
    with pytest.raises(BatchError, match=message):
        sharded(float_collection(TABLES), WHOLE)(candidates(**changes))


def test_samples_count_a_users_ids_once():
    user, item = describe(float_collection(TABLES), candidates()).modules[0].tables
    assert (user.pooling_factors, item.pooling_factors) == (pytest.approx(2 / 3, 1e-3), 1)
