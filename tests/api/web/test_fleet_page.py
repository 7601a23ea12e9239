"""A fleet's page in headless Chromium."""

import pytest
import yaml

from shardplan import Fleet, Request, show
from tests.support.browser import expect
from tests.support.fleets import machine
from tests.support.pictures import HOSTILE
from tests.support.server_requests import fleet_request


@pytest.fixture(scope="module")
def fleet(server):
    return server.client.size(fleet_request() | {"machines": [machine(HOSTILE[1])]})


@pytest.fixture
def opened(page, server, fleet):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{server.url}/fleets/{fleet.id[:12]}")
    return page


def test_the_page_leads_to_the_fleets_plan(opened, fleet):
    opened.get_by_role("link", name="Open its plan").click()
    expect(opened.locator("h1")).to_have_text(f"Plan {fleet.plan.id[:12]}")


def test_the_download_is_the_fleet(opened, fleet):
    with opened.expect_download() as download:
        opened.get_by_role("link", name="Download").click()
    assert Fleet.load(download.value.path()) == fleet


def test_the_plot_marks_the_asked_rate_and_its_p99_to_scale(opened, fleet):
    expect(opened.locator("#plot circle")).to_be_visible()
    found = opened.locator("#plot").evaluate("""plot => {
        const [dot, target] = ["circle", "polyline.target"].map(name => plot.querySelector(name));
        const zero = plot.querySelector("polyline").points[0].y, end = target.points[1];
        return [dot.cx.baseVal.value / end.x, (zero - dot.cy.baseVal.value) / (zero - end.y)];
    }""")
    expected = [200 / fleet.curve[-1].requests_per_s, fleet.p99_ms / fleet.request.traffic.p99_ms]
    assert found == pytest.approx(expected, abs=0.01)


def test_nothing_is_cut_on_a_phone(opened):
    overflows = "boxes => boxes.map(box => box.scrollWidth > box.clientWidth + 1)"
    assert set(opened.locator("html, .card, .scroll").evaluate_all(overflows)) == {False}


def test_a_fleets_file_opens_in_the_editor_as_its_plans_request(page, server, fleet, tmp_path):
    fleet.save(tmp_path / "fleet.json")
    page.goto(server.url)
    page.locator("#files").set_input_files(tmp_path / "fleet.json")
    expect(page.locator("#note")).to_have_text("Opened fleet.json.")
    assert Request.parse(yaml.safe_load(page.input_value("#request"))) == fleet.plan.request


def test_a_file_shows_a_machines_name_as_text(page, fleet, tmp_path):
    show(fleet, html=tmp_path / "fleet.html")
    page.goto((tmp_path / "fleet.html").as_uri())
    expect(page.get_by_label("Machines")).to_contain_text("launchers on '</script>")
