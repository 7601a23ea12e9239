"""The pods of `shardplan manifests`, as local processes. The last two tests stop them."""

import http.client
import json

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.kubernetes.example import ITEMS, ExampleFleet
from tests.kubernetes.pods import HTTP, LocalPod
from tests.support.processes import wait_for


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExampleFleet(tmp_path_factory.mktemp("pods"), LocalPod) as running:
        running.start()
        yield running


def metric(url, name):
    families = text_string_to_metric_families(HTTP.get(f"{url}/metrics").text)
    return next(x.value for family in families for x in family.samples if x.name == name)


@pytest.mark.parametrize("probe", ["readiness", "liveness"])
def test_each_pod_that_has_started_passes_its_other_probes(fleet, probe):
    assert [pod.passes(probe) for pod in fleet.pods] == [True] * 3


def test_requests_get_the_unsharded_models_answers(fleet):
    fleet.check_answers()


def test_requests_reach_every_worker(fleet):
    fleet.check_answers()
    assert all(metric(pod.url("metrics"), "shardplan_lookups_total") for pod in fleet.workers)


def test_the_compaction_job_folds_a_change_that_the_pods_serve(fleet):
    version = fleet.publish_row()
    assert "Folded 1 change" in fleet.compact()
    wait_for(lambda: metric(fleet.url(), "shardplan_version") == version)
    fleet.check_answers()


def test_a_launcher_that_lacks_a_rank_is_alive_but_not_ready(fleet):
    fleet.workers[0].process.hang()
    try:
        wait_for(lambda: not fleet.launcher.passes("readiness"))
        assert fleet.launcher.passes("liveness")
    finally:
        fleet.workers[0].process.resume()
    wait_for(lambda: fleet.launcher.passes("readiness"))


def test_a_launcher_that_is_told_to_stop_answers_the_request_under_way(fleet):
    body = json.dumps({"user": 199_999, "items": ITEMS}).encode()
    connection = http.client.HTTPConnection(fleet.url().removeprefix("http://"), timeout=60)
    headers = {"content-type": "application/json", "content-length": len(body)}
    connection.request("POST", "/score", body[:1], headers)
    assert fleet.launcher.passes("readiness")  # so it has also read what was sent before
    fleet.launcher.process.terminate()
    wait_for(lambda: "Waiting for connections to close" in fleet.launcher.log.read_text())
    connection.send(body[1:])
    scores = torch.tensor(json.load(connection.getresponse())["scores"])
    torch.testing.assert_close(scores, fleet.model(199_999, ITEMS), rtol=1e-4, atol=1e-4)


def test_each_pod_stops_within_its_grace_period(fleet):
    for pod in reversed(fleet.pods):
        pod.process.terminate()
        status = pod.process.exit_status(pod.spec["terminationGracePeriodSeconds"])
        assert status == 0 or "Application shutdown complete" in pod.log.read_text()
