"""The client against a scripted server on loopback, which misbehaves as networks and proxies do."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shardplan import Client, InvalidRequestError, Request, ServiceError, make_plan
from tests.support.server_requests import request


@pytest.fixture(scope="module")
def plan():
    return make_plan(Request.parse(request()))


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("shardplan._client.sleep", taken.append)
    return taken


@pytest.fixture
def scripted():
    """Takes raw replies, and gives the URL of a server that sends one to each connection."""
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.wfile.write(replies.pop(0).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield lambda *raw: replies.extend(raw) or f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    assert not replies


def reply(status, body="", headers=""):
    return f"HTTP/1.1 {status} Status\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}"


def test_passing_faults_are_tried_again_after_growing_pauses(scripted, pauses, plan):
    whole = reply(200, plan.to_json())
    url = scripted("", whole[:-50], reply(502), reply(503, headers="Retry-After: 7\r\n"), whole)
    assert Client(url).plan(request()) == plan
    for pause, least in zip(pauses, [0.25, 0.5, 1, 7], strict=True):
        assert least <= pause <= 1.5 * least


def test_the_last_503_is_raised(scripted, pauses):
    url = scripted(*[reply(503, '{"code": "busy", "detail": "Too busy."}')] * 3)
    with pytest.raises(ServiceError, match=r"Too busy\. Tried 3 times") as caught:
        Client(url, retries=2).plan(request())
    assert (caught.value.status, caught.value.code, len(pauses)) == (503, "busy", 2)


def test_a_service_that_is_not_there_is_named(pauses):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(ServiceError, match=f"Cannot reach {url}.*shardplan serve"):
            Client(url).plan(request())
    assert len(pauses) == 6


@pytest.mark.parametrize(
    "raw",
    [
        reply(200, "<html>"),
        reply(200, "not gzip", "Content-Encoding: gzip\r\n"),
        reply(404, '{"detail": "Not Found"}'),
        reply(422, '{"code": "no_plan", "detail": ""}'),
        reply(500, "[]"),
        reply(302, headers="Location: /login\r\n"),
    ],
)
def test_another_kind_of_server_is_not_tried_again(scripted, pauses, raw):
    with pytest.raises(ServiceError, match="running shardplan service"):
        Client(scripted(raw)).plan(request())
    assert not pauses


def test_a_changed_plan_or_another_plan_is_not_accepted(scripted, plan):
    text = plan.to_json()
    client = Client(scripted(reply(200, text.replace("5000", "5004")), reply(200, text)))
    for plan_id in (plan.id, "0" * 64):
        with pytest.raises(ServiceError, match="cannot be used"):
            client.get(plan_id)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:8000",
        "ftp://x",
        "http://me:hunter2@x",
        "http://x:99999",
        "http://x:port",
        None,
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(InvalidRequestError, match="must be like http://") as caught:
        Client(url)
    assert "hunter2" not in str(caught.value)


def test_bad_arguments_are_refused_before_anything_is_sent(scripted):
    url = scripted()
    with pytest.raises(InvalidRequestError, match="hexadecimal"):
        Client(url).get("../../metrics")
    with pytest.raises(InvalidRequestError, match="not plain data"):
        Client(url).plan({"model": object()})
    for name, value in [("token", "two\nlines"), ("timeout", None), ("retries", -1)]:
        with pytest.raises(InvalidRequestError, match=name):
            Client(url, **{name: value})
