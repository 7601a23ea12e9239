"""`target: torchrec` offers only what stock runs. tests/torch runs those plans on stock."""

import random

import pytest

from shardplan import InvalidRequestError, evaluate, make_plan
from tests.support.brute_force import BruteForce, check_against_brute_force
from tests.support.checker import check_plan
from tests.support.requests import (
    GB,
    TYPES,
    changed,
    columns,
    group,
    offers,
    only,
    placed,
    planned,
    refused,
    request,
    rows,
    sized,
    table,
    whole,
)

GROUPS = [group("gpu", 2), group("host", 2)]


def stock_request(seed, tables, gpus, cpus):
    rng = random.Random(seed)
    specs = [
        table(f"t{index}", int(10 ** rng.uniform(3, 7)), rng.choice([8, 16, 24]))
        | {"pooling_factors": rng.choice([1, 30, 900]), "pooling": rng.choice(["SUM", "MEAN"])}
        | {"access_cdf": rng.choice([None, [[100, 0.9]]])}
        for index in range(tables)
    ]
    total = sum(spec["num_embeddings"] * 32 for spec in specs)
    memory = [f"{int(total * rng.uniform(0.3, 1.5) / gpus) + 2**24}B" for _ in range(gpus)]
    groups = [group("gpu", gpus, memory), group("host", cpus, total + 2**24)]
    module = {"kind": rng.choice(["embedding_bag", "embedding_bag", "embedding"])}
    return request(specs, groups, module, batch_size=4, target="torchrec")


@pytest.mark.parametrize("seed", range(10))
def test_small_requests_get_the_best_that_stock_runs(seed):
    asked = stock_request(seed, tables=2, gpus=2, cpus=1 + seed % 2)
    check_against_brute_force(BruteForce(asked))


@pytest.mark.parametrize("seed", range(4))
def test_larger_requests_get_what_stock_runs_whatever_they_prefer(seed):
    asked = stock_request(seed, tables=10, gpus=6, cpus=2)
    check_plan(make_plan(asked))
    check_plan(make_plan(changed(asked, preferred_sharding_types=[TYPES[seed % 4]])))


def test_a_skipped_preference_names_torchrec():
    wish = {"preferred_sharding_types": ["data_parallel"], "target": "torchrec"}
    (skip,) = planned([table("t")], GROUPS, **wish).preferences.skipped
    assert "TorchRec" in skip.reason


@pytest.mark.parametrize(
    ("groups", "module", "spec", "path"),
    [
        ([group("host"), group("pool")], {}, {}, "topology.device_groups[1]"),
        ([group("gpu"), group("pool", remote=True)], {}, {}, "topology.device_groups[1].remote"),
        (
            [group("gpu", 4, local_world_size=2)],
            {},
            {},
            "topology.device_groups[0].local_world_size",
        ),
        ([group("gpu", 2, devices=[2, 3])], {}, {}, "topology.device_groups[0].devices"),
        (GROUPS, {"output": "sharded"}, {}, "model.modules[0].output"),
        (GROUPS, {}, {"data_type": "FP16"}, "model.modules[0].tables[0]"),
    ],
)
def test_what_stock_cannot_express_is_refused_by_name(groups, module, spec, path):
    planned([table("t", **spec)], groups, module)
    with pytest.raises(InvalidRequestError, match="TorchRec") as caught:
        planned([table("t", **spec)], groups, module, target="torchrec")
    assert [problem.path for problem in caught.value.problems] == [path]


@pytest.mark.parametrize(
    ("groups", "module", "spec"),
    [
        ([placed("data_parallel", "gpu", whole(), whole(rank=1))], {}, {}),
        ([placed("row_wise", "gpu", rows(0, 5), rows(5, 1000, 1))], {}, {"pooling": "MEAN"}),
        ([placed("row_wise", "gpu", rows(0, 5, 1), rows(5, 1000))], {}, {}),
        (
            [placed("row_wise", "gpu", rows(0, 5)), placed("row_wise", "host", rows(5, 1000))],
            {},
            {},
        ),
        ([placed("column_wise", "gpu", columns(0, 4), columns(4, 16, 1))], {}, {}),
        ([placed("column_wise", "host", columns(0, 8), columns(8, 16))], {"kind": "embedding"}, {}),
    ],
)
def test_evaluate_refuses_what_stock_would_get_wrong(groups, module, spec):
    ours = request([table("t", **spec)], GROUPS, module)
    evaluate(ours, groups)
    with pytest.raises(InvalidRequestError, match="TorchRec"):
        evaluate(changed(ours, target="torchrec"), groups)


def test_a_table_that_must_span_groups_is_offered_the_other_target():
    groups = [group("gpu", 2, "2GB"), group("host", 1, "4GB")]
    error = refused(request([sized("big", 7 * GB)], groups, target="torchrec"))
    assert error.proved
    assert any("target shardplan" in text for text in offers(error))


def test_a_demand_for_a_type_that_stock_lacks_names_both():
    asked = request([table("t")], GROUPS, target="torchrec", constraints=only("data_parallel"))
    error = refused(asked)
    assert error.constraints == ("*",)
    assert "TorchRec" in error.refusal.reason


def test_int2_with_an_fp32_output_stays_off_cuda():
    int2 = [table("t", data_type="INT2", pooling_factors=100)]
    on_gpu = [placed("table_wise", "gpu", whole())]
    mixed = planned(int2, GROUPS, target="torchrec")
    assert {each.device_group for each in mixed.groups} == {"host"}
    with pytest.raises(InvalidRequestError, match=r"'t' in module 'sparse'.*FP16 or BF16"):
        evaluate(mixed.request, on_gpu)
    error = refused(request(int2, GROUPS[:1], target="torchrec"))
    assert error.proved
    assert "INT2 rows with an FP32 output" in str(error)
    evaluate(request(int2, GROUPS), on_gpu)
    evaluate(request(int2, GROUPS, {"output_dtype": "FP16"}, target="torchrec"), on_gpu)
