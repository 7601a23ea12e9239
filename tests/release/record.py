"""The plan ids of the benchmark's 50 scenarios, and `/openapi.json`, as they were last recorded.

They show that a change which should leave them alone does. After a change that is meant to alter
them, `python -m tests.release.record` records them anew.
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.scenarios import TOPOLOGIES, models, scenario
from shardplan import make_plan
from tests.support.server import Server

FOLDER = Path(__file__).with_name("recorded")
# Each record also depends on these libraries, which the project does not pin.
LIBRARIES = {"plan_ids": ("highspy", "numpy"), "openapi": ("fastapi", "pydantic")}


def versions(record):
    return {name: version(name) for name in LIBRARIES[record]}


def plan_ids():
    return {
        f"{name} on {topology}": make_plan(scenario(model, topology)).id
        for name, model in models().items()
        for topology in TOPOLOGIES
    }


def _write(record, content):
    text = json.dumps({"versions": versions(record), "content": content}, indent=1)
    (FOLDER / f"{record}.json").write_text(text + "\n")


if __name__ == "__main__":
    _write("plan_ids", plan_ids())
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        _write("openapi", server.http.get("/openapi.json").json())
