"""With `previous`: the fewest bytes moved, within the tolerance of the best latency."""

import random

import numpy as np
import pytest

from shardplan import NoPlanError, evaluate, make_plan
from tests.support.brute_force import BruteForce
from tests.support.checker import Spec, check_plan, groups_of, moved_bytes, placement_of
from tests.support.requests import (
    GB,
    busy_request,
    changed,
    group,
    only,
    planned,
    public,
    sized,
    small_request,
    table,
    workers,
)

TABLES = [sized(f"t{index}", GB, pooling_factors=20) for index in range(12)]


def held(plan, key):
    return placement_of(plan).get(key, ("", []))[1]


def replanned(before, request=None, **fields):
    """The new plan, once its tolerance and its count of bytes have been checked."""
    plan = make_plan(changed(request or before.request, previous=before.model_dump(), **fields))
    check_plan(plan)
    spec = Spec(plan.request)
    moved = sum(moved_bytes(spec, key, held(plan, key), held(before, key)) for key in spec.tables)
    assert plan.replan.moved_bytes == moved
    assert plan.latency_us <= limit_us(plan) + 1e-5
    return plan


def limit_us(plan):
    return plan.replan.best_latency_us * (1 + plan.request.replan_tolerance)


def with_tables(tables):
    return {"modules": [{"path": "sparse", "kind": "embedding_bag", "tables": tables}]}


def with_ranks(count, memory="8GB"):
    return {"device_groups": [workers("host", count, memory)]}


@pytest.mark.parametrize("seed", range(3))
def test_nothing_moves_if_nothing_changed(seed):
    before = make_plan(busy_request(seed))
    plan = replanned(before, replan_tolerance=0)
    assert (plan.replan.moved_bytes, plan.groups) == (0, before.groups)
    assert plan.replan.best_latency_us == before.latency_us


def test_plans_do_not_nest():
    first = planned([table("t")], [group("host")])
    second = replanned(first)
    stored = replanned(second).model_dump(mode="json")["request"]["previous"]
    assert stored == {"id": second.id, "groups": second.model_dump(mode="json")["groups"]}


def test_a_table_that_grows_in_place_moves_only_its_new_rows():
    before = planned(TABLES, [group("host", 4, "8GB")])
    plan = replanned(before, model=with_tables([TABLES[0] | sized("t0", 2 * GB), *TABLES[1:]]))
    assert plan.replan.moved_bytes == GB


def test_a_table_that_outgrows_its_rank_displaces_the_least():
    tables = [sized("big", 5 * GB), sized("small", GB), sized("other", 4 * GB)]
    pins = {"big": {"ranks": [0]}, "small": {"ranks": [0]}, "other": {"ranks": [1]}}
    before = planned(tables, [group("host", 2, "6.5GB")], constraints=pins)
    grown = with_tables([sized("big", 6 * GB), *tables[1:]])
    plan = replanned(before, model=grown, constraints=only("table_wise"), replan_tolerance=1)
    assert plan.replan.moved_bytes == 2 * GB


def test_a_new_table_is_all_that_moves():
    before = planned(TABLES, [group("host", 4, "8GB")])
    plan = replanned(before, model=with_tables([sized("new", GB), *TABLES]))
    assert plan.replan.moved_bytes == GB


def test_when_a_device_goes_only_its_tables_move():
    before = planned(TABLES, [workers("host", 4, "8GB")])
    plan = replanned(before, topology=with_ranks(3))
    assert plan.replan.moved_bytes == before.ranks[3].weight_bytes == 3 * GB


def test_a_new_device_is_used_as_far_as_the_tolerance_demands():
    before = planned(TABLES, [workers("host", 3, "8GB")], constraints=only("table_wise"))
    assert replanned(before, topology=with_ranks(4)).replan.moved_bytes == 3 * GB
    assert replanned(before, topology=with_ranks(4), replan_tolerance=1).replan.moved_bytes == 0


def test_a_large_model_loses_a_device():
    before = make_plan(public("hugectr_200table", [group("gpu", 8, "40GiB")]))
    plan = replanned(before, topology={"device_groups": [group("gpu", 7, "40GiB")]})
    assert plan.replan.moved_bytes <= 1.1 * before.ranks[7].weight_bytes


def test_a_new_constraint_is_obeyed_whatever_it_moves():
    before = planned([table("t")], [group("host", 2)], constraints={"t": {"ranks": [0]}})
    assert replanned(before, constraints={"t": {"ranks": [1]}}).replan.moved_bytes == 20_096


def test_a_table_of_another_type_is_loaded_anew():
    before = planned([table("t")], [group("host")])
    request = changed(before.request, model=with_tables([table("t", data_type="INT4")]))
    plan = make_plan(changed(request, previous=before.model_dump()))
    assert plan.replan.moved_bytes == plan.ranks[0].weight_bytes


def test_evaluate_counts_moved_bytes_too():
    before = planned([table("t")], [group("host", 2)], constraints={"t": {"ranks": [0]}})
    elsewhere = planned([table("t")], [group("host", 2)], constraints={"t": {"ranks": [1]}})
    request = changed(elsewhere.request, previous=before.model_dump())
    assert evaluate(request, elsewhere.groups).replan.moved_bytes == 20_096


def check_fewest_bytes(seed):
    """From any placement that fits, however poor, to a good one. False if none fits."""
    rng, request = random.Random(seed), small_request(seed, tables=(2, 3))
    brute = BruteForce(request)
    if brute.best() is None:
        return False
    at = rng.choice(np.argwhere(np.isfinite(brute.latency_us)))
    before = evaluate(request, groups_of(brute.placement(at)))
    plan = replanned(before, replan_tolerance=rng.choice([0.02, 0.1, 0.5]))
    moved = brute.total(
        lambda key, split: moved_bytes(brute.spec, key, split[1], held(before, key))
    )
    # A replan looks for no cuts of another type than a table had.
    kept = {key: {"table_wise", split[0]} for key, split in placement_of(before).items()}
    recut = brute.total(lambda key, split: int(split[0] not in kept[key]))
    least = np.where(
        (brute.latency_us <= limit_us(plan) - 1e-5) & (recut == 0), moved, np.inf
    ).min()
    assert plan.replan.moved_bytes <= least or brute.waits
    return True


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_no_placement_within_the_tolerance_moves_fewer_bytes(first):
    assert sum(check_fewest_bytes(seed) for seed in range(first, first + 10)) >= 5


def test_a_refusal_with_a_previous_plan_has_remedies_that_work():
    before = planned(TABLES, [group("host", 4, "4GB")])
    request = changed(before.request, topology=with_ranks(2, "4GB"), previous=before.model_dump())
    with pytest.raises(NoPlanError) as caught:
        make_plan(request)
    assert caught.value.remedies
    for remedy in caught.value.remedies:
        assert make_plan(remedy.apply(request)).replan is not None
