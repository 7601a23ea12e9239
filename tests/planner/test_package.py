"""The planner as a package: the same bytes in every process, no torch, and sourced presets."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import pytest

from shardplan import make_plan
from tests.support.processes import new_python
from tests.support.requests import busy_request, group, planned, table

PRESETS = json.loads(resources.files("shardplan").joinpath("hardware.json").read_text())
ANSWERS = """
import sys
from shardplan import NoPlanError, make_plan
from tests.support.requests import busy_request, changed, random_request

first = make_plan(busy_request(0))
for request in (
    *(random_request(seed, most_tables=6) for seed in range(8)),
    changed(busy_request(1), preferred_sharding_types=["data_parallel", "column_wise"]),
    changed(busy_request(0), previous=first.model_dump(), batch_size=16),
):
    try:
        print(make_plan(request).to_json())
    except NoPlanError as error:
        print(error.refusal.model_dump_json())
assert not {"torch", "torchrec", "fbgemm_gpu"} & set(sys.modules)
"""


def test_answers_are_the_same_under_any_hash_seed_and_need_no_torch():
    first, second = (new_python(ANSWERS, PYTHONHASHSEED=seed) for seed in "12")
    assert [first.returncode, second.returncode] == [0, 0], first.stderr + second.stderr
    assert '"groups"' in first.stdout
    assert '"remedies"' in first.stdout
    assert second.stdout == first.stdout


def test_threads_get_the_plans_that_they_would_alone():
    requests = [busy_request(seed) for seed in range(3)]
    with ThreadPoolExecutor(4) as pool:
        together = [plan.id for plan in pool.map(make_plan, requests)]
    assert together == [make_plan(request).id for request in requests]


@pytest.mark.parametrize("preset", ["a100", "h100", "l4", "a10g", "t4", "cpu"])
def test_every_figure_of_a_preset_has_a_source_and_reaches_the_plan(preset):
    kind = group("host", storage="disk") if preset == "cpu" else group("gpu")
    plan = planned([table("t")], [kind | {"hardware": preset}])
    used = plan.request.topology.device_groups[0].hardware.model_dump(exclude={"preset"})
    assert used == {name: figure["value"] for name, figure in PRESETS[preset].items()}
    assert all(len(figure["source"].split()) > 2 for figure in PRESETS[preset].values())
