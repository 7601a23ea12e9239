"""A cut that a preference or a constraint asks for is even, and on different ranks."""

import pytest

from tests.support.requests import GB, group, only, planned, sized, table, where

LARGE = table("t", 40_000_000, 128)
CUTS = ["row_wise", "column_wise"]


def asking(how, sharding_type):
    if how == "constraint":
        return {"constraints": only(sharding_type)}
    return {"preferred_sharding_types": [sharding_type]}


def check_even(plan, name, sharding_type):
    found, shards = where(plan, name)
    axis, step = (0, 1) if sharding_type == "row_wise" else (1, 4)
    sizes = [size[axis] for *_, size in shards]
    assert found == sharding_type
    assert len({(devices, rank) for devices, rank, *_ in shards}) == len(shards) > 1
    assert max(sizes) - min(sizes) <= step


@pytest.mark.parametrize("target", ["shardplan", "torchrec"])
@pytest.mark.parametrize("how", ["constraint", "preference"])
@pytest.mark.parametrize("sharding_type", CUTS)
@pytest.mark.parametrize("cpus", [[], [group("host", 2, "80GiB")]])
def test_one_table_on_roomy_ranks(cpus, sharding_type, how, target):
    groups = [group("gpu", 8, "80GiB"), *cpus]
    plan = planned([LARGE], groups, target=target, **asking(how, sharding_type))
    check_even(plan, "t", sharding_type)
    assert len(plan.groups) == 1


@pytest.mark.parametrize("sharding_type", CUTS)
def test_many_tables_are_all_even_and_stay_in_the_nearest_host(sharding_type):
    tables = [table(f"t{n}", 1001 * 3**n, 64, pooling_factors=1 + 5 * (n % 4)) for n in range(10)]
    groups = [group("gpu", 8, "80GiB", local_world_size=4)]
    plan = planned(tables, groups, **asking("preference", sharding_type))
    for spec in tables:
        check_even(plan, spec["name"], sharding_type)
    assert not any(rank.weight_bytes for rank in plan.ranks[4:])


def test_the_only_second_rank_may_be_in_another_group():
    groups = [group("gpu", 1, "80GiB"), group("host", 1, "80GiB")]
    check_even(planned([LARGE], groups, constraints=only("row_wise")), "t", "row_wise")


@pytest.mark.parametrize("sharding_type", CUTS)
def test_a_small_rank_takes_what_it_can(sharding_type):
    groups = [group("gpu", 2, ["80GB", "2.1GB"])]
    plan = planned([sized("t", 8 * GB)], groups, constraints=only(sharding_type))
    assert plan.ranks[1].weight_bytes >= 2 * GB


def test_with_hot_rows_it_is_the_load_that_is_even():
    hot = LARGE | {"access_cdf": [[1000, 0.9]], "pooling_factors": 5}
    plan = planned([hot], [group("gpu", 2, "80GiB")], constraints=only("row_wise"))
    (*_, (head, _)), _ = where(plan, "t")[1]
    assert 500 <= head <= 1000


def test_a_table_that_spills_to_a_cpu_keeps_the_gpu_full():
    groups = [group("gpu", 1, "7GB"), group("host", 1, "80GB")]
    plan = planned([sized("t", 8 * GB, pooling_factors=50)], groups, constraints=only("row_wise"))
    assert plan.ranks[0].weight_bytes > 6.9 * GB


def test_a_row_too_wide_for_one_shard_a_rank_is_still_even():
    plan = planned([table("t", 100, 20_000)], [group("gpu", 2)], constraints=only("column_wise"))
    widths = [size[1] for *_, size in where(plan, "t")[1]]
    assert max(widths) - min(widths) <= 4
    assert all(rank.weight_bytes for rank in plan.ranks)
