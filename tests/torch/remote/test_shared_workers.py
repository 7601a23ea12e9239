"""Workers that listen: many launchers, replicas, and draining."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread

import httpx
import psutil
import pytest

from shardplan import InvalidRequestError, RankDownError
from shardplan_torch import counters, reload, workers
from shardplan_torch._remote.address import parse_address, reserved
from tests.support.builders import plan_for, table_wise
from tests.support.cluster import farm, health, metric, replicas, states, topology
from tests.support.network import forwarder
from tests.support.processes import wait_for
from tests.support.publishing import publish, reaches
from tests.support.remote_models import MIXED, busy, check, cluster_of


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """One worker for each rank, for tests that leave them and the rows as they are."""
    with cluster_of(tmp_path_factory.mktemp("fleet")) as cluster:
        cluster.fleet = [cluster.listen(rank) for rank in (2, 0, 1)]
        yield cluster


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


def test_a_port_is_kept_from_others_while_its_worker_loads(one_rank):
    address = one_rank.free_address()
    with reserved(parse_address(address, "--listen"), "--listen"):  # as a worker that loads has it
        second = one_rank.listen(0, at=address)
        assert second.exit_status() == 2
        assert f"{address} is in use" in second.log()
        assert "loaded" not in second.log()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(parse_address(address, "connect"))


def test_a_worker_at_the_ipv6_wildcard_listens_on_both_families(one_rank):
    port = one_rank.free_address().partition(":")[2]
    worker = one_rank.listen(0, at=f"[::]:{port}")
    for host in ("127.0.0.1", "[::1]"):
        one_rank.check(one_rank.shard(rendezvous=None, connect=[f"{host}:{port}"]))
    assert health(worker) == (200, "ready\n")


def test_a_worker_behind_a_forwarder_is_waited_for_and_served_through_it(one_rank):
    inner = one_rank.free_address()
    with forwarder(inner) as outer, ThreadPoolExecutor(1) as thread:
        launch = thread.submit(one_rank.shard, rendezvous=None, connect=[outer.address])
        wait_for(lambda: outer.connections > 3 or launch.done())
        worker = one_rank.listen(0, at=inner)
        one_rank.check(launch.result())
        ports = psutil.Process(worker.pid).net_connections()
        assert len({c.laddr.port for c in ports}) == 2  # the other is that of its metrics


def test_no_call_fails_while_a_replica_behind_a_forwarder_drains_and_is_gone(one_rank):
    pair = [one_rank.listen(0) for _ in range(2)]
    wait_for(lambda: all(health(worker)[0] == 200 for worker in pair))
    with forwarder(*(worker.address for worker in pair)) as service:
        model = one_rank.connect([service])
        with busy(lambda: one_rank.check(model)):
            pair[1].signal(signal.SIGTERM)
            assert pair[1].exit_status() == 0
    with forwarder(*(worker.address for worker in pair)) as service:  # dead, alive, dead
        one_rank.check(one_rank.connect([service]))


def test_a_mesh_that_has_no_worker_yet_is_waited_for(one_rank):
    class Sidecar(BaseRequestHandler):
        def handle(self):
            self.request.recv(4096)
            self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with ThreadingTCPServer(("127.0.0.1", 0), Sidecar) as mesh:
        Thread(target=mesh.serve_forever, args=[0.05], daemon=True).start()
        address = "{}:{}".format(*mesh.server_address)
        with pytest.raises(RankDownError, match=r"no worker answers at .* after a wait of 2 s"):
            one_rank.shard(rendezvous=None, connect=[address], tls=False, connect_timeout=2)
        mesh.shutdown()


def test_a_launcher_ignores_the_proxy_in_its_environment(one_rank, monkeypatch):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://{one_rank.free_address()}")
    monkeypatch.setenv("no_proxy", "")
    one_rank.check(one_rank.connect([one_rank.listen(0)]))
