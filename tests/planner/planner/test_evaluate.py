"""`evaluate`: what it takes, what it refuses, and how the cost model prices a placement."""

import pytest

from shardplan import InvalidRequestError, evaluate, make_plan
from tests.support.checker import check_plan
from tests.support.requests import (
    TYPES,
    changed,
    columns,
    group,
    only,
    placed,
    request,
    rows,
    table,
    whole,
)

GROUPS = [group("gpu", 2), group("host", 2)]


def priced(*groups, spec=None, topology=GROUPS, module=None, **more):
    plan = evaluate(request([table("t") | (spec or {})], topology, module, **more), list(groups))
    check_plan(plan, searched=False)
    return plan


def on(name, *shards):
    return placed("table_wise", name, *(shards or [whole()]))


@pytest.mark.parametrize(
    ("data_type", "dim", "on_cpu", "on_cuda"),
    [
        ("INT8", 128, 132_096, 144_000),
        ("INT4", 128, 68_096, 80_000),
        ("INT2", 16, 8_064, 16_000),
        ("FP16", 6, 12_032, 16_000),
        ("FP32", 5, 20_096, 32_000),
    ],
)
def test_bytes_are_fbgemms(data_type, dim, on_cpu, on_cuda):
    spec = {"data_type": data_type, "embedding_dim": dim}
    for name, size in (("host", on_cpu), ("gpu", on_cuda)):
        plan = priced(on(name, whole(sizes=[1000, dim])), spec=spec)
        assert plan.groups[0].shards[0].bytes == size


def test_each_column_wise_shard_pays_for_a_scale_and_bias():
    plan = priced(placed("column_wise", "host", columns(0, 4), columns(4, 16)))
    assert [s.bytes for s in plan.groups[0].shards] == [8_064, 16_000]


def test_buffers_hold_the_longest_sequences():
    def buffer_bytes(**spec):
        plan = priced(on("gpu", whole(rank=1)), spec=spec, module={"kind": "embedding"})
        return plan.ranks[1].buffer_bytes

    more = buffer_bytes(pooling_factors=10, max_pooling_factors=2000)
    assert more - buffer_bytes(pooling_factors=10) == 256 * 1990 * (8 + 16 * 4)


@pytest.mark.parametrize("sharding_type", TYPES)
def test_one_shard_of_any_type_is_taken(sharding_type):
    plan = priced(placed(sharding_type, "host", whole()))
    assert plan.groups[0].sharding_type == sharding_type
    assert plan.latency_us == priced(on("host")).latency_us


@pytest.mark.parametrize("sharding_type", TYPES)
def test_the_bound_holds_for_one_shard_of_a_demanded_type(sharding_type):
    one = priced(
        placed(sharding_type, "gpu", whole()), topology=GROUPS[:1], constraints=only(sharding_type)
    )
    assert make_plan(one.request).lower_bound_us == pytest.approx(one.lower_bound_us)
    assert 0.9 * one.latency_us < one.lower_bound_us <= one.latency_us


def test_without_a_bound_nothing_is_searched(monkeypatch):
    full = priced(on("host"), spec={"pooling_factors": 7})
    monkeypatch.setattr("shardplan._planner.planner._best", None)
    quick = evaluate(full.request, full.groups, bound=False)
    assert (quick.groups, quick.ranks, quick.latency_us) == (
        full.groups,
        full.ranks,
        full.latency_us,
    )
    assert 0 < quick.lower_bound_us < full.lower_bound_us
    moved = evaluate(changed(full.request, previous=full), [on("gpu")], bound=False)
    assert moved.replan.moved_bytes == moved.groups[0].shards[0].bytes


def test_a_rank_may_hold_several_ranges_and_empty_ones_are_dropped():
    shards = rows(0, 10), rows(10, 10, 1), rows(10, 20, 1), rows(20, 1000)
    plan = priced(placed("row_wise", "host", *shards))
    assert [(s.rank, s.sizes[0]) for s in plan.groups[0].shards] == [(0, 10), (1, 10), (0, 980)]


def test_a_module_may_be_left_out_where_the_name_is_enough():
    bare = {key: value for key, value in whole().items() if key != "module"}
    assert priced(on("gpu", bare)).id == priced(on("gpu")).id


def test_a_poor_placement_has_the_bound_of_the_best():
    poor = priced(on("gpu", whole(rank=1)))
    assert poor.lower_bound_us == make_plan(poor.request).lower_bound_us < poor.latency_us


@pytest.mark.parametrize(
    ("groups", "path", "words"),
    [
        ([], "groups", "'t': it has no shard"),
        ("table_wise", "groups", "list"),
        ([on("gpus")], "groups[0].device_group", "'gpus'"),
        ([placed("grid", "gpu", whole())], "groups[0].sharding_type", "'grid'"),
        ([on("gpu", whole("u"))], "groups[0].shards[0].table", "u'"),
        ([on("gpu", whole(module="dense"))], "groups[0].shards[0].table", "dense"),
        ([on("gpu", whole(rank=2))], "groups[0].shards[0]", "no rank 2"),
        ([on("gpu", whole(rank=-1))], "groups[0].shards[0].rank", "-1"),
        ([on("gpu", whole(bytes=20_096))], "groups[0].shards[0]", "32000 bytes, not 20096"),
        ([on("gpu", whole(sizes=[1000]))], "groups[0].shards[0].sizes", "[rows, columns]"),
        ([on("gpu", whole(sizes=[1000, 0]))], "groups[0].shards[0]", "no columns"),
        ([on("gpu", whole(sizes=[999, 16]))], "groups", "all 1000 rows"),
        ([on("gpu", whole(sizes=[1000, 8]))], "groups", "all 16 columns"),
        ([on("gpu"), on("host")], "groups", "one shard, and is 2"),
        ([on("gpu"), placed("row_wise", "gpu", whole())], "groups[1].shards[0]", "both"),
        ([placed("row_wise", "gpu", rows(0, 5), rows(7, 1000))], "groups", "has rows 5 to 6"),
        ([placed("row_wise", "gpu", rows(0, 7), rows(5, 1000))], "groups", "have rows 5 to 6"),
        ([placed("row_wise", "gpu", rows(0, 1001))], "groups", "1001 rows"),
        ([placed("row_wise", "gpu", columns(0, 8), columns(8, 16))], "groups", "all 16 columns"),
        ([placed("column_wise", "gpu", columns(0, 4), columns(8, 16))], "groups", "columns 4 to 7"),
        ([placed("column_wise", "gpu", rows(0, 5), rows(5, 1000))], "groups", "all 1000 rows"),
        ([placed("column_wise", "host", columns(0, 6), columns(6, 16))], "groups", "multiple of 4"),
        (
            [
                placed("column_wise", "gpu", columns(0, 8)),
                placed("column_wise", "host", columns(8, 16)),
            ],
            "groups",
            "one device group",
        ),
        ([placed("data_parallel", "gpu", whole(), whole())], "groups", "copies are on one rank"),
        ([placed("data_parallel", "gpu", whole(), rows(0, 5, 1))], "groups", "all 1000 rows"),
        (
            [placed("data_parallel", "gpu", whole()), placed("data_parallel", "host", whole())],
            "groups",
            "one device group",
        ),
    ],
)
def test_a_wrong_placement_is_refused(groups, path, words):
    with pytest.raises(InvalidRequestError) as caught:
        evaluate(request([table("t")], GROUPS), groups)
    (problem,) = caught.value.problems
    assert problem.path == path
    assert words in problem.message


@pytest.mark.parametrize(("dim", "words"), [(10, "multiple of 4"), (4096, "at most 4092")])
def test_a_shard_that_only_cpu_kernels_take(dim, words):
    one = whole(sizes=[1000, dim])
    priced(on("host", one), spec={"embedding_dim": dim})
    with pytest.raises(InvalidRequestError, match=words):
        priced(on("gpu", one), spec={"embedding_dim": dim})


@pytest.mark.parametrize(
    "rule", [{"device_group": "host"}, {"sharding_types": ["row_wise"]}, {"ranks": [1]}]
)
def test_a_broken_constraint_is_named(rule):
    with pytest.raises(InvalidRequestError, match=f"constraint '\\*' has {next(iter(rule))}"):
        priced(on("gpu"), constraints={"*": rule})


def test_colocated_tables_on_two_ranks_are_refused():
    pair = request([table("t"), table("u")], GROUPS, constraints={"*": {"colocate": "pair"}})
    with pytest.raises(InvalidRequestError, match="colocate 'pair'"):
        evaluate(pair, [on("gpu", whole(), whole("u", 1))])


def test_memory_is_checked_to_the_byte():
    load = priced(on("host")).ranks[2]
    needed = load.weight_bytes + load.buffer_bytes
    priced(on("host"), topology=[GROUPS[0], group("host", 1, needed + 2048, reserve=2048)])
    with pytest.raises(InvalidRequestError, match=r"rank 0 of 'host' .* by 1 byte"):
        priced(on("host"), topology=[GROUPS[0], group("host", 1, needed + 2048, reserve=2049)])


def test_many_faults_are_cut_short():
    with pytest.raises(InvalidRequestError, match="and 30 more"):
        evaluate(request([table(f"t{index}") for index in range(50)], GROUPS), [])


@pytest.mark.parametrize("call", [make_plan, lambda data: evaluate(data, [])])
def test_plain_data_is_not_taken_for_a_request(call):
    with pytest.raises(InvalidRequestError, match=r"Request\.parse"):
        call(request([table("t")], GROUPS).model_dump())
