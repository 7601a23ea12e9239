"""A program that was written against the release goes on working."""

import json

import pytest

from tests.release.surface import KEPT, PACKAGES, command_surface, python_surface

RELEASED = json.loads((KEPT / "surface.json").read_text())
# Each of these is a promise too, so `__all__` grows only by a line here.
EXPORTED_SINCE = {
    f"shardplan.{cause}Error"
    for cause in ("Batch", "Device", "Model", "RankDown", "Setup", "Sharding", "Weights")
} | {f"shardplan_torch.{name}" for name in ("metrics", "publish_rows", "reload")}
EXPORTED_SINCE |= {f"shardplan_torch.{name}" for name in ("Publisher", "load_dense", "one_version")}
EXPORTED_SINCE |= {"shardplan_torch.save_compiled", "shardplan_torch.choose_data_types"}
EXPORTED_SINCE |= {f"shardplan.{name}" for name in ("Fleet", "FleetRequest", "size_fleet")}
# CHANGELOG.md has the upgrade step for each.
REMOVED = {"workers: accept_loss", "workers: missed_rows"}
KEYWORD_KINDS = ("KEYWORD_ONLY", "VAR_KEYWORD")


def test_the_packages_export_what_was_promised_and_no_more():
    exported = {f"{name}.{x}" for name, package in PACKAGES.items() for x in package.__all__}
    assert exported == {x for x in RELEASED if x.split(".")[0] in PACKAGES} | EXPORTED_SINCE
    assert all(getattr(p, name).__doc__ for p in PACKAGES.values() for name in p.__all__)


def test_every_member_is_there_and_takes_the_calls_that_it_took():
    surface = python_surface()
    for name, released in RELEASED.items():
        if name.startswith("shardplan ") or name in REMOVED:
            continue
        assert name in surface
        assert (surface[name] is None) == (released is None), name
        if released:
            positional = [p for p in released if p[1] not in KEYWORD_KINDS]
            assert surface[name][: len(positional)] == positional, name
            assert all(parameter in surface[name] for parameter in released), name
        added = [p for p in surface[name] or () if p not in released]
        assert all(default is not None for _, _, default in added), name


def test_every_command_takes_the_arguments_that_it_took():
    surface = json.loads(json.dumps(command_surface()))
    released = {name: flag for name, flag in RELEASED.items() if name.startswith("shardplan ")}
    released["shardplan worker --rendezvous"] |= {"required": False}  # --listen may stand for it
    assert {name: surface.get(name, "gone") for name in released} == released
    added = [name for name in surface.keys() - released if name.rpartition(" ")[0] in released]
    assert not [name for name in added if surface[name] and surface[name]["required"]]


@pytest.mark.parametrize(
    "route",
    [
        *("POST /v1/plans", "GET /v1/plans?limit=1&before=9", "GET /v1/plans/ID"),
        *("GET /v1/topologies", "GET /healthz", "HEAD /healthz", "GET /metrics"),
        *("GET /", "GET /plans/ID", "GET /plans/ID/tables/0"),
        *("GET /docs", "GET /openapi.json"),
    ],
)
def test_every_route_answers(server, route):
    body = (KEPT / "request.yaml").read_bytes()
    plan_id = server.http.post("/v1/plans", content=body).json()["id"]
    method, path = route.replace("ID", plan_id).split()
    reply = server.http.request(method, path, content=body if method == "POST" else None)
    assert reply.status_code == 200


def test_the_openapi_document_has_every_reply_and_field_that_it_had(server):
    released = json.loads((KEPT / "openapi.json").read_text())
    document = server.http.get("/openapi.json").json()
    for route, statuses in released["routes"].items():
        method, path = route.split()
        assert set(statuses) <= set(document["paths"][path][method.lower()]["responses"]), route
    for name, fields in released["fields"].items():
        assert set(fields) <= set(document["components"]["schemas"][name]["properties"]), name
