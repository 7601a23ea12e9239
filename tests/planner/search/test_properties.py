"""What holds for any request: seeded random ones, through the independent checker."""

import random
from functools import cache

import pytest

from shardplan import InvalidRequestError, NoPlanError, Plan, evaluate, make_plan
from tests.support.brute_force import climb, random_split
from tests.support.checker import Spec, check_plan, groups_of, placement_of
from tests.support.requests import TYPES, busy_request, changed, check_refusal, random_request


@cache
def busy_plan(seed, tightness=None):
    return make_plan(busy_request(seed, tightness))


@pytest.mark.parametrize("seed", range(24))
def test_a_request_gets_a_sound_plan_or_remedies_that_work(seed):
    request = random_request(seed, most_tables=8)
    try:
        plan = make_plan(request)
    except NoPlanError as error:
        check_refusal(request, error)
    else:
        check_plan(plan)
        assert plan.request == request
        assert Plan.model_validate_json(plan.to_json()).id == plan.id


@pytest.mark.parametrize("seed", range(4))
def test_evaluate_gives_back_the_plan_that_its_groups_came_from(seed):
    plan = busy_plan(seed)
    check_plan(plan)
    groups = groups_of(placement_of(plan))
    for group in groups:
        # The order of copies says which part of the batch each one serves.
        if group["sharding_type"] != "data_parallel":
            group["shards"].reverse()
    assert evaluate(plan.request, groups[::-1]).to_json() == plan.to_json()


@pytest.mark.parametrize("seed", range(6))
def test_no_hill_climb_goes_below_the_bound_of_a_request_too_large_to_solve(seed):
    plan = busy_plan(seed)
    best = climb(plan, random.Random(seed), steps=150)
    assert best.latency_us >= plan.lower_bound_us
    assert best.lower_bound_us == plan.lower_bound_us


@pytest.mark.parametrize("sharding_type", TYPES)
@pytest.mark.parametrize("seed", range(3))
def test_no_plan_of_one_type_goes_below_the_bound_over_all_types(seed, sharding_type):
    free = busy_plan(seed, tightness=40)
    held = make_plan(changed(free.request, constraints={"*": {"sharding_types": [sharding_type]}}))
    check_plan(held)
    assert {group.sharding_type for group in held.groups} == {sharding_type}
    assert held.latency_us >= free.lower_bound_us


@pytest.mark.parametrize("seed", range(6))
def test_evaluate_and_the_checker_agree_on_random_placements(seed):
    rng = random.Random(seed)
    request = busy_request(seed, tightness=1000)
    spec, placement = Spec(request), placement_of(make_plan(request))
    verdicts = set()
    for _ in range(60):
        key = rng.choice(list(placement))
        sharding_type, shards = random_split(rng, spec, key)
        if rng.random() < 0.6:
            at, field = rng.randrange(len(shards)), rng.choice(["row", "column", "columns", "rank"])
            shards[at] = shards[at]._replace(**{field: getattr(shards[at], field) + 1})
        sharding_type = rng.choice([sharding_type, sharding_type, *TYPES])
        try:
            check_plan(
                evaluate(request, groups_of(placement | {key: (sharding_type, shards)})), False
            )
            taken = True
        except InvalidRequestError:
            taken = False
        assert taken == (spec.fault(key, sharding_type, shards) is None), (
            key,
            sharding_type,
            shards,
        )
        verdicts.add(taken)
    assert verdicts == {True, False}
