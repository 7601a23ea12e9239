"""The queue, the deadline, dying workers and stopping, with real processes."""

import os
import socket
import sys

import psutil
import pytest

from shardplan import Client, ServiceError
from tests.support.processes import as_program, wait_for
from tests.support.server import Server
from tests.support.server_processes import has_ended, searchers, suspend_searcher, wait_for_searches
from tests.support.server_requests import code_of, post, post_fleet, request

SECRETS = {"SHARDPLAN_STORE": "secret.db", "PGPASSWORD": "secret"}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A folder at the front of the small service's import path."""
    return tmp_path_factory.mktemp("library")


@pytest.fixture(scope="module")
def small(tmp_path_factory, library):
    folder, options = tmp_path_factory.mktemp("small"), ("--workers", 1, "--queue", 1)
    environment = {**SECRETS, "PYTHONPATH": os.pathsep.join([str(library), *sys.path])}
    with Server(folder, *options, token="secret", environment=environment) as server:
        yield server


def test_64_launchers_together_cause_one_search(small, threads):
    before = small.metric("shardplan_searches_total")
    refused = small.metric("shardplan_requests_total", status="503")
    searcher = suspend_searcher(small)
    # Half of them spell the request another way.
    asked = [request(64), request(64, batch_size=256)] * 32
    plans = [threads.submit(small.client.plan, data) for data in asked]
    process = psutil.Process(small.process.pid)
    wait_for(lambda: len(process.net_connections()) > 64)
    searcher.resume()
    assert len({plan.result().id for plan in plans}) == 1
    assert small.metric("shardplan_searches_total") == before + 1
    assert small.metric("shardplan_requests_total", status="503") == refused


def test_a_full_queue_refuses_only_new_searches(small, threads):
    stored = post(small, 1).json()
    searcher = suspend_searcher(small)
    held = [threads.submit(post, small, rows) for rows in (2, 3)]
    wait_for_searches(small, running=1, waiting=1)

    refused = post(small, 4)
    assert code_of(refused) == (503, "busy")
    assert int(refused.headers["retry-after"]) >= 1
    assert post(small, 1, batch_size=256).json() == stored
    assert code_of(post(small, 0)) == (422, "invalid_request")
    assert small.http.get("/healthz").status_code == 200

    patient = threads.submit(small.client.plan, request(4))
    wait_for(lambda: small.metric("shardplan_requests_total", code="busy") >= 2)
    searcher.resume()
    assert [reply.result().status_code for reply in held] == [200, 200]
    assert patient.result().groups


def test_fleets_wait_in_the_same_queue_as_plans(small, threads):
    searcher = suspend_searcher(small)
    held = [threads.submit(post_fleet, small, 1), threads.submit(post, small, 11)]
    wait_for_searches(small, running=1, waiting=1)
    refused = post_fleet(small, 2)
    searcher.resume()
    assert [reply.result().status_code for reply in held] == [200, 200]
    assert code_of(refused) == (503, "busy")


def test_a_worker_that_dies_costs_one_request(small, threads):
    searcher = suspend_searcher(small)
    doomed = threads.submit(post, small, 5)
    wait_for_searches(small, running=1)
    behind = threads.submit(post, small, 6)
    wait_for_searches(small, waiting=1)
    searcher.kill()
    assert code_of(doomed.result()) == (503, "worker_died")
    assert behind.result().status_code == 200
    assert post(small, 5).status_code == 200


def _kill_the_idle_searcher(server):
    (searcher,) = searchers(server)
    searcher.kill()
    wait_for(lambda: not searcher.is_running())


def test_an_idle_worker_that_dies_costs_nothing(small):
    _kill_the_idle_searcher(small)
    assert post(small, 7).status_code == 200


def test_a_search_outlives_a_caller_that_gives_up(small):
    before = small.metric("shardplan_searches_total")
    searcher = suspend_searcher(small)
    with pytest.raises(ServiceError, match="longer timeout"):
        Client(small.url, small.token, timeout=0.3).plan(request(8))
    wait_for_searches(small, running=1)
    searcher.resume()
    assert small.client.plan(request(8)).groups
    assert small.metric("shardplan_searches_total") == before + 1


def test_the_deadline_ends_the_process_that_searches(tmp_path):
    with Server(tmp_path, "--workers", 1, "--deadline", 1.5) as server:
        searcher = suspend_searcher(server)
        with pytest.raises(ServiceError, match=r"deadline of 1\.5 s") as caught:
            server.client.plan(request())
        assert (caught.value.status, caught.value.code) == (504, "deadline_exceeded")
        assert has_ended(searcher)
        # On a loaded machine an honest search can miss so short a deadline too.
        wait_for(lambda: post(server).status_code == 200)


def _refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex((server.http.base_url.host, server.http.base_url.port)) != 0


def test_a_stop_finishes_the_requests_in_hand(tmp_path, threads):
    with Server(tmp_path, start=as_program) as server:  # a fork would skip Python's own exit
        workers = psutil.Process(server.process.pid).children()
        searcher = suspend_searcher(server)
        reply = threads.submit(post, server)
        wait_for_searches(server, running=1)
        # As systemd does it: to every process of the service.
        for process in (server.process, *workers):
            process.terminate()
        wait_for(lambda: _refuses_connections(server))
        searcher.resume()
        assert reply.result().status_code == 200
        assert server.process.exit_status(60) == 0
        assert all(map(has_ended, workers))
        assert {line["level"] for line in server.log()} == {"info"}


def _workers(server):
    return {
        worker.cmdline()[-1]: worker for worker in psutil.Process(server.process.pid).children()
    }


def test_workers_get_no_secret(small):
    for task in ("reading", "search"):
        assert not {"SHARDPLAN_TOKEN", *SECRETS} & _workers(small)[task].environ().keys()


def test_searches_yield_the_cores(small):
    nice = psutil.Process(small.process.pid).nice()
    found = {task: worker.nice() for task, worker in _workers(small).items()}
    assert found == {"reading": nice, "search": min(nice + 5, 19)}


def test_a_new_worker_imports_nothing_from_the_working_directory(small):
    small.log_path.with_name("numpy.py").write_text("raise SystemExit")
    _kill_the_idle_searcher(small)
    assert post(small, 9).status_code == 200


def test_a_worker_that_cannot_start_costs_one_request(small, library):
    (library / "numpy.py").write_text("raise SystemExit")
    _kill_the_idle_searcher(small)
    refused = post(small, 10)
    (library / "numpy.py").unlink()
    assert code_of(refused) == (503, "worker_died")
    assert "as it started" in refused.json()["detail"]
    assert post(small, 10).status_code == 200
