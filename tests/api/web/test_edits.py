"""The texts that the service gives the editor. Each is the right request, and keeps its look."""

import json
import random
from functools import partial
from pathlib import Path

import pytest
import yaml

from shardplan import NoPlanError, Plan, Request, make_plan
from shardplan._documents.read import read_source
from shardplan._documents.rewrite import rewritten
from shardplan._documents.yaml_text import to_yaml
from shardplan._schema import concise
from shardplan_api._planning import jobs
from shardplan_api._store.stored import StoredPlan
from tests.support import CONFIGS
from tests.support.pictures import hostile, mixed, table
from tests.support.server_requests import code_of

RELEASED = Path(__file__).parents[2] / "release" / "88369fe"
MODEL = """\
model:   # 模型 😀
  modules:
  - kind: embedding_bag
    tables:
    - name: 007    # an agent
      num_embeddings: 1_000_000_000
      embedding_dim: 128
      data_type: fp16
    - {name: a/b, num_embeddings: 3000, embedding_dim: 64}
"""
GROUPS = """\
topology:
  device_groups:
    # the GPUs
    - name: gpu
      compute_device: cuda
      world_size: 2
      devices: [0, 1]
      memory: 100GiB   # each
      reserve: 10%
constraints:
  "007":
    device_group: gpu   # must be quick
    sharding_types:
    - column_wise
    - table_wise
"""


def edit(server, text, **change):
    return server.http.post("/web/edit", json={"text": text, **change})


def read(server, text):
    """The filled-in request that the service would plan."""
    return json.loads(jobs.read(StoredPlan, text.encode(), server.client.topologies()).request_json)


@pytest.mark.parametrize(
    "text",
    [
        MODEL + GROUPS,
        MODEL + "topology: one_gpu  # named\nconstraints: {'*': {device_group: gpu}}",
        json.dumps(read_source(MODEL + GROUPS, "").data, indent="\t"),
    ],
    ids=["yaml", "named", "json"],
)
def test_each_remedy_gives_the_request_that_it_was_tried_on(server, text):
    request = Request.parse(read(server, text))
    with pytest.raises(NoPlanError) as refused:
        make_plan(request)
    assert len(refused.value.remedies) >= 2
    for remedy in refused.value.remedies:
        changed = edit(server, text, remedy=remedy.model_dump(mode="json")).json()["text"]
        assert read(server, changed) == remedy.apply(request).model_dump(mode="json")
        assert changed.splitlines()[:7] == text.splitlines()[:7]
        assert changed.count("#") >= text.count("#") - 1
        assert len(changed) < len(text) + 300


def test_a_plan_is_refused_as_a_request_with_one_error(server):
    (error,) = server.http.post("/v1/plans", content=mixed().to_json()).json()["errors"]
    assert error["message"].startswith("is a plan, not a request")


def test_a_plans_file_that_is_cut_short_does_not_replace_the_text(server):
    file = {"name": "plan.json", "text": mixed().to_json()[:900]}
    assert "ends too early" in edit(server, MODEL, files=[file]).json()["detail"]


@pytest.mark.parametrize("body", [b"", b"[]", b"topology: [1]", b'{"topology": "\\ud800"}'])
def test_a_text_that_is_not_a_request_names_no_topology(server, body):
    assert server.http.post("/web/topology", content=body).json() == {"name": None}


def test_an_unknown_topology_hides_no_other_error(server):
    reply = server.http.post("/v1/plans", content=MODEL + "topology: one_gpus\nbatch_sise: 8\n")
    assert [error["line"] for error in reply.json()["errors"]] == [10, 11]


def test_a_change_to_one_use_of_an_alias_leaves_the_other():
    changed = rewritten("a: &same {x: 1}\nb: *same\n", {"a": {"x": 2}, "b": {"x": 1}})
    assert yaml.safe_load(changed) == {"a": {"x": 2}, "b": {"x": 1}}


def _value(draw, depth):
    if depth and draw.random() < 0.7:
        members = {draw.choice("abcde"): _value(draw, depth - 1) for _ in range(draw.randrange(4))}
        return members if draw.random() < 0.6 else list(members.values())
    return draw.choice([None, 2, 0.5, "007", "a: b", "é😀", "two\nlines", ""])


def _mutated(draw, value):
    if not isinstance(value, dict | list) or draw.random() < 0.1:
        return _value(draw, 2) if draw.random() < 0.3 else value
    if isinstance(value, list):
        return [*(_mutated(draw, item) for item in value), *[_value(draw, 1)] * draw.randrange(2)]
    kept = {key: _mutated(draw, item) for key, item in value.items() if draw.random() < 0.8}
    return kept | ({"z": _value(draw, 2)} if draw.random() < 0.3 else {})


@pytest.mark.parametrize(
    "write", [to_yaml, yaml.safe_dump, partial(json.dumps, ensure_ascii=False)]
)
def test_any_change_is_made_in_place(write):
    draw, first = random.Random(1), {"a": "kept"}
    for _ in range(300):
        old = {"b": _value(draw, 3), "c": _value(draw, 3)}
        new = first | {key: _mutated(draw, value) for key, value in old.items()}
        text = write(first | old).replace(": ", ":    ", 1)
        changed = rewritten(text, new)
        assert read_source(changed, "").data == new
        assert ":    " in changed, (text, new)


def test_a_file_that_is_not_whole_takes_the_rest_from_the_editor(server):
    one_gpu = (CONFIGS / "topologies" / "one_gpu.yaml").read_text()
    reply = edit(server, MODEL + GROUPS, files=[{"name": "one_gpu.yaml", "text": one_gpu}]).json()
    assert reply["kept"] == ["model", "constraints"]
    assert reply["text"] == MODEL + GROUPS[GROUPS.index("constraints") :] + one_gpu


@pytest.mark.parametrize("text", [MODEL + GROUPS, "model: [broken", '{"model": 1, "topology": 2}'])
def test_a_whole_or_a_broken_file_opens_as_it_is(server, text):
    reply = edit(server, "batch_size: 8", files=[{"name": "a.yaml", "text": text}])
    assert reply.json() == {"text": text, "kept": []}


@pytest.mark.parametrize(
    "change",
    [
        {"text": "model: [broken", "topology": "one_gpu"},
        {
            "text": MODEL + GROUPS,
            "remedy": {"description": "", "patch": [{"path": "/a/b", "value": 1}]},
        },
        {"text": "\ud800", "topology": "one_gpu"},
        {"text": ""},
        {},
    ],
)
def test_a_change_that_cannot_be_made_is_refused(server, change):
    reply = server.http.post("/web/edit", content=json.dumps(change))
    assert code_of(reply) == (422, "invalid_request")


def _unusual():
    data = read_source(MODEL + GROUPS, "").data
    data["model"]["modules"][0]["output_device"] = {"device_group": "gpu", "rank": 1}
    data["model"]["modules"][0]["tables"][1] |= {"feature_names": ["x"], "max_pooling_factors": 2}
    hardware = {"preset": "l4", "peer_link": {"gb_per_s": 3}}
    group = {"devices": [3, 1], "memory": ["1.5GiB", "1000000007B"], "hardware": hardware}
    data["topology"]["device_groups"][0] |= group
    return Request.parse(data)


@pytest.mark.parametrize(
    "make",
    [
        _unusual,
        lambda: mixed().request,
        lambda: hostile().request,
        lambda: Plan.load(RELEASED / "replan.json").request,
        lambda: Request.load(CONFIGS / "models/taobao_din.yaml", RELEASED / "calibrated.yaml"),
    ],
)
def test_a_stored_request_without_its_defaults_is_the_same_request(make):
    request = make()
    assert Request.model_validate_json(to_yaml(concise(request))).to_json() == request.to_json()


def test_a_stored_request_has_no_default_and_has_its_units():
    groups = [{"name": "gpu", "compute_device": "cuda", "memory": "5657.6GiB", "hardware": "l4"}]
    data = {"model": {"modules": [{"kind": "embedding", "tables": [table("t")]}]}}
    data["topology"] = {"device_groups": groups}
    assert concise(Request.parse(data)) == data


@pytest.mark.parametrize(
    "sizes",
    [
        {"memory": "22GiB", "reserve": "10%"},
        {"memory": "24GB", "reserve": "500MB"},
        {"memory": "23028MiB"},
        {"memory": 26_426_656_522},
        {"memory": "1024TiB"},
    ],
)
def test_a_stored_requests_sizes_are_spelt_as_they_were_written(sizes):
    topology = {"device_groups": [{"name": "a", "compute_device": "cpu", **sizes}]}
    model = {"modules": [{"kind": "embedding", "tables": [table("t")]}]}
    (group,) = concise(Request(model=model, topology=topology))["topology"]["device_groups"]
    assert sizes.items() <= group.items()
