"""Valid requests at the edges of what may be asked."""

import random

import pytest

from tests.support.requests import TYPES, group, only, planned, refused, request, table, where

TIMES = ["launch_us", "feature_us", "piece_us", "bag_ns", "id_ns", "element_ns", "miss_ns"]
FREE = dict.fromkeys(
    [*TIMES, "route_ns", "call_us", "output_us", "check_ns", "start_us", "kernel_us"], 0
)
FREE |= dict.fromkeys(["read_gb_per_s", "write_gb_per_s", "merge_gb_per_s"], 1e9)
FREE |= {link: {"latency_us": 0, "gb_per_s": 1e9} for link in ("peer_link", "host_link")}
MIXED = [group("gpu", 4, "200MiB"), group("host", 2, "8GiB")]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def many(count, **fields):
    rng = random.Random(0)
    return [
        table(f"t{index}", int(10 ** rng.uniform(2, 7)), rng.choice([16, 32, 64, 128]))
        | {"pooling_factors": rng.choice([1, 3, 20, 100]), **fields}
        for index in range(count)
    ]


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("module_kind", ["embedding_bag", "embedding"])
def test_no_lookups_on_hardware_that_costs_nothing(module_kind, count):
    groups = [spec | {"hardware": FREE} for spec in MIXED]
    plan = planned(
        many(count, pooling_factors=0), groups, {"kind": module_kind, "output": "sharded"}
    )
    assert plan.latency_us < 1e-3


@pytest.mark.parametrize("sharding_type", TYPES)
def test_a_table_of_one_element_has_any_type_that_is_demanded(sharding_type):
    plan = planned([table("t", 1, 1, data_type="FP32")], MIXED, constraints=only(sharding_type))
    found, shards = where(plan, "t")
    assert (found, len(shards)) == (sharding_type, 2 if sharding_type == "data_parallel" else 1)


def test_the_widest_table():
    plan = planned([table("t", 100, 2**20)], [group("gpu", 8, "16GiB")])
    assert len(where(plan, "t")[1]) >= 2**20 / 4092


def test_the_longest_table():
    groups = [group("gpu", 8, "80GiB"), group("host", 4, "64TiB")]
    plan = planned([table("t", 2**40, 128, pooling_factors=50)], groups)
    assert plan.latency_us <= 1.05 * plan.lower_bound_us


def test_a_colocated_table_that_is_too_wide_is_cut_on_its_one_rank():
    tables = [table("wide", 100, 2**14), table("other")]
    plan = planned(tables, [group("gpu", 4)], constraints={"*": {"colocate": "pair"}})
    assert where(plan, "wide")[0] == "column_wise"


def test_ranks_without_memory_stay_empty():
    groups = [group("gpu", 4, ["1GiB", 0, "100MiB", "1B"]), group("host", 2, [0, "8GiB"])]
    plan = planned(many(20), groups)
    assert [bool(rank.weight_bytes) for rank in plan.ranks if rank.capacity_bytes < 2] == [
        False
    ] * 3


def test_no_memory_at_all():
    assert refused(request(many(3), [group("gpu", 2, [0, 0])])).available_bytes == 0


def test_a_placement_that_is_pinned_whole_is_proved_optimal():
    pins = {f"t{index}": {"ranks": [index % 16]} for index in range(300)}
    plan = planned(many(300), [group("gpu", 16, "16GiB")], constraints=pins)
    assert plan.latency_us == plan.lower_bound_us


def test_a_thousand_ranks():
    plan = planned(many(100), [group("gpu", 1024, "64MiB", local_world_size=8)])
    assert plan.latency_us <= 1.15 * plan.lower_bound_us


def test_the_longest_access_curves():
    curve = [[int(1.017**point) + point, (point + 1) / 1025] for point in range(1024)]
    tables = many(4, num_embeddings=10**8, pooling_factors=50, access_cdf=curve)
    plan = planned(tables, [group("gpu", 4), group("host", 2, "64GiB")])
    assert plan.latency_us <= 1.2 * plan.lower_bound_us
