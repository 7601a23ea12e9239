"""Small requests against every placement."""

from functools import cache

import pytest

from tests.support.brute_force import BruteForce, check_against_brute_force
from tests.support.requests import TYPES, changed, only, small_request

SEEDS = range(80)


@cache
def brute_force(seed):
    return BruteForce(small_request(seed))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_plan_is_optimal_and_is_refused_only_if_there_is_none(seed):
    check_against_brute_force(brute_force(seed))


@pytest.mark.parametrize("seed", range(1000, 1010))
def test_the_same_with_many_tables_on_two_ranks(seed):
    check_against_brute_force(BruteForce(small_request(seed, tables=(4, 4), ranks=(2, 2))))


@pytest.mark.parametrize("seed", range(2000, 2010))
def test_the_same_for_whole_tables_on_more_ranks(seed):
    request = small_request(seed, tables=(6, 7), ranks=(3, 4))
    check_against_brute_force(BruteForce(changed(request, constraints=only("table_wise"))))


def test_the_cases_are_won_by_every_type_and_some_by_none():
    winners = set()
    for seed in SEEDS:
        if not (brute := brute_force(seed)).request.constraints:
            best = brute.best()
            winners |= {group.sharding_type for group in best.groups} if best else {None}
    assert winners == {*TYPES, None}
