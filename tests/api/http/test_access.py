import time
from unittest import mock

import pytest
from fastapi import Response
from fastapi.testclient import TestClient

from shardplan import Client, ServiceError
from shardplan_api._http.access import Access
from tests.support.processes import wait_for
from tests.support.server import Server
from tests.support.server_requests import code_of, request

TOKEN = "open-sesame:42"


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("secured"), token=TOKEN) as server:
        del server.http.headers["Authorization"]
        yield server


@pytest.mark.parametrize(
    "path",
    [
        *("/", "/plans", "/plans/0123456789ab", "/web/plans", "/web/edit", "/sign-in"),
        *("/docs", "/docs/files/swagger-ui.css", "/openapi.json", "/metrics"),
        *("/v1/plans", "/v1/topologies", "/healthz/"),
        *("/v1/fleets", "/v1/fleets/0123456789ab", "/fleets/0123456789ab"),
    ],
)
def test_everything_but_the_health_check_needs_the_token(secured, path):
    assert secured.http.get("/healthz").json() == {"status": "ok"}
    for method in ("GET", "POST"):
        assert code_of(secured.http.request(method, path)) == (401, "unauthorized")


@pytest.mark.parametrize(
    "header",
    [
        b"Bearer",
        b"Bearer open",
        TOKEN.encode(),
        b"Bearer \xe9",
        b"Basic \xe9",
        b"Basic a",
        b"Basic",
    ],
)
def test_a_wrong_token_is_refused(secured, header):
    reply = secured.http.get("/v1/plans", headers={b"Authorization": header})
    assert code_of(reply) == (401, "unauthorized")


def test_the_client_says_how_to_give_the_token(secured):
    with pytest.raises(ServiceError, match=r"Client\(url, token=") as caught:
        Client(secured.url).plan(request())
    assert caught.value.code == "unauthorized"
    assert Client(secured.url, TOKEN + "\n").plan(request()).groups
    assert TOKEN not in repr(secured.client)


def test_a_program_may_give_the_token_as_a_password(secured):
    assert 'Basic realm="shardplan"' in secured.http.get("/docs").headers["www-authenticate"]
    assert secured.http.get("/docs", auth=("anyone", TOKEN)).status_code == 200
    assert secured.http.get("/docs", auth=(TOKEN, "")).status_code == 401


def test_only_our_own_pages_may_post(secured):
    def status(**headers):
        reply = secured.http.post("/v1/plans", json=request(), auth=("", TOKEN), headers=headers)
        return reply.status_code

    assert status(Origin=secured.url) == status(**{"Sec-Fetch-Site": "same-origin"}) == 200
    assert status(Origin="null") == status(**{"Sec-Fetch-Site": "cross-site"}) == 403


def test_a_session_stands_for_the_token_until_it_expires(secured):
    def status(cookie, method="GET", path="/v1/plans", **headers):
        return secured.http.request(method, path, headers={"Cookie": cookie, **headers}).status_code

    reply = secured.http.post(
        "/sign-in", auth=("", TOKEN), headers={"Origin": "https://x", "Host": "x"}
    )
    secured.http.cookies.clear()
    cookie, *attributes = reply.headers["set-cookie"].split("; ")
    assert {"HttpOnly", "SameSite=lax", "Secure"} <= set(attributes)
    assert "sesame" not in cookie
    assert status(cookie) == 200
    assert status(cookie.replace("=", "=1")) == status(cookie[:-1]) == 401
    assert status(cookie, "POST", "/sign-in") == 401
    for path in ("/v1/plans", "/web/edit", "/sign-in", "/sign-out"):
        assert status(cookie, "POST", path, Origin="http://127.0.0.1:1") == 403

    def status_at(token, days):
        with mock.patch("time.time", return_value=time.time() + days * 86400):
            replica = TestClient(Access(Response(), token))
            return replica.get("/", headers={"Cookie": cookie}).status_code

    assert [status_at(TOKEN, 6), status_at(TOKEN, 8), status_at("another", 0)] == [200, 401, 401]


def test_the_token_never_reaches_the_log(secured):
    secured.client.plan(request())
    secured.http.get("/v1/plans", params={"token": TOKEN})
    request_id = secured.http.get(f"/v1/plans/{TOKEN}").headers["x-request-id"]
    wait_for(lambda: secured.log()[-1].get("request_id") == request_id)
    assert "sesame" not in secured.log_path.read_text()


def test_the_spec_differs_only_by_the_token(secured, server):
    spec = secured.http.get("/openapi.json", auth=("anyone", TOKEN)).json()
    assert spec["components"].pop("securitySchemes")["token"]["scheme"] == "bearer"
    for path in spec["paths"].keys() - {"/healthz"}:
        for operation in spec["paths"][path].values():
            assert operation.pop("security") == [{"token": []}]
            assert "unauthorized" in operation["responses"].pop("401")["description"]
    assert spec == server.http.get("/openapi.json").json()
