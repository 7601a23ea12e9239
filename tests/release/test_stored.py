"""What users stored with the release opens, whole. The files in 88369fe/ are never made anew."""

import json
import shutil

import pytest
import torch
import yaml

from shardplan import Plan, Request, Topology, make_plan
from shardplan_torch import load_exported, shard
from tests.release.exported import TABLES, Recommender
from tests.release.surface import KEPT
from tests.support import builders as b
from tests.support.oracle import tensors
from tests.support.server import Server
from tests.support.server_requests import request

# Newest first: a replanned request, one with a preference, and the starter.
STORED_IDS = [
    "bf5e3d50d5d26bceddf8fe9810b16fdcd2eb06bc94c36a674b98846272a6cf27",
    "32a8a47c418ac49ee273ebd44b35b5be527ac9fef1b8f98614b2f213acc5dfb0",
    "bc46dc27af10f3ca5b69dd92d6191052eda5e5639ba8dd5e601fb79466b65d54",
]


def holds(found, stored):
    """Whether `found` has all that was stored. A later version may have added fields."""
    if isinstance(stored, dict):
        return all(holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


@pytest.mark.parametrize("name", ["request.json", "request.yaml"])
def test_a_request_opens_and_is_planned(name):
    opened = Request.load(KEPT / name)
    assert holds(json.loads(opened.to_json()), json.loads((KEPT / "request.json").read_bytes()))
    assert Topology.load(KEPT / "topology.yaml") == opened.topology
    assert len(make_plan(opened).placements()) == 2


def test_calibrated_figures_open_as_they_were_written():
    stored = yaml.safe_load((KEPT / "calibrated.yaml").read_bytes())["topology"]
    opened = Topology.load(KEPT / "calibrated.yaml").model_dump(mode="json")
    assert holds(opened, stored)


@pytest.mark.parametrize("name", ["plan.json", "replan.json", "export/plan.json"])
def test_a_plan_is_written_again_as_it_was_stored(name):
    assert json.loads(Plan.load(KEPT / name).to_json()) == json.loads((KEPT / name).read_bytes())


def test_a_plan_has_its_shards():
    opened = Plan.load(KEPT / "plan.json")
    assert opened.id == "3d65b8cf111ec8b39451c1f59431d09b5a25461049658a56cf251d74bc525896"
    assert [(s.table, s.rank, s.offsets, s.sizes) for g in opened.groups for s in g.shards] == [
        ("a", 0, (0, 0), (1000, 16)),
        ("b", 1, (0, 0), (500, 16)),
        ("b", 0, (500, 0), (500, 16)),
    ]
    assert opened.request.topology.device_groups[0].reserve == (512, 0)


def test_a_replanned_plan_has_its_previous_one():
    earlier, opened = Plan.load(KEPT / "plan.json"), Plan.load(KEPT / "replan.json")
    assert (opened.request.previous.id, opened.request.previous.groups) == (
        earlier.id,
        earlier.groups,
    )
    assert make_plan(opened.request).replan.moved_bytes > 0


@pytest.mark.parametrize("output", ["gathered", "sharded"])
@pytest.mark.parametrize("size", [1, 5])
def test_an_export_answers_as_its_model_does(output, size):
    folder = KEPT / "export"
    plan = Plan.load(folder / "plan.json")
    loaded = load_exported(folder / f"{output}.pt2", plan, folder / "weights")
    batch = b.random_batch(TABLES, size)
    (bags, rows, marked), expected = loaded(batch), Recommender()(batch)
    torch.testing.assert_close(tensors(bags), tensors(expected[0]))
    torch.testing.assert_close(tensors(rows), tensors(expected[1]))
    torch.testing.assert_close(marked, expected[2])


def test_a_store_of_version_1_opens_whole_and_takes_new_plans(tmp_path):
    with Server(tmp_path, "--store", shutil.copy(KEPT / "store.sqlite", tmp_path)) as server:
        listed = server.http.get("/v1/plans").json()["plans"]
        assert [summary["id"] for summary in listed] == STORED_IDS
        for summary in listed:
            # The client checks all of a plan's content against its id.
            plan = server.client.get(summary["id"])
            assert summary["tables"] == len(plan.placements())
            assert summary["latency_us"] == plan.latency_us
            assert server.http.get(f"/plans/{plan.id}").status_code == 200
        new = server.client.plan(request())
        assert [s["id"] for s in server.http.get("/v1/plans").json()["plans"]] == [
            new.id,
            *STORED_IDS,
        ]


def test_a_checkpoint_has_its_rows():
    """Row r of each table is r + [0, 1, 2, 3, 0, 1, ...] * step."""
    steps = {"INT8": 85, "INT4": 5, "INT2": 1, "FP16": 0.5, "FP32": 0.25}
    types = {data_type.lower(): data_type for data_type in steps}
    model = b.float_collection([b.Table(name, 3, 16) for name in types])
    plan = b.plan_for(model, dict.fromkeys(types, b.table_wise(0)), data_type=types)
    model = shard(model, plan, weights=KEPT / "checkpoint")
    found = tensors(model(b.make_batch({name: [[0], [1], [2]] for name in types})))
    for data_type, step in steps.items():
        expected = torch.arange(3.0)[:, None] + torch.arange(16) % 4 * step
        assert found[data_type.lower()].equal(expected)
