"""Why a table is where it is. The stated costs are held against `evaluate`."""

import re

import pytest

from shardplan import make_plan
from tests.support.pictures import CPU, GPU, drawn, line_of, mixed, placed, request, table, words

GROUPS = [{**GPU, "world_size": 1, "local_world_size": 1, "memory": "64MiB"}, CPU]
TABLES = [table("small", pooling_factors=20), table("large", 3 << 19, pooling_factors=50)]
WHOLE = {"*": {"sharding_types": ["table_wise"]}}
ON_GPU, ON_CPU = ("table_wise", ("gpu", 0)), ("table_wise", ("cpu", 0))


def stated_us(line):
    value, unit = re.search(r"([\d.]+) (µs|ms)", line).groups()
    return float(value) * (1000 if unit == "ms" else 1)


def test_another_choice_costs_what_evaluate_says():
    made = request(TABLES, GROUPS, constraints=WHOLE)
    best = placed(made, {"small": ON_GPU, "large": ON_GPU})
    other = placed(made, {"small": ON_GPU, "large": ON_CPU})

    text = drawn(best, table="large")
    assert stated_us(line_of(text, "this plan")) == pytest.approx(best.latency_us, rel=0.005)
    assert stated_us(line_of(text, "cpu:0")) == pytest.approx(other.latency_us, rel=0.005)
    assert "It is the fastest choice found" in words(text)

    saving = 1 - best.latency_us / other.latency_us
    assert f"As table_wise in gpu it would save {saving:.1%}" in words(drawn(other, table="large"))


def test_a_constraint_is_named_for_what_it_rules_out():
    plan = make_plan(request(TABLES, GROUPS, constraints={"l*": {"device_group": "cpu"}}))
    text = words(drawn(plan, table="large"))
    assert "Constraint 'l*' sets device_group" in text
    assert re.search(r"Ruled out .* any type gpu constraint 'l\*'", text)
    assert "onstraint" not in drawn(plan, table="small")


def test_memory_rules_out_a_group():
    plan = make_plan(request([table("huge", 1 << 22)], GROUPS, constraints=WHOLE))
    text = words(drawn(plan, table="huge"))
    assert "No other choice" in text
    assert re.search(r"table_wise gpu .*128\.\d\d MiB", text)


def test_a_preference_explains_a_slower_choice():
    groups = [{**GPU, "local_world_size": 4, "memory": "1GiB"}]
    made = request([table("t")], groups, preferred_sharding_types=["row_wise"])
    assert "but row_wise is preferred" in words(drawn(make_plan(made), table="t"))


def test_a_skipped_preference_is_given_with_its_reason():
    made = request(TABLES, GROUPS, constraints=WHOLE, preferred_sharding_types=["row_wise"])
    assert "The preferred row_wise was skipped:" in words(drawn(make_plan(made), table="small"))


def test_the_type_that_a_table_has_across_groups_is_not_ruled_out():
    ruled_out = drawn(mixed(), table="items").partition("Ruled out")[2]
    assert "data_parallel" in ruled_out
    assert "row_wise" not in ruled_out
