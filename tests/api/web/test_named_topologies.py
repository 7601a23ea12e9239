"""A named topology is what its file says now."""

import pytest
import yaml

from shardplan import InvalidRequestError
from tests.support.browser import expect
from tests.support.server import Server
from tests.support.server_requests import request

GROUPS = "device_groups: [{name: host, compute_device: cpu, memory: %s}]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("topologies")
    (folder / "steady.yaml").write_text(GROUPS % "1GiB")
    return folder


@pytest.fixture(scope="module")
def service(tmp_path_factory, folder):
    with Server(tmp_path_factory.mktemp("named"), "--workers", 1, "--topologies", folder) as server:
        yield server


@pytest.mark.parametrize("again", ["press", "reload"])
def test_a_changed_file_gives_a_new_plan(page, service, folder, again):
    (file := folder / f"{again}.yaml").write_text(GROUPS % "1GiB")
    page.goto(service.url)
    page.get_by_label("Request", exact=True).fill(yaml.safe_dump(request(topology=again)))
    page.keyboard.press("Control+Enter")
    expect(page.locator("#result")).to_contain_text("Latency")
    file.write_text(GROUPS % "20GiB")
    if again == "press":
        page.keyboard.press("Control+Enter")
    else:
        page.reload()
    page.get_by_role("link", name="Compare in full").click()
    expect(page.locator(".field")).to_contain_text("1GiB → 20GiB")


def test_a_file_that_is_spoilt_refuses_only_the_requests_that_name_it(service, folder):
    (file := folder / "spoilt.yaml").write_text(GROUPS % "1GiB")
    plan = service.client.plan(request(topology="spoilt"))
    file.write_text(GROUPS % "lots")
    with pytest.raises(InvalidRequestError, match=r"'spoilt': spoilt\.yaml:1: .*must be a size"):
        service.client.plan(request(topology="spoilt"))
    assert service.client.plan(request(topology="steady")) == plan


def test_a_file_that_is_deleted_is_no_longer_offered(service, folder):
    (file := folder / "brief.yaml").write_text(GROUPS % "1GiB")
    assert "brief" in service.client.topologies()
    file.unlink()
    assert "brief" not in service.client.topologies()
