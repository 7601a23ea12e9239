"""examples/model_server.py under uvicorn, through what docs/serving.md does with it."""

import os
import runpy
import signal
import subprocess
import sys

import httpx
import torch

from shardplan import Plan
from shardplan_torch import Publisher, save_weights
from tests.support import ROOT
from tests.support.cluster import Cluster, health
from tests.support.remote_models import busy
from tests.support.server import wait_for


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

    example = runpy.run_path(ROOT / "examples" / "model_server.py", run_name="__main__")
    with Cluster(tmp_path, None, Plan.load("plan.json")) as cluster:
        pair, address = [cluster.listen(0, "--mmap") for _ in range(2)], cluster.free_address()
        command = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples"]
        command += ["model_server:app", "--workers=2", "--port", address.partition(":")[2]]
        environment = os.environ | {"WORKERS": ",".join(worker.address for worker in pair)}
        options = {"trust_env": False, "headers": {"connection": "close"}, "timeout": 90}
        with (
            (tmp_path / "log").open("w") as log,
            subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
            httpx.Client(base_url=f"http://{address}", **options) as http,
        ):
            try:
                wait_for(lambda: (tmp_path / "log").read_text().count("startup complete") == 2)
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
