"""Whatever is put wherever, it is refused by name or read in a way that the schema describes."""

import json
import random

import jsonschema_rs
import pytest

from shardplan import InvalidRequestError, Plan, Request
from tests.support.documents import YAML, full_request, places, plan_of, replaced, resealed

CYCLE = []
CYCLE.append(CYCLE)
JSON_VALUES = [
    *(None, True, 0, 1, -1, 2, 0.5, 4096, 2**63, 1e308),
    *(
        "",
        " ",
        "a",
        "2",
        " 1e1 ",
        "1e999",
        "1e-999",
        "1_",
        "٣",
        "2 kb",
        "T4",
        "Row-Wise",
        "no",
        "\0",
    ),
    *([], [[]], [None], [1, 1], ["a", "a"], {}, {"": None}, {"a": {}}),
]
PYTHON_VALUES = [
    *(10**5000, float("nan"), float("-inf"), 1j, "\ud800", "9" * 5000, b"a", object(), int),
    *({1}, {1: 2}, {None: {}}, {(1,): {}}, {"\ud800": {}}, {10**5000: 1}, CYCLE, iter([])),
]


def validator(model, mode):
    return jsonschema_rs.validator_for(model.model_json_schema(mode=mode))


def attempt(build, data):
    try:
        return build(data)
    except InvalidRequestError as error:
        message = str(error)
    assert message.replace("\n", "").isprintable()
    assert 0 < len(message) < 5000
    return None


def test_any_value_in_any_field_of_a_request():
    accepted, emitted = validator(Request, "validation"), validator(Request, "serialization")
    data, passed = full_request(), 0
    for steps in places(data):
        for index, value in enumerate(JSON_VALUES + PYTHON_VALUES):
            changed = replaced(data, steps, value)
            if made := attempt(Request.parse, changed):
                passed += 1
                assert index < len(JSON_VALUES), (steps, index)
                accepted.validate(changed)
                dumped = json.loads(made.to_json())
                emitted.validate(dumped)
                accepted.validate(dumped)
                assert Request.parse(dumped) == made
    assert passed > 100


def test_any_value_in_any_field_of_a_plan():
    stored, rng = json.loads(plan_of(full_request()).to_json()) | {"future": 1}, random.Random(0)
    validator(Plan, "serialization").validate(stored)
    for steps in list(places(stored))[1:]:
        if steps[0] == "request":
            continue
        for value in PYTHON_VALUES:
            assert attempt(Plan.parse, replaced(stored, steps, value)) is None or steps == ("id",)
        for value in [*rng.sample(JSON_VALUES, 12), "\ud800"]:
            changed = resealed(replaced(stored, steps, value))
            if made := attempt(Plan.parse, changed):
                assert json.loads(made.to_json()) == changed


@pytest.mark.parametrize("text", [YAML, json.dumps(full_request())], ids=["yaml", "json"])
def test_any_damage_to_a_file(write, text):
    rng, refused = random.Random(0), 0
    marks = [
        *"{}[],:-&*!|>'\"#%@`?\\\t\n\r \0\x85\ufeff",
        "<<: ",
        "? ",
        "!!",
        "&a ",
        "*a",
        "\\ud800",
    ]
    for _ in range(700):
        damaged = text
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged))
            damaged = damaged[:at] + rng.choice(marks) + damaged[at + rng.choice([0, 1, 9]) :]
        refused += attempt(Request.load, write(damaged, "request")) is None
    assert 350 < refused < 700


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_the_schema_describes_every_field(mode):
    schema = Plan.model_json_schema(mode=mode)
    for name, part in (schema["$defs"] | {"Plan": schema}).items():
        for field, described in part.get("properties", {}).items():
            assert described.get("description"), f"{name}.{field}"


@pytest.mark.parametrize(
    ("steps", "value"),
    [
        (("batch_size",), True),
        (("topology", "device_groups", 0, "memory"), 16),
        (("topology", "device_groups", 0, "hardware"), "a1000"),
        (("topology", "device_groups", 0, "hardware"), {"host_link": {"speed": 1}}),
        (("model", "modules", 0, "tables"), []),
        (("model", "modules", 0, "tables", 0, "data_type"), "INT9"),
    ],
)
def test_the_schema_refuses_what_is_wrong_in_itself(steps, value):
    assert not validator(Request, "validation").is_valid(replaced(full_request(), steps, value))
