"""The Dockerfile's images, each at its main job. `make test-kubernetes` builds them first."""

import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from shardplan import Client, Request, make_plan
from tests.kubernetes.example import ExampleFleet
from tests.kubernetes.images import ImagePod, config_of, in_image, remove_containers
from tests.support import CONFIGS, bucket
from tests.support.processes import wait_for


@pytest.fixture(scope="module", autouse=True)
def _own_network_and_store():
    assert socket.if_nameindex() == [(1, "lo")], "run this through `make test-kubernetes`"
    yield
    remove_containers()


@contextmanager
def healthy(image, arguments, mounts, variables=None):
    """As `docker run --read-only` starts it, once its own health check passes."""

    def is_healthy():
        assert process.poll() is None
        check = in_image(image, config["Healthcheck"]["Test"][1:], {})
        return subprocess.run(**check, capture_output=True).returncode == 0

    config = config_of(image)
    command = in_image(image, config["Entrypoint"] + arguments, mounts, variables)
    with subprocess.Popen(**command) as process:
        try:
            wait_for(is_healthy, 240)
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def test_the_service_plans_as_its_own_user(tmp_path):
    request = Request.load(CONFIGS / "models/taobao_din.yaml", CONFIGS / "topologies/cpu_ci.yaml")
    with healthy("shardplan-service", [], {"/data": tmp_path}, {"SHARDPLAN_TOKEN": "t"}) as service:
        assert service.uids().effective == 10001
        plan = Client("http://127.0.0.1:8000", "t").plan(request)
    assert plan.groups == make_plan(request).groups


def test_the_worker_loads_its_shards_as_its_own_user(tmp_path):
    example = ExampleFleet(tmp_path, ImagePod)
    example.sized.plan.save(example.weights / "plan.json")
    (scratch := tmp_path / "scratch").mkdir()
    mounts = {"/data": example.weights, "/tmp": scratch}
    arguments = ["/data/plan.json", "--weights=/data", "--rank=0"]
    with healthy("shardplan-worker", arguments, mounts, {"HOME": "/tmp"}) as worker:
        assert worker.uids().effective == 10001


@pytest.fixture(scope="module", params=["workers", "disk"])
def fleet(request, tmp_path_factory):
    folder, in_bucket = tmp_path_factory.mktemp("pods"), request.param == "disk"
    with (
        patch.dict(os.environ, bucket.variables(bucket.ENDPOINT)),
        ExampleFleet(folder, ImagePod, in_bucket) as running,
    ):
        assert running.sized.shape == request.param
        running.start()
        yield running


def test_no_pod_is_root(fleet):
    assert {psutil.Process(pod.process.pid).uids().effective for pod in fleet.pods} == {10001}


def test_no_pod_can_write_to_its_image(fleet):
    for pod in fleet.pods:
        with pytest.raises(OSError, match="Read-only file system"):
            Path(f"/proc/{pod.process.pid}/root/home/shardplan/file").touch()


@pytest.mark.parametrize("probe", ["readiness", "liveness"])
def test_each_pod_that_has_started_passes_its_other_probes(fleet, probe):
    assert {pod.passes(probe) for pod in fleet.pods} == {True}


def test_requests_get_the_unsharded_models_answers(fleet):
    fleet.check_answers()


def test_the_compaction_job_folds_a_change(fleet):
    fleet.publish_row()
    assert "Folded 1 change" in fleet.compact()
