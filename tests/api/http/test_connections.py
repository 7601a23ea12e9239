"""Connections that stall, on a service that may open 256 files."""

import contextlib
import logging
import resource
import socket
import threading
import time
from functools import partial

import psutil
import pytest
from fastapi.responses import JSONResponse

from shardplan_api._http import connections
from shardplan_api._http.log import Throttle
from tests.support.processes import as_script, wait_for
from tests.support.server import Server
from tests.support.server_processes import suspend_searcher
from tests.support.server_requests import code_of, post

HALF_A_HEAD = b"GET /healthz HTTP/1.1\r\nHost: x\r\n"
NO_BODY = b"POST /v1/plans HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\n\r\n"


def with_few_files(words):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    as_script(words)


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("cramped"), "--workers", 1, start=with_few_files) as server:
        yield server


@pytest.fixture
def connect_to():
    with contextlib.ExitStack() as stack:

        def connect_to(address, text):
            connection = stack.enter_context(socket.create_connection(address, timeout=30))
            connection.sendall(text)
            return connection

        yield connect_to


@pytest.fixture
def connect(cramped, connect_to):
    return partial(connect_to, (cramped.http.base_url.host, cramped.http.base_url.port))


@pytest.fixture
def impatient(monkeypatch):
    """The address of a server in this process, which waits for headers a fifth as long."""
    monkeypatch.setattr(connections, "_HEADERS_S", connections._HEADERS_S / 5)
    options = {"lifespan": "off", "log_config": None, "timeout_keep_alive": 600}
    server = connections.LimitedServer(JSONResponse({}), 16, **options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        yield listener.getsockname()
        server.should_exit = True
        thread.join()


def _after_a_reply(connect):
    connection, reply = connect(HALF_A_HEAD + b"\r\n"), b""
    while not reply.endswith(b"}"):
        reply += (piece := connection.recv(4096))
        assert piece
    return connection


@pytest.mark.parametrize("text", [b"", HALF_A_HEAD, NO_BODY], ids=["silent", "head", "body"])
def test_stalled_connections_make_way_for_others(cramped, connect, text):
    for _ in range(400):
        connect(text)
    assert connect(HALF_A_HEAD + b"\r\n").recv(12) == b"HTTP/1.1 200"
    assert post(cramped).status_code == 200
    assert psutil.Process(cramped.process.pid).num_fds() < 256
    assert not [line for line in cramped.log() if line["level"] == "error"]


def test_beyond_the_limit_a_request_is_turned_away_and_none_in_hand_is_cut(cramped, connect):
    body = post(cramped).request.content.replace(b"1000", b"1001")
    searcher = suspend_searcher(cramped)
    text = NO_BODY.replace(b": 3", b": %d" % len(body)) + body
    waiting = [connect(text) for _ in range(cramped.log()[0]["connections"] - 1)]
    # Once the last connection has had a reply, the service has read all before it.
    waiting.append(_after_a_reply(connect))
    waiting[-1].sendall(text)
    assert code_of(cramped.http.get("/v1/topologies")) == (503, "busy")
    assert cramped.http.get("/healthz").status_code == 200
    searcher.resume()
    assert {connection.recv(12) for connection in waiting} == {b"HTTP/1.1 200"}
    for connection in waiting:
        connection.close()
    wait_for(lambda: len(psutil.Process(cramped.process.pid).net_connections()) < 10)
    assert cramped.http.get("/v1/topologies").status_code == 200


def test_unfinished_headers_are_closed_however_they_trickle(impatient, connect_to):
    connect = partial(connect_to, impatient)
    silent, trickling = connect(b""), connect(HALF_A_HEAD)
    second = _after_a_reply(connect)
    second.sendall(HALF_A_HEAD)

    def trickle():
        for _ in range(300):
            trickling.sendall(b"x")
            time.sleep(0.1)

    with pytest.raises(ConnectionError):
        trickle()
    assert silent.recv(1) == second.recv(1) == b""


def test_a_flood_of_bad_requests_writes_little(cramped, connect):
    before = len(cramped.log())
    for _ in range(100):
        assert connect(b"nonsense\r\n\r\n").recv(12) == b"HTTP/1.1 400"
    cramped.http.get("/" + "x" * 30_000)
    wait_for(lambda: cramped.log()[-1].get("status") == 404)
    assert len(cramped.log()) - before < 50
    assert len(cramped.log()[-1]["path"]) < 300


def test_the_log_says_how_many_lines_it_dropped(monkeypatch):
    def line(code):
        return logging.makeLogRecord({"levelno": logging.ERROR, "fields": {"code": code}})

    throttle, now = Throttle(), time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now)
    assert sum(throttle.filter(line("busy")) for _ in range(100)) == 20
    assert throttle.filter(line("internal_error"))
    now += 10
    assert throttle.filter(later := line("busy"))
    assert later.fields == {"code": "busy", "dropped": 80}
