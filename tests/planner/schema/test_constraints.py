import random
import re

import pytest

from shardplan import InvalidRequestError, Request
from tests.support.documents import refusal, request, table


def labels(tables, constraints):
    """Each table's `colocate`, which says whose value won."""
    if not isinstance(tables, dict):
        tables = {"sparse": tables}
    modules = {path: [table(name) for name in names] for path, names in tables.items()}
    given = {key: {"colocate": label} for key, label in constraints.items()}
    return [rule.colocate for rule in Request.parse(request(modules, constraints=given)).rules()]


def test_an_exact_name_beats_a_glob_and_more_literals_beat_fewer():
    keys = {"*": "any", "c?????": "one", "ca*": "two", "sparse:cat_0*": "long", "cat_0": "exact"}
    names = ["cat_0", "cat_00", "cat_10", "cot_10", "dog"]
    assert labels(names, keys) == ["exact", "long", "two", "one", "any"]


def test_constraints_combine_field_by_field():
    given = {
        "*": {"device_group": "gpu", "sharding_types": "row_wise", "ranks": [1]},
        "a": {"device_group": "host"},
    }
    first, second = Request.parse(request(constraints=given)).rules()
    assert (first.device_group, first.sharding_types, first.ranks) == (
        ("host",),
        ("row_wise",),
        (1,),
    )
    assert (first.source("device_group"), first.source("ranks")) == ("a", "*")
    assert second.device_group == ("gpu",)


def test_a_tie_is_an_error_only_where_it_decides_and_disagrees():
    (problem,) = refusal(labels, ["ab", "ax"], {"a*": "x", "*b": "y"}).problems
    assert problem.path == "constraints.a*.colocate"
    assert "'a*' and '*b' both match table 'ab'" in problem.message
    assert labels(["ab"], {"a*": "x", "*b": "x"}) == ["x"]
    assert labels(["ab"], {"a*": "x", "*b": "y", "ab": "z"}) == ["z"]
    same = {"a*": {"ranks": [0, 1], "device_group": "gpu"}, "*a": {"ranks": [1, 0]}}
    assert Request.parse(request(constraints=same)).rules()[0].ranks == (0, 1)


def test_bare_and_qualified_names():
    tables = {"user": ["id", "age"], "item": ["id", "a:b"], "": ["id"]}
    assert labels(tables, {"id": "x"}) == ["x", None, "x", None, "x"]
    assert labels(tables, {"id": "x", "item:id": "y", ":id": "z"}) == ["x", None, "y", None, "z"]
    assert labels(tables, {"user:*": "x", "a:b": "y"}) == ["x", "x", None, "y", None]
    assert labels(tables, {"*e*": "x"}) == [None, "x", None, None, None]


def test_only_star_and_question_mark_are_special():
    names = ["f[0]", "f0", "a.b", "axb", "a\nb", "(x+)"]
    found = labels(names, {"f[0]*": "1", "a.b*": "2", "(x+?": "3", "a?b": "4"})
    assert found == ["1", None, "2", "4", "4", "3"]


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("cat_O", "did you mean 'cat_0'?"),
        ("sparce:cat_0", "did you mean 'sparse:cat_0'?"),
        ("sparse", "write 'sparse:*'"),
        ("spa*", "write 'spa*:*'"),
        ("cat_[0-9]*", "only * and ? are special"),
    ],
)
def test_a_key_that_matches_nothing(key, words):
    message = str(refusal(labels, ["cat_0", "dog"], {key: "x"}))
    assert "matches no table" in message
    assert words in message


@pytest.mark.parametrize(
    ("given", "path", "words"),
    [
        ({"a": {"device_group": ["gpu", "hots"]}}, "a.device_group", "did you mean 'host'?"),
        ({"a": {"ranks": [0, 4]}}, "a.ranks", "no rank 4: 'gpu', the largest group allowed, has"),
        ({"a": {"ranks": [2], "device_group": "host"}}, "a.ranks", "no rank 2: 'host' has"),
        ({"*": {"ranks": [3]}, "a": {"device_group": "host"}}, "*.ranks", "constraint 'a' puts it"),
        ({"a": {"ranks": []}}, "a.ranks", "empty"),
        ({"a": {"ranks": "0, 1"}}, "a.ranks", "a list goes in [brackets]"),
        ({"a": {"sharding_types": ["row_wize"]}}, "a.sharding_types[0]", "mean 'row_wise'?"),
        ({"a": {"sharding_type": "row_wise"}}, "a.sharding_type", "mean 'sharding_types'?"),
    ],
)
def test_a_wrong_constraint_is_refused_by_name(given, path, words):
    (problem,) = refusal(Request.parse, request(constraints=given)).problems
    assert problem.path == f"constraints.{path}"
    assert words in problem.message


def test_a_changed_copy_has_rules_of_its_own():
    pinned = Request.parse(request(constraints={"a": {"device_group": "host"}}))
    moved = pinned.model_copy(update={"constraints": {"a": {"device_group": "gpu"}}})
    assert [one.rules()[0].device_group for one in (pinned, moved)] == [("host",), ("gpu",)]
    assert "matches no table" in str(refusal(pinned.model_copy, update={"constraints": {"c": {}}}))


def test_a_glob_of_many_stars_does_not_backtrack():
    assert "matches no table" in str(refusal(labels, ["a" * 200], {"*a" * 60 + "*b*": "x"}))


def test_the_index_finds_what_trying_every_table_finds():
    rng = random.Random(0)
    names = sorted({"".join(rng.choices("abc:", k=rng.randint(1, 6))) for _ in range(300)})
    data = request({path: [table(name) for name in names] for path in ("a", "bc")})
    model = Request.parse(data).model
    for _ in range(150):
        key = "".join(rng.choices("abc:**?", k=rng.randint(1, 5)))
        matches = re.compile(key.replace("*", ".*").replace("?", ".")).fullmatch
        expected = [
            bool(matches(name) or (":" in key and matches(f"{path}:{name}")))
            for path in ("a", "bc")
            for name in names
        ]
        try:
            made = Request.parse(data | {"model": model, "constraints": {key: {"ranks": 0}}})
            found = [rule.ranks is not None for rule in made.rules()]
        except InvalidRequestError:
            found = [False] * len(expected)
        assert found == expected, key
