"""Fleets through a real service. What they share with plans is tested beside that of plans."""

import json

import pytest
import yaml

from shardplan import FleetRequest, InvalidRequestError, NoPlanError, size_fleet
from tests.support.processes import wait_for
from tests.support.server_requests import code_of, fleet_request, post_fleet, request


@pytest.fixture(scope="module")
def fleet(server):
    return server.client.size(fleet_request())


def test_the_service_gives_the_local_fleet(fleet):
    assert fleet.to_json() == size_fleet(FleetRequest.parse(fleet_request())).to_json()


@pytest.mark.parametrize(("digits", "encoding"), [(64, "gzip"), (12, "identity")])
def test_a_stored_fleet_comes_back_byte_for_byte(server, fleet, digits, encoding):
    path = f"/v1/fleets/{fleet.id[:digits]}"
    assert server.http.get(path, headers={"Accept-Encoding": encoding}).text == fleet.to_json()


def test_a_reply_says_where_its_fleet_is_stored(server, fleet):
    assert post_fleet(server).headers["content-location"] == f"/v1/fleets/{fleet.id}"


def test_a_fleets_plan_is_stored_as_any_plan(server, fleet):
    assert server.client.get(fleet.plan.id) == fleet.plan


def test_every_spelling_of_a_request_shares_one_search(server):
    data = fleet_request(201)
    bodies = [json.dumps(data), yaml.safe_dump(data), FleetRequest.parse(data).to_json()] * 2
    before = server.metric("shardplan_searches_total")
    ids = {server.http.post("/v1/fleets", content=body).json()["id"] for body in bodies}
    assert (len(ids), server.metric("shardplan_searches_total")) == (1, before + 1)


@pytest.mark.parametrize(
    ("data", "right", "wrong", "field"),
    [(fleet_request(), "fleets", "plans", "machines"), (request(), "plans", "fleets", "topology")],
)
def test_a_body_that_one_route_answered_is_refused_by_the_other(server, data, right, wrong, field):
    server.http.post(f"/v1/{right}", json=data).raise_for_status()
    errors = server.http.post(f"/v1/{wrong}", json=data).json()["errors"]
    assert [error["path"] for error in errors] == [field]


def test_a_plans_id_finds_no_fleet(server, fleet):
    assert code_of(server.http.get(f"/v1/fleets/{fleet.plan.id}")) == (404, "not_found")


def test_a_fault_in_a_body_comes_with_its_line(server):
    text = yaml.safe_dump(fleet_request()) + "spare: many\n"
    (error,) = server.http.post("/v1/fleets", content=text).json()["errors"]
    assert (error["path"], error["line"]) == ("spare", text.count("\n"))


def test_bad_input_raises_what_it_would_locally(server):
    with pytest.raises(InvalidRequestError) as local:
        FleetRequest.parse(data := fleet_request(-1, spair=1))
    with pytest.raises(InvalidRequestError) as remote:
        server.client.size(data)
    assert remote.value.problems == local.value.problems


def test_a_large_body_is_refused(server):
    reply = server.http.post("/v1/fleets", content=(b" " * (1 << 20) for _ in range(33)))
    assert code_of(reply) == (413, "too_large")


def test_a_refusal_brings_the_client_the_nearest_target(server):
    asked = FleetRequest.parse(fleet_request(p99_ms=1))
    with pytest.raises(NoPlanError, match=r"^No fleet of these machines") as refused:
        server.client.size(asked)
    (remedy,) = refused.value.remedies
    assert server.client.size(remedy.apply(asked)).request.traffic.p99_ms > 4


def test_the_example_in_the_spec_has_a_fleet(server):
    operation = server.http.get("/openapi.json").json()["paths"]["/v1/fleets"]["post"]
    (example,) = operation["requestBody"]["content"]["application/json"]["examples"].values()
    assert server.client.size(example["value"]).pools


def test_the_log_names_the_fleet(server, fleet):
    request_id = post_fleet(server).headers["x-request-id"]
    (line,) = wait_for(lambda: [x for x in server.log() if x.get("request_id") == request_id])
    assert line["fleet_id"] == fleet.id


def test_the_metrics_count_the_route(server):
    labels = {"method": "POST", "route": "/v1/fleets", "status": "200"}
    before = server.metric("shardplan_requests_total", **labels)
    post_fleet(server)
    assert server.metric("shardplan_requests_total", **labels) == before + 1
