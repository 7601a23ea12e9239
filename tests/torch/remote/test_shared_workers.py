"""Workers that listen: many launchers, replicas, and draining."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import httpx
import numpy as np
import pytest

from shardplan import InvalidRequestError, RankDownError
from shardplan_torch import counters, reload, workers
from shardplan_torch._ranks.protocol import Job
from tests.support.builders import Table, plan_for, table_wise
from tests.support.cluster import farm, health, metric, states, topology
from tests.support.publishing import publish, reaches
from tests.support.remote_models import MIXED, TABLES, busy, check, cluster_of
from tests.support.server import wait_for


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """One worker for each rank, for tests that leave them and the rows as they are."""
    with cluster_of(tmp_path_factory.mktemp("fleet")) as cluster:
        cluster.fleet = [cluster.listen(rank) for rank in (2, 0, 1)]
        yield cluster


@pytest.fixture
def one_rank(tmp_path):
    with cluster_of(tmp_path, TABLES[:1], {"whole": table_wise(*farm(0))}) as cluster:
        cluster.check = lambda model: check(model, cluster.oracle, tables=TABLES[:1])
        yield cluster


def replicas(model, count):
    wait_for(lambda: counters(model)["replicas_up"] == count)


def test_a_launcher_that_hangs_or_dies_harms_no_other(fleet):
    model = fleet.connect(fleet.fleet)
    others = [fleet.launcher(**fleet.connecting(fleet.fleet)) for _ in range(2)]
    for other in others:
        other.call(check, fleet.oracle)
    links = metric(fleet.fleet[0], "shardplan_links")
    others[0].hang()
    others[1].kill()
    for seed in range(20):
        check(model, fleet.oracle, seed)
    wait_for(lambda: metric(fleet.fleet[0], "shardplan_links") == links - 1)
    others[0].resume()
    others[0].call(check, fleet.oracle)
    assert others[0].finish() == 0
    assert counters(model)["rank_errors"] == 0


def test_a_plan_with_the_same_placement_is_served_and_another_is_named(fleet):
    roomier = topology()
    roomier["device_groups"][1]["memory"] = "9GiB"
    same = plan_for(fleet.build(), MIXED, roomier)
    assert same.id != fleet.plan.id
    check(fleet.connect(fleet.fleet, plan=same), fleet.oracle)
    other = plan_for(fleet.build(), MIXED | {"whole": table_wise(*farm(1))}, topology())
    with pytest.raises(RankDownError, match=f"worker has plan {fleet.plan.id} .* plan {other.id}"):
        fleet.connect(fleet.fleet, plan=other)
    with pytest.raises(RankDownError, match=r"rank 1 .* every worker in `connect` serves another"):
        fleet.connect(fleet.fleet[:2])


def test_strangers_and_silent_connections_do_not_keep_a_launcher_out(fleet):
    wait_for(lambda: health(fleet.fleet[0])[0] == 200)
    host, port = fleet.fleet[0].address.split(":")
    with ExitStack() as held:
        for sent in [b"", b"GET / HTTP/1.1\r\n\r\n", b"{}\n", b"x" * 100_000] * 5:
            held.enter_context(socket.create_connection((host, int(port)))).sendall(sent)
        check(fleet.connect(fleet.fleet), fleet.oracle)
    assert "Traceback" not in fleet.fleet[0].log()
    assert httpx.get(f"{fleet.fleet[0].url}/other", trust_env=False).status_code == 404


def test_calls_are_spread_and_none_fails_in_a_rolling_restart(one_rank):
    pair = [one_rank.listen(0) for _ in range(2)]
    model = one_rank.connect(pair)
    replicas(model, 2)
    for _ in range(20):
        one_rank.check(model)
    assert all(5 <= metric(worker, "shardplan_lookups_total") <= 15 for worker in pair)
    with busy(lambda: one_rank.check(model), threads=2):
        for number in (signal.SIGTERM, signal.SIGKILL):
            for index, worker in enumerate(pair):
                worker.signal(number)
                assert worker.exit_status() == (0 if number == signal.SIGTERM else -number)
                pair[index] = one_rank.listen(0, at=worker.address)
                wait_for(lambda new=pair[index]: health(new)[0] == 200)
            if number == signal.SIGTERM:
                assert counters(model)["rank_errors"] == 0
    assert counters(model)["errors"] == 0
    for worker in pair:
        worker.kill()
    with pytest.raises(RankDownError, match="rank 0 of device group 'farm' is down"):
        one_rank.check(model)
    assert states(model) == ["down"]


def test_a_call_to_a_hung_replica_is_answered_by_the_other(one_rank):
    pair = [one_rank.listen(0) for _ in range(2)]
    model = one_rank.connect(pair, timeout=2)
    replicas(model, 2)
    pair[0].hang()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(one_rank.check, [model] * 8))
    replicas(model, 1)
    pair[0].resume()
    pair[1].kill()
    one_rank.check(model)


def test_a_name_stands_for_all_its_addresses_and_is_resolved_again(one_rank, monkeypatch):
    first = one_rank.listen(0)
    port = int(first.address.partition(":")[2])
    second = one_rank.listen(0, at=one_rank.free_address("127.0.0.2", port))
    listed, resolve = ["127.0.0.1"], socket.getaddrinfo

    def with_our_name(host, *rest, **options):
        hosts = listed if host == "farm.invalid" and not options.get("flags") else [host]
        return [found for each in hosts for found in resolve(each, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", with_our_name)
    model = one_rank.shard(rendezvous=None, connect=[f"farm.invalid:{port}", first.address])
    assert counters(model)["replicas_up"] == 1
    listed.append("127.0.0.2")
    replicas(model, 2)
    first.kill()
    one_rank.check(model)
    assert metric(second, "shardplan_ids_total") > 0
    workers(model).close()


def test_a_launcher_that_never_takes_its_answers_holds_only_some(tmp_path):
    tables = [Table("wide", dim=1024)]
    with cluster_of(tmp_path, tables, {"wide": table_wise(*farm(0))}, pooled=False) as cluster:
        worker = cluster.listen(0)
        (rank,) = cluster.connect([worker]).engine.ranks.values()
        job = Job(0, np.zeros(5000, np.int64), np.array([0, 5000]), None)
        with mock.patch.object(rank.replicas.callers[0].link, "receive"):
            for _ in range(30):  # of 20 MB each
                rank.start([job], True)
        wait_for(lambda: metric(worker, "shardplan_lookups_total") == 4)
        check(cluster.connect([worker]), cluster.oracle, tables=tables)
        assert metric(worker, "shardplan_lookups_total") == 5


def test_a_reload_moves_to_other_workers_and_another_plan_with_no_failed_call(cluster):
    model = cluster.connect(old := [cluster.listen(rank) for rank in range(3)])
    plan = plan_for(cluster.build(), MIXED | {"whole": table_wise(*farm(2))}, topology())
    plan.save(cluster.folder / "other.json")
    new = [cluster.listen(rank, plan_file=cluster.folder / "other.json") for rank in (0, 2)]
    reaches(model, publish(cluster.weights, cluster.oracle, "whole", list(range(100))))
    with busy(lambda: check(model, cluster.oracle), threads=2):
        with pytest.raises(RankDownError, match="refused at the handshake"):
            reload(model, plan)
        reload(model, plan, connect=[worker.address for worker in [*new, old[1]]])
        for worker in old[::2]:
            wait_for(lambda unused=worker: metric(unused, "shardplan_links") == 0)
            worker.kill()
        check(model, cluster.oracle)
        reload(model, plan_for(cluster.build(), dict.fromkeys(MIXED, table_wise(0)), topology()))
    assert [counters(model)[name] for name in ("errors", "replicas_up")] == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"connect": ["127.0.0.1"]}, "connect: is HOST:PORT"),
        ({"connect": 5}, "connect: is a list of workers"),
        ({"connect": ["127.0.0.1:1"], "rendezvous": "127.0.0.1:2"}, "pass one"),
    ],
)
def test_bad_arguments_of_shard(idle, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        idle.shard(**{"rendezvous": None} | options)


def test_bad_arguments_of_the_worker(fleet):
    taken = fleet.fleet[0]
    wait_for(lambda: health(taken)[0] == 200)
    for options, message in [
        ({"rendezvous": None}, "--listen: or --rendezvous is needed"),
        ({"rendezvous": None, "listen": taken.address}, f"--listen: {taken.address} is in use"),
        ({"metrics-port": taken.url.rpartition(":")[2]}, "--metrics-port: 127.0.0.1:"),
    ]:
        worker = fleet.start(0, **options)
        assert worker.exit_status() == 2
        assert message in worker.log()
