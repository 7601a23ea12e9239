"""Plans and the OpenAPI document change only on purpose. `record.py` says how."""

import json

import pytest

from tests.release.record import FOLDER, plan_ids, versions


def recorded(name):
    record = json.loads((FOLDER / f"{name}.json").read_text())
    if record["versions"] != versions(name):
        pytest.skip(f"it was recorded with {record['versions']}")
    return record["content"]


def test_the_benchmarks_scenarios_get_the_recorded_plans():
    assert recorded("plan_ids") == plan_ids()


def test_the_openapi_document_is_the_recorded_one(server):
    assert recorded("openapi") == server.http.get("/openapi.json").json()
