"""What a search of the stored plans finds."""

import contextlib
import dataclasses
from functools import cache

import pytest

from shardplan_api._store.description import Description
from shardplan_api._store.store import Store
from shardplan_api._store.stored import StoredPlan
from tests.support.pictures import placed, request, table

# Each plan's table, hardware, ranks, memory, batch size, and the start of its id.
PLANS = {
    "first": ("cat4", "t4", 1, "128GiB", 256, "0"),
    "second": ("t40", "a100", 2, "22GiB", 128, "b"),
    "third": ("t4", "a10g", 1, "22.5GiB", 1280, "a100c0de"),
}
FOUND = {
    "t4": ["third", "first"],
    "x t4": ["first"],
    "2 x A100": ["second"],
    "1 x a100": [],
    "t4*": ["third", "second", "first"],
    "a10": [],
    "a100": ["second"],
    "a100c0": ["third"],
    "batch 128": ["second"],
    "batch_size: 1,280": ["third"],
    "128GiB": ["first"],
    "22.5 gib": ["third"],
    "sparse:t40": ["second"],
    "sparse t4 batch 256": ["first"],
    "2 tables": [],
}


@cache
def stored(name):
    table_name, hardware, ranks, memory, batch_size, digits = PLANS[name]
    group = {"name": "gpu", "compute_device": "cuda", "hardware": hardware, "memory": memory}
    asked = request([table(table_name)], [{**group, "world_size": ranks}], batch_size=batch_size)
    plan = placed(asked, {table_name: ("table_wise", ("gpu", 0))})
    plan = plan.model_copy(update={"id": digits.ljust(64, "0")})
    return StoredPlan.of(plan), Description.of(plan, {name: asked.topology})


@pytest.fixture
def empty(store):
    with contextlib.closing(Store(store)) as opened:
        yield opened


def test_a_search_finds_whole_terms(empty):
    for name in PLANS:
        plan, description = stored(name)
        empty.put(name, plan, plan, description)
    assert {
        search: [plan["fields"]["topology"] for plan in empty.listing(search, 0, 9).plans]
        for search in FOUND
    } == FOUND


def test_an_earlier_versions_description_is_replaced(empty):
    plan, description = stored("first")
    empty.put("key", plan, plan, dataclasses.replace(description, words="1 table first"))
    assert empty.undescribed(9) == [(plan, "first")]
    empty.describe([description])
    assert empty.undescribed(9) == []
