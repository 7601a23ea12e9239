"""`preferred_sharding_types`: an ordered preference, and not a constraint."""

import random

import pytest

from shardplan import make_plan
from tests.support.checker import Spec, check_plan, placement_of
from tests.support.requests import (
    GB,
    TYPES,
    busy_request,
    changed,
    group,
    planned,
    sized,
    table,
    where,
)

GPUS = [group("gpu", 4)]


def skipped(plan):
    return [(skip.table, skip.sharding_type) for skip in plan.preferences.skipped]


def test_with_none_given_cost_decides():
    plan = planned([table("t")], GPUS)
    assert (where(plan, "t")[0], plan.preferences) == ("table_wise", None)


@pytest.mark.parametrize("sharding_type", TYPES)
def test_the_first_type_is_taken_and_its_cost_is_stated(sharding_type):
    free = planned([table("t")], GPUS)
    others = [other for other in TYPES if other != sharding_type]
    plan = planned([table("t")], GPUS, preferred_sharding_types=[sharding_type, *others])
    assert (where(plan, "t")[0], skipped(plan)) == (sharding_type, [])
    assert plan.preferences.cost_us == pytest.approx(plan.latency_us - free.latency_us, abs=1e-5)
    assert (plan.preferences.cost_us > 0) == (sharding_type != "table_wise")


def test_the_most_specific_list_wins():
    groups = [group("gpu", 2, preferred_sharding_types=["column_wise"]), group("host", 2)]
    constraints = {
        "by_request": {"device_group": "host"},
        "by_group": {"device_group": "gpu"},
        "own": {"device_group": "gpu", "preferred_sharding_types": ["data_parallel"]},
        "none": {"device_group": "gpu", "preferred_sharding_types": []},
    }
    tables = [table(name) for name in constraints]
    plan = planned(tables, groups, constraints=constraints, preferred_sharding_types=["row_wise"])
    types = [where(plan, name)[0] for name in constraints]
    assert types == ["row_wise", "column_wise", "data_parallel", "table_wise"]


@pytest.mark.parametrize(
    ("spec", "rule", "sharding_type", "words"),
    [
        (table("t", dim=4), {}, "column_wise", "4"),
        (table("t"), {"sharding_types": ["row_wise"]}, "column_wise", "constraint 't'"),
        (sized("t", 2 * GB), {}, "data_parallel", "memory"),
        (sized("t", 2 * GB), {}, "table_wise", "memory"),
    ],
)
def test_a_type_that_cannot_be_used_is_skipped_with_its_reason(spec, rule, sharding_type, words):
    preferred = [sharding_type, "row_wise"]
    plan = planned([spec], GPUS, constraints={"t": rule}, preferred_sharding_types=preferred)
    assert (where(plan, "t")[0], skipped(plan)) == ("row_wise", [("t", sharding_type)])
    assert words in plan.preferences.skipped[0].reason


def test_where_no_type_can_be_used_cost_decides():
    plan = planned([table("t", 1, 4)], GPUS, preferred_sharding_types=["row_wise", "column_wise"])
    assert where(plan, "t")[0] == "table_wise"
    assert skipped(plan) == [("t", "row_wise"), ("t", "column_wise")]
    assert plan.preferences.cost_us == 0


def test_as_many_tables_get_their_wish_as_there_is_room_for():
    tables = [sized(f"t{index}", GB) for index in range(4)]
    plan = planned(tables, [group("gpu", 2, "3.1GB")], preferred_sharding_types=["data_parallel"])
    copied = [t["name"] for t in tables if where(plan, t["name"])[0] == "data_parallel"]
    assert len(copied) == 2
    assert skipped(plan) == [
        (t["name"], "data_parallel") for t in tables if t["name"] not in copied
    ]


@pytest.mark.parametrize("seed", range(4))
def test_every_wish_is_granted_or_recorded_and_none_costs_the_plan(seed):
    preferred = random.Random(seed).sample(TYPES, 2)
    plan = make_plan(changed(busy_request(seed), preferred_sharding_types=preferred))
    check_plan(plan)
    placement = placement_of(plan)
    passed_over = [
        (key[1], wish)
        for key in Spec(plan.request).tables
        for wish in preferred[: [*preferred, placement[key][0]].index(placement[key][0])]
    ]
    assert skipped(plan) == passed_over
