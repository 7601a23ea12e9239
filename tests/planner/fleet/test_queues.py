"""The queueing simulation, against closed forms and against its own promises."""

import numpy as np
import pytest

from shardplan._fleet.queues import Process, Resource, Serving, starts
from tests.support.closed_forms import md1, mmc, simulated


def process(*resources, lookup_us=0, one_core_us=0, cores=1):
    own = tuple(Resource("", *each) for each in resources)
    return Process(own, lookup_us, lookup_us * bool(one_core_us), one_core_us, cores, 1)


@pytest.mark.parametrize(("servers", "load"), [(1, 0.3), (1, 0.6), (4, 0.6)])
def test_exponential_times_wait_as_in_m_m_c(servers, load):
    assert simulated(servers, load, True, 2**20) == pytest.approx(mmc(servers, load), rel=0.03)


@pytest.mark.parametrize("load", [0.3, 0.6])
def test_equal_times_wait_as_in_m_d_1(load):
    assert simulated(1, load, False, 2**20) == pytest.approx(md1(load), rel=0.03)


def test_a_request_takes_the_server_that_is_free_first():
    found = starts(np.array([0.0, 1, 2, 3, 20]), np.array([10.0, 3, 1, 1, 1]), servers=2)
    assert found.tolist() == [0, 1, 4, 5, 20]


def test_a_quick_resource_before_a_slow_one_adds_no_wait():
    alone, both = (process(*each) for each in ([(1, 1000)], [(1, 400), (1, 1000)]))
    times = [Serving(each, None, 0, 1000, 0, 0).time_ms(700, 0) for each in (alone, both)]
    assert times[0] == times[1]


def test_the_p99_never_falls_as_the_rate_rises():
    launcher = process(
        (1, 300), (3, 2000, 900), (1, 0, 500), lookup_us=300, one_core_us=900, cores=3
    )
    serving = Serving(launcher, process((1, 600), lookup_us=800), 3, 2000, 200, 0.3)
    p99s = [serving.time_ms(rate, rate) for rate in (1, 400, 400.5, 401, 900, 900.5, 2000)]
    assert p99s == sorted(p99s)
    assert p99s[0] < p99s[-2] < p99s[-1] == np.inf


def test_a_call_waits_for_the_slowest_of_its_workers():
    launcher, worker = process((1, 10)), process((1, 1000), lookup_us=1000)
    one, eight = (Serving(launcher, worker, n, 0, 0, 0.2).time_ms(1, 500, 0.5) for n in (1, 8))
    assert eight > 1.5 * one


def test_a_large_lookup_loses_its_helper_threads_to_other_requests():
    launcher = process((64, 0, 8000), lookup_us=1000, one_core_us=8000, cores=8)
    idle, busy = (Serving(launcher, None, 0, 0, 0, 0).time_ms(rate, 0, 0.5) for rate in (1, 2000))
    assert (idle, busy) == (1, 8)
