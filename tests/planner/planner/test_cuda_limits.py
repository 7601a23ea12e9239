"""CUDA kernels count a table's rows, and a call's output, in 32 bits."""

import random

import pytest

from shardplan import InvalidRequestError, NoPlanError, evaluate, make_plan
from tests.support.checker import check_plan
from tests.support.pictures import drawn
from tests.support.requests import (
    TYPES,
    changed,
    check_refusal,
    group,
    offers,
    only,
    placed,
    planned,
    refused,
    request,
    rows,
    shard,
    table,
    where,
    whole,
)

LIMIT = 2**31
LONG = table("t", 3 * 10**9, pooling_factors=50)
SEQUENCES = {"kind": "embedding"}


def gpus(count):
    return group("gpu", count, "1TiB")


def history(name, elements, dim=128):
    """A sequence table whose longest output has this many elements, at the default batch size."""
    return table(name, dim=dim, max_pooling_factors=elements / dim / 256)


def test_a_long_table_is_cut_by_rows_or_goes_to_a_cpu():
    cut = planned([LONG], [gpus(2)])
    assert where(cut, "t")[0] == "row_wise"
    assert "2^31" in drawn(cut, table="t")
    for constraints in (only("table_wise"), only("column_wise"), {"t": {"colocate": "x"}}):
        plan = planned([LONG], [gpus(2), group("host", 1, "1TiB")], constraints=constraints)
        assert {name for name, *_ in where(plan, "t")[1]} == {"host"}


@pytest.mark.parametrize(("count", "length"), [(1, LIMIT), (2, 2 * LIMIT - 1)])
def test_with_too_few_gpus_for_its_rows_there_is_no_plan(count, length):
    planned([table("t", length - 1)], [gpus(count)])
    error = refused(request([table("t", length)], [gpus(count)]))
    assert error.proved
    assert "fewer than 2^31 rows" in str(error)
    assert "'t' in module 'sparse'" in str(error)
    assert "1 more rank in 'gpu'" in offers(error)


def test_a_cpu_that_is_too_small_for_the_other_rows_does_not_hide_the_cause():
    assert "fewer than 2^31 rows" in str(refused(request([LONG], [gpus(1), group("host")])))


@pytest.mark.parametrize(
    ("sharding_type", "shards"),
    [
        ("table_wise", [rows(0, 3 * 10**9)]),
        ("data_parallel", [rows(0, 3 * 10**9, rank) for rank in range(2)]),
        ("column_wise", [shard("t", r, [0, 8 * r], [3 * 10**9, 8]) for r in range(2)]),
        ("row_wise", [rows(0, LIMIT), rows(LIMIT, 3 * 10**9, 1)]),
        ("row_wise", [rows(0, 10**9), rows(10**9, 3 * 10**9)]),
    ],
)
def test_evaluate_refuses_too_many_rows_on_a_gpu_only(sharding_type, shards):
    asked = request([LONG], [gpus(2), group("host", 2, "1TiB")])
    evaluate(asked, [placed(sharding_type, "host", *shards)])
    with pytest.raises(InvalidRequestError, match=r"2\^31 rows.*'t' in module 'sparse'.*row_wise"):
        evaluate(asked, [placed(sharding_type, "gpu", *shards)])


def test_evaluate_adds_up_the_outputs_of_one_call():
    def priced(name, other, rank=0):
        asked = request(
            [history("t", LIMIT / 2), other], [gpus(2), group("host", 1, "1TiB")], SEQUENCES
        )
        shards = whole("t", sizes=[1000, 128]), whole("u", rank, [1000, other["embedding_dim"]])
        return evaluate(asked, [placed("table_wise", name, *shards)])

    priced("gpu", history("u", LIMIT / 2 - 128))
    priced("gpu", history("u", LIMIT / 2), rank=1)
    priced("gpu", history("u", LIMIT / 2, dim=64))
    priced("host", history("u", LIMIT / 2))
    with pytest.raises(
        InvalidRequestError, match=r"not 2,147,483,648 for 't' and 1 more in module"
    ):
        priced("gpu", history("u", LIMIT / 2))


def test_tables_whose_outputs_are_too_large_together_go_to_other_ranks():
    tables = [history(f"t{index}", 0.4 * LIMIT) for index in range(20)]
    plan = planned(tables, [gpus(10)], SEQUENCES, constraints=only("table_wise"))
    assert all(rank.weight_bytes for rank in plan.ranks)
    error = refused(request(tables, [gpus(9)], SEQUENCES, constraints=only("table_wise")))
    assert "fewer than 2^31 elements" in str(error)
    assert {"a batch_size of 128", "1 more rank in 'gpu'"} <= set(offers(error))


@pytest.mark.parametrize("sharding_type", ["column_wise", "data_parallel"])
def test_one_output_that_is_too_large_is_cut(sharding_type):
    constraints = only("table_wise", "row_wise", sharding_type)
    plan = planned([history("t", 2.5 * LIMIT)], [gpus(4)], SEQUENCES, constraints=constraints)
    assert where(plan, "t")[0] == sharding_type
    error = refused(changed(plan.request, constraints=only("table_wise", "row_wise")))
    assert error.proved
    assert "fewer than 2^31 elements" in str(error)


def test_sequences_too_large_for_all_gpus_together_are_cut_into_different_widths():
    tables = [table(name, dim=512, pooling_factors=2 * LIMIT / 512 / 256) for name in "tu"]
    plan = planned(tables, [gpus(2), group("host", 1, "1TiB")], SEQUENCES)
    assert {shards.device_group for shards in plan.groups} == {"gpu"}
    assert plan.latency_us < 1.1 * plan.lower_bound_us


def test_bags_count_too():
    tables = [table(f"t{index}", dim=1024) for index in range(4)]
    plan = planned(tables, [gpus(4)], batch_size=2**20, constraints=only("table_wise"))
    assert all(rank.weight_bytes for rank in plan.ranks)


def test_a_replan_leaves_a_placement_that_has_outgrown_a_limit():
    before = planned(
        [history(n, 2**20) for n in "tu"], [gpus(2)], SEQUENCES, constraints={"*": {"ranks": [0]}}
    )
    for grown in (history("u", 0.6 * LIMIT), table("u", 3 * 10**9, 128)):
        planned([history("t", 0.6 * LIMIT), grown], [gpus(2)], SEQUENCES, previous=before)


@pytest.mark.parametrize("seed", range(12))
def test_no_request_near_the_limits_gets_a_plan_beyond_them(seed):
    rng = random.Random(seed)
    tables = [
        history(f"t{index}", LIMIT * 10 ** rng.uniform(-1.5, 0.2), rng.choice([16, 32]))
        | {
            "num_embeddings": int(10 ** rng.uniform(8, 9.8)),
            "pooling_factors": rng.choice([1, 999]),
        }
        for index in range(rng.randint(2, 9))
    ]
    groups = [group("gpu", rng.randint(3, 9), "400GiB"), group("host", 1, "100GiB")]
    preferred = rng.sample(TYPES, rng.randint(0, 1))
    asked = request(tables, groups, SEQUENCES, preferred_sharding_types=preferred)
    try:
        check_plan(make_plan(asked), searched=False)
    except NoPlanError as error:
        check_refusal(asked, error)
