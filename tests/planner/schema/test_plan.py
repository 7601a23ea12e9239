import copy
import json
import os
import pickle
import stat

import pytest
import yaml
from pydantic import TypeAdapter

from shardplan import Plan, Request
from tests.support.documents import (
    full_request,
    places,
    plan_of,
    refusal,
    replaced,
    request,
    resealed,
    table,
)


@pytest.fixture(scope="module")
def plan():
    return plan_of(full_request())


@pytest.fixture
def stored(plan):
    return json.loads(plan.to_json())


def test_the_id_is_the_hash_of_the_json(plan, stored):
    assert plan.id == resealed(stored)["id"]
    assert stored == plan.model_dump(mode="json") == json.loads(plan.model_dump_json())
    assert stored.keys() - plan.model_dump(exclude={"id"}).keys() == {"id"}


@pytest.mark.parametrize("name", ["plan.json", "plan.yaml", "plan"])
def test_a_saved_plan_loads_equal(tmp_path, name):
    names = ["no", "007", "1e-05", "null", "商品 😀", "\x1b[2J\x9b\u2028\x85", " a: #b\n", "<<"]
    made = plan_of(full_request() | request([table(n) for n in names], constraints={"<<": {}}))
    made.save(tmp_path / name)
    assert Plan.load(tmp_path / name) == made
    text = (tmp_path / name).read_text("utf-8")
    assert text.startswith("format_version: 2\n" if name.endswith("yaml") else "{")
    assert "商品" in text
    assert text.replace("\n", "").isprintable()


def test_saved_yaml_is_ordinary_yaml(tmp_path):
    made = Request.parse(request([table("no"), table("007")]))
    made.save(tmp_path / "request.yml")
    assert Request.parse(yaml.safe_load((tmp_path / "request.yml").read_text())) == made


def test_every_way_of_building_gives_an_equal_plan(plan, stored):
    others = [
        Plan(**stored),
        Plan(**dict(plan)),
        Plan.model_validate(plan.model_dump()),
        Plan.model_validate_json(json.dumps(stored, sort_keys=True, indent=4)),
        pickle.loads(pickle.dumps(plan)),
        copy.deepcopy(plan),
    ]
    for other in others:
        assert (other, hash(other), other.to_json()) == (plan, hash(plan), plan.to_json())


def test_any_edit_is_noticed(stored):
    for steps in places(stored):
        if steps and steps != ("format_version",):
            error = refusal(Plan.parse, replaced(stored, steps, "edited"))
            assert "id: does not match the plan's content" in str(error)
    del stored["request"]["target"]  # a default would put it back
    assert "was edited" in str(refusal(Plan, **stored))


@pytest.mark.parametrize("name", ["plan.json", "plan.yaml"])
def test_a_file_cut_anywhere_is_noticed(plan, tmp_path, name):
    path = tmp_path / name
    plan.save(path)
    content = path.read_bytes().rstrip()
    for length in [*range(0, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:length])
        assert str(refusal(Plan.load, path)).startswith(str(path))


def with_future_fields(node, key=None):
    if isinstance(node, list):
        return [with_future_fields(child) for child in node]
    if not isinstance(node, dict):
        return node
    added = {} if key == "constraints" else {"future": [1, {"x": 2.0}]}
    return {name: with_future_fields(child, name) for name, child in node.items()} | added


@pytest.mark.parametrize("name", ["plan.json", "plan.yaml"])
def test_unknown_fields_are_ignored_and_kept(plan, stored, write, tmp_path, name):
    future = resealed(with_future_fields(stored))
    loaded = Plan.load(write(json.dumps(future), "future.json"))
    assert (loaded.request, loaded.groups, loaded.ranks) == (plan.request, plan.groups, plan.ranks)
    pickle.loads(pickle.dumps(loaded)).save(tmp_path / name)
    assert json.loads(Plan.load(tmp_path / name).to_json()) == future
    assert json.loads(TypeAdapter(Plan).dump_json(loaded)) == future
    assert "unknown field" in str(refusal(Request.parse, future["request"]))


def test_a_plan_with_only_the_first_fields_opens():
    shard = {"module": "sparse", "table": "a", "rank": 0, "offsets": [0, 0], "sizes": [1000, 16]}
    load = {"weight_bytes": 32000, "buffer_bytes": 0, "capacity_bytes": 2**34, "latency_us": 1}
    shards = [shard | {"bytes": 32000}]
    stored = resealed(
        {
            "format_version": 1,
            "request": request([table("a")]),
            "groups": [{"sharding_type": "table_wise", "device_group": "gpu", "shards": shards}],
            "ranks": [{"device_group": "gpu", "rank": 0} | load],
            "latency_us": 2,
            "lower_bound_us": 0.0,
        }
    )
    opened = Plan.parse(stored)
    assert (opened.request.batch_size, opened.groups[0].shards[0].bytes) == (256, 32000)
    assert Plan.model_validate_json(opened.to_json()) == opened
    assert json.loads(opened.model_copy(update={"latency_us": 3.0}).to_json())["latency_us"] == 3


def test_a_newer_format_says_so_before_anything_else():
    newer = {"format_version": 3, "id": "unknown", "placement": {}}
    assert "format 3, which is newer" in str(refusal(Plan.parse, newer))
    assert "upgrade shardplan" in str(refusal(Request.parse, request(previous=newer)))


def test_a_plan_and_a_request_are_told_apart(plan, write):
    assert "looks like a request" in str(refusal(Plan.parse, request()))
    assert "is a plan, not a request" in str(refusal(Request.load, write(plan.to_json())))


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("table", "c", "no table 'sparse:c'"),
        ("rank", 2, "no rank 2"),
        ("offsets", [1, 0], "outside"),
    ],
)
def test_a_shard_must_belong_to_the_plans_own_request(stored, field, value, words):
    stored["groups"][0]["shards"][0][field] = value
    (problem,) = refusal(Plan.parse, resealed(stored)).problems
    assert problem.path == "groups[0].shards[0]"
    assert words in problem.message


def test_previous_keeps_only_the_id_and_the_groups(plan, stored):
    for given in (plan, stored, plan.model_dump(), with_future_fields(stored)):
        dumped = json.loads(Request(**request(), previous=given).to_json())
        assert dumped["previous"] == {"id": plan.id, "groups": stored["groups"]}
    assert "must be a plan's content" in str(refusal(Request, **request(), previous="plan.json"))


def test_a_failed_save_leaves_the_old_file(plan, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "plan.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert str(refusal(plan.save, path)) == f"{path}: cannot be written: No space left on device"
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
    assert "Is a directory" in str(refusal(plan.save, tmp_path))
    assert "No such file" in str(refusal(plan.save, tmp_path / "absent" / "plan.json"))


def test_saving_keeps_links_modes_and_pipes(plan, tmp_path):
    target, link, pipe = tmp_path / "target", tmp_path / "link", tmp_path / "pipe"
    target.touch(0o600)
    link.symlink_to(target)
    plan.save(link)
    assert link.is_symlink()
    assert (Plan.load(target), stat.S_IMODE(target.stat().st_mode)) == (plan, 0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        plan.save(pipe)
        assert Plan.model_validate_json(reader.read()) == plan
