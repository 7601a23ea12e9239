"""A replica that hangs or is slow. Timeouts are so long that no test would live to see one."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from shardplan import RankDownError
from shardplan_api._cli import main
from shardplan_torch import counters, workers
from shardplan_torch._remote.worker.shards import Shards
from tests.support.builders import make_batch
from tests.support.cluster import health, metric, replicas
from tests.support.network import forwarder
from tests.support.processes import wait_for
from tests.support.publishing import publish, reaches

NEVER = 3600


def connected(cluster, pair, **options):
    replicas(model := cluster.connect(pair, **{"timeout": NEVER} | options), 2)
    return model


def lookups(worker):
    return metric(worker, "shardplan_lookups_total")


@pytest.mark.parametrize("threads", [1, 40])
def test_calls_to_a_hung_replica_are_answered_by_the_other(one_rank, threads):
    model = connected(one_rank, pair := [one_rank.listen(0) for _ in range(2)])
    pair[0].hang()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(one_rank.check, [model] * 80))
    pair[0].resume()
    before = lookups(pair[0])
    wait_for(lambda: one_rank.check(model) or lookups(pair[0]) > before + 20)


def test_changes_are_served_while_a_replica_hangs(one_rank):
    model = connected(one_rank, pair := [one_rank.listen(0) for _ in range(2)])
    pair[0].hang()
    for seed in range(5):
        reaches(model, publish(one_rank.weights, one_rank.oracle, "whole", list(range(100)), seed))
        one_rank.check(model)
    pair[0].resume()
    pair[1].kill()
    one_rank.check(model)


def test_a_hung_replica_is_given_up_at_the_timeout_and_rejoins(one_rank):
    model = connected(one_rank, pair := [one_rank.listen(0) for _ in range(2)], timeout=2)
    pair[0].hang()
    replicas(model, 1)
    pair[0].resume()
    pair[1].kill()
    one_rank.check(model)


def slowed(arguments):
    """Each lookup takes as many more seconds as the file beside its plan says."""

    def look_up(*given, look_up=Shards.look_up):
        with (
            open(arguments[1] + ".slow", "r+b") as delays,
            open(arguments[1] + ".ran", "ab") as ran,
        ):
            ran.write(b".")
            delay_s = float(delays.read() or 0)
        time.sleep(delay_s)
        return look_up(*given)

    Shards.look_up = look_up
    main(arguments)


@pytest.fixture
def slow(one_rank):
    """Sets the delay of the `slowed` workers, and gives the lookups that they have begun."""
    delay, ran = (one_rank.folder / f"plan.json.{name}" for name in ("slow", "ran"))

    def set_delay(seconds):
        delay.write_text(str(seconds))
        return ran.stat().st_size

    ran.touch()
    set_delay(0)
    return set_delay


def test_a_replica_whose_lookups_stall_is_passed_over_until_it_has_recovered(one_rank, slow):
    model = connected(one_rank, [one_rank.listen(0, command=slowed), one_rank.listen(0)])
    slow(5)
    for _ in range(100):
        one_rank.check(model)
    begun = slow(0)
    assert 1 <= begun <= 8
    wait_for(lambda: one_rank.check(model) or slow(0) > begun + 20)
    assert counters(model)["errors"] == 0


def test_a_lookup_that_outlasts_the_timeout_fails_once_and_leaves_the_link_open(one_rank, slow):
    model = one_rank.connect([worker := one_rank.listen(0, command=slowed)], timeout=2)
    slow(3)
    with pytest.raises(RankDownError, match="did not answer within 2 s"):
        one_rank.check(model)
    assert slow(0) == 1
    one_rank.check(model)
    assert worker.log().count("serving the launcher") == 1


def test_a_link_ends_though_a_large_request_is_stuck_in_it(one_rank):
    pair = [one_rank.listen(0) for _ in range(2)]
    wait_for(lambda: all(health(worker)[0] == 200 for worker in pair))
    with forwarder(*(pair[n].address for n in (0, 1, 0))) as service:
        model = one_rank.connect([service], timeout=2)
        pair[1].hang()
        with suppress(RankDownError):
            model(make_batch({"whole": [[7] * 4_000_000]}))
        workers(model).wait(60)
        one_rank.check(model)


def test_where_all_replicas_are_slow_few_requests_are_sent_twice(one_rank, slow):
    model = connected(one_rank, [one_rank.listen(0, command=slowed) for _ in range(2)])
    slow(0.06)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(one_rank.check, [model] * 100))
    assert 100 <= slow(0) <= 120
