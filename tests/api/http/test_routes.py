"""What the service answers, through a real uvicorn process."""

import json
import socket

import pytest
import yaml

from shardplan import InvalidRequestError, NoPlanError, Request, ServiceError, Topology, make_plan
from tests.support import CONFIGS
from tests.support.processes import wait_for
from tests.support.server_requests import code_of, post, request


def test_the_service_gives_the_local_plan_byte_for_byte(server):
    asked = Request.parse(request())
    local = make_plan(asked)
    assert server.client.plan(asked) == local
    assert server.client.get(local.id) == local
    for encoding in ("gzip", "identity", "gzip;q=0"):
        reply = server.http.get(f"/v1/plans/{local.id}", headers={"Accept-Encoding": encoding})
        assert reply.text == local.to_json()
        assert ("content-encoding" in reply.headers) == (encoding == "gzip")


def test_every_spelling_of_a_request_shares_one_search(server):
    data = request(1001)
    bodies = [
        json.dumps(data).encode(),
        json.dumps(data, indent=2, sort_keys=True).encode("utf-16"),
        yaml.safe_dump(data).replace("\n", "\r\n").encode("utf-8-sig"),
        Request.parse(data).to_json().encode(),
    ]
    before = server.metric("shardplan_searches_total")
    assert len({server.http.post("/v1/plans", content=body).json()["id"] for body in bodies}) == 1
    assert server.metric("shardplan_searches_total") == before + 1


def test_a_previous_plan_can_be_sent_whole(server):
    first = server.client.plan(request())
    asked = request(2000, previous=first)
    assert server.client.plan(asked) == make_plan(Request.parse(asked))


def test_bad_input_raises_what_it_would_locally(server):
    data = request(0, batch_sise=1)
    with pytest.raises(InvalidRequestError) as local:
        Request.parse(data)
    with pytest.raises(InvalidRequestError) as remote:
        server.client.plan(data)
    assert remote.value.problems == local.value.problems
    assert "model.modules[0].tables[0].num_embeddings" in str(remote.value)


def test_a_fault_in_a_body_comes_with_its_line(server):
    text = yaml.safe_dump(request()) + "batch_size: many\n"
    reply = server.http.post("/v1/plans", content=text)
    assert code_of(reply) == (422, "invalid_request")
    (error,) = reply.json()["errors"]
    assert (error["path"], error["line"]) == ("batch_size", text.count("\n"))


def test_no_plan_carries_the_whole_refusal(server):
    asked = Request.parse(request(100_000_000))
    with pytest.raises(NoPlanError) as local:
        make_plan(asked)
    with pytest.raises(NoPlanError) as remote:
        server.client.plan(asked)
    assert remote.value.refusal == local.value.refusal
    assert remote.value.needed_bytes > remote.value.available_bytes > 0
    assert server.client.plan(remote.value.remedies[0].apply(asked)).groups
    assert code_of(post(server, 100_000_000)) == (422, "no_plan")


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"null", b"{", b"\xff\x00\xfe", b'{"\\ud800": 1}', b'{"topology": "\\ud800"}'],
)
def test_a_body_that_is_no_request_is_refused(server, body):
    assert code_of(server.http.post("/v1/plans", content=body)) == (422, "invalid_request")


def _many_tables(count):
    data = request()
    data["model"]["modules"][0]["tables"] = [
        {"name": f"t{index}", "num_embeddings": 1, "embedding_dim": 4} for index in range(count)
    ]
    return json.dumps(data)


def _many_ranks(count):
    data = request()
    data["topology"]["device_groups"][0]["world_size"] = count
    return json.dumps(data)


def _many_aliases():
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["a0: &a0 [1]", *lines])


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (lambda: "[" * 100_000, "nest"),
        (_many_aliases, "alias"),
        (lambda: _many_tables(50_001), "50,000"),
        (lambda: _many_ranks(10**9), "4,096"),
        (lambda: json.dumps(request(10**30)), "limit"),
    ],
    ids=["nesting", "aliases", "tables", "ranks", "rows"],
)
def test_a_request_past_a_limit_is_refused_by_its_name(server, body, named):
    reply = server.http.post("/v1/plans", content=body())
    assert code_of(reply) == (422, "invalid_request")
    assert named in reply.json()["detail"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    address = server.http.base_url
    with socket.create_connection((address.host, address.port), timeout=60) as connection:
        connection.sendall(
            b"POST /v1/plans HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_large_body_is_refused_with_or_without_a_stated_length(server):
    reply = server.http.post("/v1/plans", content=(b" " * (1 << 20) for _ in range(33)))
    assert code_of(reply) == (413, "too_large")
    with pytest.raises(InvalidRequestError, match="32 MiB"):
        server.client.plan({"model": " " * (33 << 20)})


def test_a_named_topology_gives_the_plan_of_its_file(server):
    topology = Topology.load(CONFIGS / "topologies" / "cpu_ci.yaml")
    assert server.client.topologies()["cpu_ci"] == topology
    named = server.client.plan(request(topology="cpu_ci"))
    assert named == make_plan(Request.parse(request(topology=topology)))
    with pytest.raises(InvalidRequestError, match="did you mean 'cpu_ci'"):
        server.client.plan(request(topology="cpu-ci"))


def test_a_request_cannot_name_a_file(server, tmp_path):
    file = tmp_path / "mine.json"
    Topology.parse(request()["topology"]).save(file)
    group = {**request()["topology"]["device_groups"][0], "hardware": str(file)}
    for change in [
        {"topology": str(file)},
        {"topology": str(file.with_suffix(""))},
        {"topology": "../topologies/cpu_ci"},
        {"topology": {"device_groups": [group]}},
        {"previous": str(file)},
        {"model": str(file)},
    ]:
        assert code_of(post(server, **change)) == (422, "invalid_request")


def test_what_is_not_there_gets_a_problem_document(server):
    assert code_of(server.http.get("/v1/plans/%00")) == (404, "not_found")
    assert code_of(server.http.get("/v2")) == (404, "not_found")
    assert code_of(server.http.get("/v1/plans?limit=0")) == (422, "invalid_request")
    refused = server.http.delete("/v1/plans")
    assert code_of(refused) == (405, "method_not_allowed")
    assert refused.headers["allow"] == "GET, POST"
    with pytest.raises(ServiceError, match="has no plan") as caught:
        server.client.get("0" * 64)
    assert (caught.value.status, caught.value.code) == (404, "not_found")


def test_the_examples_in_the_spec_work(server):
    operation = server.http.get("/openapi.json").json()["paths"]["/v1/plans"]["post"]
    examples = operation["requestBody"]["content"]["application/json"]["examples"]
    replies = {name: server.http.post("/v1/plans", json=e["value"]) for name, e in examples.items()}
    refused = replies.pop("too_big")
    assert code_of(refused) == (422, "no_plan")
    assert refused.json()["remedies"]
    assert {reply.status_code for reply in replies.values()} == {200}
    assert server.http.get("/docs").status_code == 200


def test_each_request_has_one_log_line_and_one_count(server):
    labels = {"method": "POST", "route": "/v1/plans", "status": "200"}
    before = server.metric("shardplan_requests_total", **labels)
    reply = post(server)
    request_id = reply.headers["x-request-id"]
    (line,) = wait_for(lambda: [x for x in server.log() if x.get("request_id") == request_id])
    assert (line["method"], line["path"], line["status"]) == ("POST", "/v1/plans", 200)
    assert line["plan_id"] == reply.json()["id"]
    assert server.metric("shardplan_requests_total", **labels) == before + 1


def test_a_client_adds_no_label_of_its_own(server):
    server.http.request("PROPFIND", "/made-up")
    server.http.get("/v1/plans/made-up")
    text = server.http.get("/metrics").text
    assert 'route="/v1/plans/{plan_id}"' in text
    assert "made-up" not in text
    assert "PROPFIND" not in text
