"""The plans, store and exports of release 45a5042 open, whole. Its files are never made anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from shardplan import Plan, evaluate
from shardplan_torch import load_exported
from tests.support.builders import make_batch
from tests.support.server import Server
from tests.support.server_requests import request

KEPT = Path(__file__).with_name("45a5042")
DISK_ID = "a4d98ef150484839acdb1e9539869a49a4350c9eb1f24de9dcdbdeef3ca349c2"
HOST_ID = "56d24c5f58bcd644f7c2b93ea617dbf7e25b1454b33ede2c5bf2f2c060376686"


@pytest.mark.parametrize(
    "name", ["disk_plan.json", "export_clamp/plan.json", "export_steps/plan.json"]
)
def test_a_plan_is_written_again_as_it_was_stored(name):
    assert json.loads(Plan.load(KEPT / name).to_json()) == json.loads((KEPT / name).read_bytes())


def test_a_plan_of_format_2_has_its_disk_shard():
    opened = Plan.load(KEPT / "disk_plan.json")
    assert (opened.format_version, opened.id) == (2, DISK_ID)
    assert [(s.table, s.offsets, s.sizes) for s in opened.disk_shards()] == [
        ("videos", (15_786_170, 0), (84_213_830, 64))
    ]


def test_a_plan_made_from_one_of_format_1_has_format_2():
    opened = Plan.load(KEPT / "export_clamp/plan.json")
    assert (opened.format_version, evaluate(opened.request, opened.groups).format_version) == (1, 2)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A service on a copy of the store, with none of the named topologies that its writer had."""
    folder = tmp_path_factory.mktemp("store")
    with Server(folder, "--store", shutil.copy(KEPT / "store.sqlite", folder)) as server:
        yield server


def test_a_store_has_its_plans_of_both_formats(store):
    # The client checks all of a plan's content against its id.
    assert store.client.get(HOST_ID).format_version == 1
    assert store.client.get(DISK_ID) == Plan.load(KEPT / "disk_plan.json")


def test_a_store_keeps_its_descriptions(store):
    (found,) = store.http.get("/web/plans", params={"search": "small_host"}).json()["plans"]
    assert found["id"] == HOST_ID
    assert found["fields"]["topology"] == "small_host"
    assert found["fields"]["longest"] == ["items", "users"]


def test_a_store_lists_a_new_plan_before_its_own(store):
    new = store.client.plan(request(rows=2000))
    listed = store.http.get("/v1/plans").json()["plans"]
    assert [summary["id"] for summary in listed] == [new.id, DISK_ID, HOST_ID]


def exported(name):
    """Each table of an export has 8 rows of 4 columns, and row r is filled with 10 + r."""
    folder = KEPT / name
    return load_exported(folder / "model.pt2", Plan.load(folder / "plan.json"), folder / "weights")


def filled_with(values):
    return [[value] * 4 for value in values]


def test_an_export_of_format_2_clamps_bad_ids():
    found = exported("export_clamp")(make_batch({"a": [[1, 2], [8], [-1], []]}))
    assert found.tolist() == filled_with([11 + 12, 17, 10, 0])


@pytest.fixture(scope="module")
def stepped():
    """The answers of an export of format 3, which has a module for each kind of step."""
    raw_ids = make_batch({"a": [[500], [3000], [10**12], [77], [500, 3000]]})
    rows = make_batch({"a": [[1, 2, 3], [7], []]})
    return exported("export_steps")(raw_ids, rows, torch.tensor([[1, 2, 3], [2, 2, 7]]))


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        # TorchRec's MCH has the first three raw ids in rows 4 to 6, and gives unknown ones row 7.
        ("sorted", [14, 15, 16, 17, 14 + 15]),
        # Its MPZCH has them in rows 6, 1 and 4. The unknown one hashes to row 4.
        ("hashed", [16, 11, 14, 14, 16 + 11]),
        # The positions weigh 1, 10 and 100.
        ("positions", [11 + 120 + 1300, 17, 0]),
        # Row 2 is padding.
        ("padded", [11 + 13, 17]),
    ],
)
def test_an_export_of_format_3_takes_its_steps(stepped, module, expected):
    assert stepped[module].tolist() == filled_with(expected)
