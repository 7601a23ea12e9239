"""`shardplan size`, and `example` and `show` for fleets."""

import json
from pathlib import Path

import pytest
import yaml

from shardplan import Fleet, FleetRequest, size_fleet
from tests.support.pictures import drawn
from tests.support.server_requests import fleet_request


@pytest.fixture(scope="module")
def fleet():
    return size_fleet(FleetRequest.parse(fleet_request()))


def write(name, data):
    Path(name).write_text(yaml.safe_dump(data))
    return name


def test_the_example_is_a_fleet_request(run):
    Path("fleet.yaml").write_text(run("example", "fleet")[1])
    assert len(FleetRequest.load("fleet.yaml").machines) > 1


def test_each_part_of_a_request_may_have_a_file(run, fleet):
    files = [write(f"{key}.yaml", {key: value}) for key, value in fleet_request().items()]
    assert run("size", *files, "--json") == (0, fleet.to_json(), "")


def test_the_fleet_is_drawn_and_saved(run, fleet):
    result = run("size", write("request.yaml", fleet_request()), "-o", "fleet.json")
    assert (*result, Fleet.load("fleet.json")) == (0, drawn(fleet), "Saved to fleet.json\n", fleet)


def test_a_server_links_to_the_fleets_page(run, server, fleet):
    errors = run("size", write("request.yaml", fleet_request()), "--server", server.url)[2]
    assert f"<title>Fleet {fleet.id[:12]}</title>" in server.http.get(errors.split()[-1]).text


def test_a_server_refuses_in_the_same_words(run, server):
    file = write("request.yaml", fleet_request(p99_ms=1))
    status, output, errors = run("size", file, "--server", server.url)
    assert (status, output, errors) == (1, "", run("size", file)[2])


@pytest.mark.parametrize("table", [None, "users"])
def test_show_draws_a_fleet_or_a_table_of_its_plan(run, fleet, table):
    fleet.save("fleet.json")
    expected = drawn(fleet.plan, table=table) if table else drawn(fleet)
    assert run("show", "fleet.json", *["--table", table] * bool(table)) == (0, expected, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["size", "bad.json"], "bad.json:1: spair: unknown field; did you mean 'spare'?"),
        (["size", "good.yaml", "-o", "./good.yaml"], "would overwrite the request"),
        (["size", "fleet.json"], "is a fleet, not a request"),
        (["plan", "good.yaml"], "are for `shardplan size`"),
    ],
)
def test_bad_input_exits_with_2_and_says_what_is_wrong(run, fleet, arguments, message):
    write("good.yaml", fleet_request())
    Path("bad.json").write_text(json.dumps(fleet_request(spair=1)))
    fleet.save("fleet.json")
    status, _, errors = run(*arguments)
    assert (status, message in errors) == (2, True), errors
