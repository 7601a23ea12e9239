"""examples/model_server.py: through what docs/serving.md does with it, and with no workers."""

import multiprocessing
import os
import runpy
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import pytest
import torch
import uvicorn._subprocess
from anyio.to_thread import current_default_thread_limiter
from fastapi.testclient import TestClient

from shardplan import Plan, Request, make_plan
from shardplan_torch import Publisher, describe, save_weights
from tests.support import ROOT
from tests.support.cluster import Cluster, health
from tests.support.processes import COMMANDS, Child, as_script, wait_for
from tests.support.remote_models import busy

EXAMPLE = ROOT / "examples" / "model_server.py"
QUESTION = {"user": 7, "items": [3, 19_999]}


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """A client of it in this process, with a pod's variables and no workers, and its model."""
    plan, weights = tmp_path / "its-plan.json", tmp_path / "its-weights"
    variables = {"PLAN": plan, "WEIGHTS": weights, "WORKERS": "", "THREADS": 3, "CORES": 1}
    for name, value in variables.items():
        monkeypatch.setenv(f"SHARDPLAN_{name}", str(value))
    example = runpy.run_path(EXAMPLE)
    model = example["Ranker"]("cpu").requires_grad_(False)
    for weight in model.parameters():
        weight.normal_()
    groups = [{"name": "host", "compute_device": "cpu", "memory": "1GiB"}]
    tables = describe(model, data_type="FP32")
    make_plan(Request(model=tables, topology={"device_groups": groups})).save(plan)
    save_weights(model, weights, data_type="FP32")
    with TestClient(example["app"]) as client:
        yield client, model


@pytest.fixture
def swamped(alone, monkeypatch):
    """Its client, and the forward calls that have begun, of five requests that cannot end."""
    (client, _), begun, may_end = alone, [], Event()

    def forward(*_):
        begun.append(None)
        may_end.wait(60)
        return torch.zeros(2)

    monkeypatch.setattr(client.app.state.model, "forward", forward)
    with ThreadPoolExecutor(5) as pool:
        for _ in range(5):
            pool.submit(client.post, "/score", json=QUESTION)
        try:
            wait_for(lambda: len(begun) >= 3, 30)
            yield client, begun
        finally:
            may_end.set()


def test_it_answers_with_no_workers(alone):
    client, model = alone
    scores = client.post("/score", json=QUESTION).json()["scores"]
    assert scores == pytest.approx(model(**QUESTION).tolist(), abs=1e-3)


def test_it_runs_as_many_requests_at_once_as_it_has_threads(swamped):
    client, begun = swamped
    wait_for(lambda: waiting_for_a_thread(client) == 2, 30)
    assert len(begun) == 3


@pytest.mark.parametrize("path", ["/healthz", "/metrics"])
def test_a_probe_does_not_wait_for_a_thread(swamped, path):
    client, begun = swamped
    assert client.get(path).status_code == 200
    assert len(begun) == 3


def waiting_for_a_thread(client):
    return client.portal.call(lambda: current_default_thread_limiter().statistics().tasks_waiting)


def with_forked_workers(words):
    uvicorn._subprocess.spawn = multiprocessing.get_context("fork")
    as_script(words)


def test_a_day_of_operating_it_reaches_all_processes(tmp_path, run):
    def score(user=7, items=(3, 19_999)):
        # A connection of its own, which any of the processes may take.
        return http.post("/score", json={"user": user, "items": items})

    def all_answer(expected):
        agreed = set()

        def have_all():
            reply = score().raise_for_status().json()
            agreed.update([reply["process"]] if reply["scores"] == expected else [])
            return len(agreed) == 2

        wait_for(have_all)

    example = runpy.run_path(EXAMPLE, run_name="__main__")
    with Cluster(tmp_path, None, Plan.load("plan.json")) as cluster:
        pair, address = [cluster.listen(0, "--mmap") for _ in range(2)], cluster.free_address()
        words = [COMMANDS / "uvicorn", "--app-dir", ROOT / "examples", "model_server:app"]
        words += ["--workers=2", "--port", address.partition(":")[2]]
        environment = os.environ | {"WORKERS": ",".join(worker.address for worker in pair)}
        options = {"trust_env": False, "headers": {"connection": "close"}, "timeout": 90}
        server = Child(tmp_path / "log", with_forked_workers, words, environment=environment)
        with httpx.Client(base_url=f"http://{address}", **options) as http:
            try:
                server.says("startup complete", 2)
                with busy(lambda: score().raise_for_status()):
                    nightly = example["Ranker"]("cpu").requires_grad_(False)
                    for weight in nightly.parameters():
                        weight.fill_(1)
                    rows = {"user": ([7], torch.full((1, 32), 0.5))}
                    rows["item"] = [3, 19_999], torch.ones(2, 32)
                    Publisher("weights").publish(rows, nightly.state_dict())
                    all_answer([16 * (16 + 1) + 1] * 2)
                    for old in pair:
                        old.signal(signal.SIGTERM)
                        old.exit_status()
                        new = cluster.listen(0, "--mmap", at=old.address)
                        wait_for(lambda new=new: health(new)[0] == 200)
                    nightly.top[2].bias.fill_(2)
                    save_weights(nightly, "weights", published="drop")
                    all_answer([16 * (32 + 1) + 2] * 2)
                    assert run("rollback", "weights")[0] == 0
                    all_answer([16 * (16 + 1) + 1] * 2)
                assert score(items=[20_000]).status_code == score(items=[2**70]).status_code == 422
                assert 'shardplan_errors_total{process="' in http.get("/metrics").text
            finally:
                server.terminate()
                server.exit_status()
