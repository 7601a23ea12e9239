import io
import json
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from shardplan import Plan, Request, make_plan
from tests.support import CONFIGS
from tests.support.server_requests import request

MODEL = CONFIGS / "models" / "taobao_din.yaml"
TOPOLOGY = CONFIGS / "topologies" / "cpu_ci.yaml"


def write(name, data):
    Path(name).write_text(yaml.safe_dump(data))
    return name


def test_the_starter_can_be_piped_into_plan_with_no_torch_loaded(run):
    _, starter, _ = run("example")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shardplan_api", "plan", "-", "--json"],
        input=starter,
        capture_output=True,
        text=True,
        check=True,
    )
    assert {group["device_group"] for group in json.loads(done.stdout)["groups"]} == {"gpu", "host"}
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "shardplan" in imported
    assert not imported & {"torch", "fastapi", "sqlalchemy"}


def test_files_are_merged_and_the_plan_is_saved(run):
    status, overview, errors = run("plan", MODEL, TOPOLOGY, "-o", "plan.json")
    plan = make_plan(Request.load(MODEL, TOPOLOGY))
    assert (status, errors) == (0, "Saved to plan.json\n")
    assert Plan.load("plan.json") == plan
    assert plan.groups[0].sharding_type in overview


def test_a_server_gives_the_same_plan_and_knows_topologies_by_name(run, server):
    named = write("named.yaml", {"topology": "cpu_ci"})
    remote = run("plan", MODEL, named, "--json", "--server", server.url)
    assert remote == run("plan", MODEL, TOPOLOGY, "--json")
    page = run("plan", MODEL, named, "--server", server.url)[2].split()[-1]
    assert json.loads(remote[1])["id"] in server.http.get(page).text
    status, _, errors = run("plan", MODEL, named)
    assert status == 2
    assert errors.startswith("named.yaml:1: topology: no topology is named 'cpu_ci'")


def test_replanning_takes_a_saved_plan(run):
    run("plan", write("old.yaml", request()), "-o", "plan.json")
    old = Plan.load("plan.json")
    new = write("new.yaml", request(2000))
    assert run("plan", new, "--previous", "plan.json", "-o", "plan.json")[0] == 0
    assert Plan.load("plan.json").request.previous.id == old.id


@pytest.mark.parametrize("remote", [False, True])
def test_no_plan_exits_with_1_and_keeps_the_old_file(run, server, remote):
    Path("plan.json").write_text("old")
    where = ["--server", server.url] if remote else []
    status, output, errors = run(
        "plan", write("big.yaml", request(10**8)), "-o", "plan.json", *where
    )
    assert (status, output) == (1, "")
    assert errors.startswith("No plan exists")
    assert Path("plan.json").read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "missing.yaml"], "missing.yaml: cannot be read"),
        (["plan", MODEL], "topology: is required"),
        (["plan", "bad.yaml"], "bad.yaml:1: batch_sise: unknown field; did you mean 'batch_size'?"),
        (["plan", "good.yaml", "-o", "no/plan.json"], "no/plan.json: cannot be written"),
        (["plan", "good.yaml", "-o", "x" * 999], "cannot be written"),
        (["plan", "good.yaml", "-o", "./good.yaml"], "would overwrite the request"),
        (["plan", "good.yaml", "--previous", "good.yaml"], "not a plan"),
        (["plan", "good.yaml", "--server", ""], "must be like http://"),
        (["plan"], "FILE"),
        (["example", "startr"], "did you mean 'starter'?"),
        (["serve", "--host", "0.0.0.0", "--store", ""], "--allow-unauthenticated"),
        (["serve", "--port", "70000"], "--port"),
        (["serve", "--deadline", "nan"], "--deadline"),
        (["serve", "--topologies", "missing"], "missing: No such file"),
        (["serve", "--topologies", "."], "bad.yaml"),
        (["serve", "--store", ":memory:"], "--store"),
        (["serve", "--store", "postgresql:/plans"], "--store"),
    ],
)
def test_bad_input_exits_with_2_and_says_what_is_wrong(run, arguments, message):
    write("good.yaml", request())
    write("bad.yaml", {"batch_sise": 1, "model": request()["model"], "topology": {}})
    status, output, errors = run(*arguments)
    assert (status, output) == (2, "")
    assert message in errors


def test_a_service_that_cannot_start_exits_with_1(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = run("serve", "--port", taken.getsockname()[1])
    assert status == 1
    assert "Choose another --host or --port" in errors

    Path("notes.txt").write_text("not a database, " * 100)
    status, _, errors = run("serve", "--port", 0, "--store", "notes.txt")
    assert status == 1
    assert "notes.txt cannot be used" in errors
    assert Path("notes.txt").read_text() == "not a database, " * 100


def test_a_sqlite_that_is_too_old_is_refused_at_start(run, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    status, _, errors = run("serve", "--port", 0)
    assert status == 1
    assert "needs SQLite 3.35 or later, and this Python uses 3.34.1" in errors
    assert not Path("shardplan.db").exists()


def test_a_full_disk_behind_the_output_exits_with_1(run, monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(full, write_through=True))
        status, _, errors = run("example")
    assert (status, errors) == (1, "The run failed: [Errno 28] No space left on device\n")


def test_names_stay_text_in_a_message(run):
    data = request(10**8)
    data["model"]["modules"][0]["tables"][0]["name"] = "[red]表"
    assert "[red]表" in run("plan", write("big.yaml", data))[2]
    errors = run("serve", "--topologies", "\x1b[2J")[2]
    assert "\\x1b[2J" in errors
    assert "\x1b" not in errors
