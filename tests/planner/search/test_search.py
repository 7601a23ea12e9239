"""The choices that the planner makes by itself, and the constraints that it obeys."""

import pytest

from shardplan import evaluate, make_plan
from tests.support.checker import Spec, check_plan, groups_of, placement_of
from tests.support.requests import (
    GB,
    TYPES,
    changed,
    group,
    only,
    planned,
    public,
    request,
    sized,
    table,
    where,
    workers,
)

HOT = table("hot", 10**7, 128, pooling_factors=2000)


def places(plan, name):
    return [(name, rank) for name, rank, _, _ in where(plan, name)[1]]


def test_whole_tables_of_one_module_land_on_both_kinds_of_device():
    tables = [sized("cold", 3 * GB), sized("hot", 3 * GB, pooling_factors=100)]
    plan = planned(tables, [group("gpu", 1, "3.01GB"), group("host", 1, "64GB")])
    found = [(g.sharding_type, g.device_group, [s.table for s in g.shards]) for g in plan.groups]
    assert found == [("table_wise", "gpu", ["hot"]), ("table_wise", "host", ["cold"])]


def test_a_packing_that_largest_first_misses():
    tables = [sized(f"t{index}", size * GB) for index, size in enumerate([3, 3, 2, 2, 2])]
    plan = planned(tables, [group("gpu", 2, "6.1GB")], constraints=only("table_wise"))
    assert [rank.weight_bytes for rank in plan.ranks] == [6 * GB, 6 * GB]


def test_a_thousand_whole_tables_on_eight_ranks_that_are_98_per_cent_full():
    roomy = make_plan(public("nvidia_jumbo", [group("gpu", 1, "2TiB")]))
    spec = Spec(roomy.request)
    weights = roomy.ranks[0].weight_bytes
    full = [group("gpu", 8, int(weights / 0.98 / 8))]
    plan = make_plan(public("nvidia_jumbo", full, constraints=only("table_wise")))
    check_plan(plan)
    assert sum(len(g.shards) for g in plan.groups) == len(spec.tables) == 1022
    assert sum(rank.weight_bytes for rank in plan.ranks) == weights


@pytest.mark.parametrize("name", ["mlperf_dlrm_dcnv2", "taobao_din", "nvidia_tiny"])
def test_a_public_model_is_planned_near_its_bound(name):
    weights = make_plan(public(name, [group("gpu", 1, "2TiB")])).ranks[0].weight_bytes
    gpus = group("gpu", 4, weights // 8 + 2**26)
    plan = make_plan(public(name, [gpus, group("host", 2, "64GiB")]))
    check_plan(plan)
    # The bound knows of only one start for each rank, and taobao_din has two modules.
    assert plan.latency_us <= (1.3 if name == "taobao_din" else 1.1) * plan.lower_bound_us


def test_row_wise_shards_follow_the_memory_of_their_ranks():
    groups = [group("gpu", 4, ["1.1GB", "0B", "5.1GB", "4.1GB"])]
    plan = planned([sized("big", 10 * GB)], groups, constraints=only("table_wise", "row_wise"))
    assert sorted(places(plan, "big")) == [("gpu", 0), ("gpu", 2), ("gpu", 3)]


def test_a_table_is_cut_over_no_more_ranks_than_pay():
    plan = planned([sized("big", 3 * GB)], [group("host", 8, "2GB")], constraints=only("row_wise"))
    assert len(places(plan, "big")) == 2


def test_a_hot_table_is_cut_although_it_fits_whole():
    groups = [workers("host", 4, "64GiB")]
    whole = planned([HOT], groups, constraints=only("table_wise"))
    assert planned([HOT], groups).latency_us < whole.latency_us / 3


@pytest.mark.parametrize(
    ("data_type", "widest"),
    [("INT2", 4080), ("INT4", 4088), ("INT8", 4092), ("FP16", 4096), ("FP32", 2048)],
)
def test_a_row_too_wide_for_cuda_is_cut_by_columns_even_on_one_rank(data_type, widest):
    tables = [table("fits", dim=widest), table("wide", dim=widest + 16)]
    plan = planned([t | {"data_type": data_type} for t in tables], [group("gpu")])
    assert where(plan, "fits")[0] == "table_wise"
    assert where(plan, "wide")[0] == "column_wise"
    assert places(plan, "wide") == [("gpu", 0), ("gpu", 0)]


def test_a_width_that_cuda_refuses_goes_to_the_cpu():
    plan = planned([table("odd", dim=10, pooling_factors=100)], [group("gpu"), group("host")])
    assert places(plan, "odd") == [("host", 0)]


def test_row_wise_shards_are_cut_by_load():
    skewed = HOT | {"access_cdf": [[10**5, 0.9]]}
    plan = planned([skewed], [workers("host", 2, "64GiB")], constraints=only("row_wise"))
    (_, _, _, (head_rows, _)), _ = where(plan, "hot")[1]
    assert head_rows < 10**5
    first, second = (rank.latency_us for rank in plan.ranks)
    assert first == pytest.approx(second, rel=0.01)


def test_the_head_of_a_table_goes_to_the_gpu_and_its_tail_to_the_cpu():
    items = sized("items", 40 * GB, pooling_factors=200, access_cdf=[[10**6, 0.99]])
    plan = planned([items], [group("gpu", 1, "1GB"), group("host", 1, "64GB")])
    sharding_type, (head, tail) = where(plan, "items")
    assert (sharding_type, head[0], tail[0]) == ("row_wise", "gpu", "host")
    assert head[3][0] >= 0.9 * 10**6  # the CPU works meanwhile, and may take a few hot rows
    on_cpu = make_plan(changed(plan.request, constraints={"items": {"device_group": "host"}}))
    assert plan.latency_us < on_cpu.lower_bound_us / 2


def test_a_table_that_no_group_can_hold_spills_over_both():
    plan = planned([sized("big", 9 * GB)], [group("gpu", 2, "2.6GB"), group("host", 1, "4.1GB")])
    assert [(g.sharding_type, g.device_group) for g in plan.groups] == [
        ("row_wise", "gpu"),
        ("row_wise", "host"),
    ]


def test_a_sequence_table_is_not_cut_where_merging_costs_more_than_that_saves():
    history = table("history", 100_000, 16, pooling_factors=100)
    plan = make_plan(request([history], [group("host", 4)], {"kind": "embedding"}))
    assert where(plan, "history")[0] == "table_wise"


def test_a_small_hot_table_is_copied():
    tiny = table("tiny", 100, 4, pooling_factors=5000, access_cdf=[[1, 0.99]])
    plan = planned([tiny], [workers("host", 4)])
    assert where(plan, "tiny")[0] == "data_parallel"
    assert len(places(plan, "tiny")) == 4
    assert plan.outputs[0].layout == "shard_batch"
    without = make_plan(changed(plan.request, constraints=only(*TYPES[:3])))
    assert plan.lower_bound_us <= plan.latency_us < without.lower_bound_us


def test_a_small_cold_table_is_not_copied():
    plan = planned([table("tiny")], [group("gpu", 4)])
    assert where(plan, "tiny") == ("table_wise", [("gpu", 0, (0, 0), (1000, 16))])


def test_tables_stay_in_the_host_of_the_output_device():
    tables = [sized(f"t{index}", GB) for index in range(4)]
    output = {"output_device": {"device_group": "gpu", "rank": 5}}
    plan = planned(tables, [group("gpu", 8, "1.1GB", local_world_size=4)], output)
    assert sorted(rank for t in tables for _, rank in places(plan, t["name"])) == [4, 5, 6, 7]


@pytest.mark.parametrize("sharding_type", TYPES)
def test_each_type_can_be_demanded_on_chosen_ranks(sharding_type):
    rule = {"sharding_types": [sharding_type], "device_group": "host", "ranks": [1, 3]}
    plan = planned(
        [HOT], [group("gpu", 4, "8GiB"), group("host", 4, "8GiB")], constraints={"*": rule}
    )
    assert where(plan, "hot")[0] == sharding_type
    assert set(places(plan, "hot")) <= {("host", 1), ("host", 3)}
    assert len(places(plan, "hot")) == (1 if sharding_type == "table_wise" else 2)


def test_colocated_tables_share_a_rank_although_apart_is_quicker():
    tables = [HOT | {"name": name} for name in ("a", "b", "c")]
    constraints = {"a": {"colocate": "pair"}, "b": {"colocate": "pair"}}
    plan = planned(tables, [workers("host", 3, "8GiB")], constraints=constraints)
    assert places(plan, "a") == places(plan, "b")
    assert not set(places(plan, "a")) & set(places(plan, "c"))
    assert make_plan(changed(plan.request, constraints={})).latency_us < plan.lower_bound_us


def test_an_exact_name_beats_a_glob():
    constraints = {"t*": {"device_group": "host"}, "t1": {"device_group": "gpu"}}
    plan = planned(
        [table("t0"), table("t1")], [group("gpu"), group("host")], constraints=constraints
    )
    assert places(plan, "t0") + places(plan, "t1") == [("host", 0), ("gpu", 0)]


def test_outputs_that_stay_sharded_pay_no_gather():
    tables = [table(f"t{index}", 10**6, 2048, pooling_factors=20) for index in range(8)]
    gathered = planned(tables, [group("gpu", 4, "8GiB")], batch_size=4096)
    sharded = request(tables, [group("gpu", 4, "8GiB")], {"output": "sharded"}, batch_size=4096)
    whole = {k: f for k, f in placement_of(gathered).items() if f[0] != "row_wise"}
    same = evaluate(sharded, groups_of(whole))
    assert same.gather_us < gathered.gather_us
    assert same.ranks[0].buffer_bytes < gathered.ranks[0].buffer_bytes
    assert make_plan(sharded).latency_us <= same.latency_us < gathered.lower_bound_us


@pytest.mark.parametrize("cores", [None, 1, 64])
def test_nothing_is_cut_or_copied_among_ranks_that_share_their_cores(cores):
    plan = make_plan(public("mlperf_dlrm_dcnv2", [group("host", 64, "64GiB", cores=cores)]))
    assert [g.sharding_type for g in plan.groups] == ["table_wise"]
    one = make_plan(public("mlperf_dlrm_dcnv2", [group("host", 1, "64GiB", cores=cores or 64)]))
    assert plan.latency_us == pytest.approx(one.latency_us, rel=1e-3)


@pytest.mark.parametrize(("ids", "fewest", "most"), [(1, 1, 1), (3000, 3, 7), (100_000, 8, 8)])
def test_only_as_many_gpus_are_started_as_pay(ids, fewest, most):
    tables = [table(f"t{index}", 10**5, 32, pooling_factors=ids) for index in range(8)]
    plan = planned(tables, [group("gpu", 8, "80GiB")], batch_size=256)
    assert fewest <= sum(rank.weight_bytes > 0 for rank in plan.ranks) <= most
