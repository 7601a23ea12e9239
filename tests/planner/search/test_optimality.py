"""Small requests against every placement."""

import pytest

from tests.support.brute_force import BruteForce, check_against_brute_force
from tests.support.requests import TYPES, changed, small_request

SEEDS = range(80)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_plan_is_optimal_and_is_refused_only_if_there_is_none(seed):
    check_against_brute_force(small_request(seed))


@pytest.mark.parametrize("seed", range(1000, 1010))
def test_the_same_with_many_tables_on_two_ranks(seed):
    check_against_brute_force(small_request(seed, tables=(4, 4), ranks=(2, 2)))


@pytest.mark.parametrize("seed", range(2000, 2010))
def test_the_same_for_whole_tables_on_more_ranks(seed):
    request = small_request(seed, tables=(6, 7), ranks=(3, 4))
    check_against_brute_force(changed(request, constraints={"*": {"sharding_types": TYPES[:1]}}))


def test_the_cases_are_won_by_every_type_and_some_by_none():
    winners = set()
    for seed in SEEDS:
        request = small_request(seed)
        if not request.constraints:
            best = BruteForce(request).best()
            winners |= {group.sharding_type for group in best.groups} if best else {None}
    assert winners == {*TYPES, None}
