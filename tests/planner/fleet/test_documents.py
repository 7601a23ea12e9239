"""A fleet request's checks, and a fleet as a file and as a picture."""

import json

import pytest

from shardplan import Fleet, FleetRequest, InvalidRequestError, Plan, Request, show, size_fleet
from shardplan._schema import id_of
from tests.support import CONFIGS
from tests.support.fleets import fleet_data, machine, of_gib, sized

TEXT = """\
model:
  modules: [{kind: embedding_bag, tables: [{name: a, num_embeddings: 10, embedding_dim: 8}]}]
traffic: {requests_per_s: 100, p99_ms: 30, dense_ms: 4}
spare: 1
machines:
  - {name: one, price: 1, cores: 1, memory: 8GiB}
  - {name: two, price: 2, cores: 2, memory: 8GiB, gpus: {memory: 16GiB, hardware: t4}}
"""
NAME = "<b>\x1b[31m</script>"


@pytest.fixture(scope="module")
def fleet():
    return sized([of_gib("users", 1)], [machine(NAME)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("p99_ms", "p99", "3: traffic.p99: unknown field; did you mean 'p99_ms'"),
        ("p99_ms: 30", "p99_ms: .nan", "3: traffic.p99_ms: "),
        ("requests_per_s: 100", "requests_per_s: 0", "3: traffic.requests_per_s: "),
        (", dense_ms: 4", "", "3: traffic.dense_ms: is required"),
        ("dense_ms: 4", "dense_ms: 4, python_ms: 5", "3: traffic.python_ms: is a part of"),
        ("spare: 1", "spare: 9", "4: spare: "),
        ("spare: 1", "topology: roomy", "4: topology: is what sizing works out"),
        ("spare: 1", "constraints: {b: {colocate: x}}", "4: constraints.b: matches no table"),
        ("spare: 1", "constraints: {a: {device_group: worker}}", "4: .*did you mean 'workers'"),
        ("price: 1,", "price: -1,", r"6: machines\[0\].price: "),
        ("8GiB}", "8}", r"6: machines\[0\].memory: "),
        ("8GiB}", "8GiB, reserve: 9GiB}", r"6: machines\[0\].reserve: is 1.00 GiB more"),
        ("8GiB}", "8GiB, hardware: t4}", r"6: machines\[0\].hardware: 't4' is not a preset"),
        ("name: two", "name: one", r"7: machines\[1\].name: duplicate"),
        ("hardware: t4", "hardware: cpu", r"7: machines\[1\].gpus.hardware: "),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, old, new, message):
    (path := tmp_path / "target.yaml").write_text(TEXT.replace(old, new))
    with pytest.raises(InvalidRequestError, match=f"target.yaml:{message}"):
        FleetRequest.load(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty.* for `shardplan size` with `traffic` and `machines`"),
        ("trafic: {p99_ms: 30}", "1: trafic: unknown field; did you mean 'traffic'"),
        ("traffic: {p99_ms: 30", "^(?!.*not a request)"),
    ],
)
def test_a_faulty_file_for_the_traffic_is_told_what_sizing_needs(tmp_path, text, message):
    (path := tmp_path / "traffic.yaml").write_text(text)
    with pytest.raises(InvalidRequestError, match=message):
        FleetRequest.load(path)


def test_a_long_price_list_is_refused():
    data = fleet_data([of_gib("a", 1)], [machine(f"m{n}") for n in range(33)])
    with pytest.raises(InvalidRequestError, match="33 machines are over the limit of 32"):
        FleetRequest.parse(data)


def test_files_merge_by_their_top_level_keys(tmp_path):
    (target := tmp_path / "target.yaml").write_text(TEXT.splitlines()[2])
    files = CONFIGS / "models/criteo_kaggle.yaml", CONFIGS / "machines.yaml", target
    request = FleetRequest.load(*files)
    assert (len(request.model.tables()), len(request.machines), request.spare) == (26, 8, 1)


def test_planning_a_fleet_request_points_to_sizing(tmp_path):
    (path := tmp_path / "target.yaml").write_text(TEXT)
    with pytest.raises(InvalidRequestError, match="are for `shardplan size`"):
        Request.load(path)


def test_only_a_fleet_request_is_sized(fleet):
    with pytest.raises(InvalidRequestError, match="expected a FleetRequest, not a Request"):
        size_fleet(fleet.plan.request)


@pytest.mark.parametrize("name", ["fleet.json", "fleet.yaml"])
def test_a_saved_fleet_loads_as_it_was(fleet, tmp_path, name):
    fleet.save(tmp_path / name)
    assert Fleet.load(tmp_path / name).to_json() == fleet.to_json()


def test_a_fleets_file_serves_as_its_plans(fleet, tmp_path):
    fleet.save(tmp_path / "fleet.json")
    assert Plan.load(tmp_path / "fleet.json").to_json() == fleet.plan.to_json()


def test_fields_of_a_later_version_are_kept(fleet):
    data = json.loads(fleet.to_json())
    data["pools"][0]["zone"] = "b"
    data["id"] = id_of(data)
    assert json.loads(Fleet.parse(data).to_json()) == data


@pytest.mark.parametrize(
    ("change", "message"),
    [({"price": 0.5}, "the fleet was edited"), ({"format_version": 2}, "upgrade shardplan")],
)
def test_a_changed_or_newer_fleet_is_refused(fleet, change, message):
    with pytest.raises(InvalidRequestError, match=message):
        Fleet.parse(json.loads(fleet.to_json()) | change)


def test_a_plan_is_not_taken_for_a_fleet(fleet):
    with pytest.raises(InvalidRequestError, match="is a plan, not a fleet"):
        Fleet.model_validate_json(fleet.plan.to_json())


def test_the_terminal_shows_the_machines_the_limit_and_a_plot(fleet, capsys):
    show(fleet)
    text = capsys.readouterr().out
    assert all(x in text for x in (f"price {fleet.price:.2f}", fleet.limited_by, "■", "Assumed"))
    assert "\x1b[31m" not in text
