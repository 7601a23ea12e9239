"""`shardplan diff` as a gate in CI."""

import json

import pytest

from shardplan import evaluate
from shardplan_api._cli import main
from tests.support.requests import group, placed, request, table, whole


@pytest.fixture
def diff(tmp_path, capsys):
    """Compares two plans. The second has one of four equal tables on a rank that is slower."""
    groups = [group("host"), group("slow", hardware={"id_ns": 10**5})]
    asked = request([table(name) for name in "abcd"], groups)
    shards = [whole(name) for name in "abcd"]
    before = evaluate(asked, [placed("table_wise", "host", *shards)])
    after = evaluate(
        asked, [placed("table_wise", "host", *shards[1:]), placed("table_wise", "slow", shards[0])]
    )
    before.save(tmp_path / "a")
    after.save(tmp_path / "b")

    def run(*options, order="ab"):
        with pytest.raises(SystemExit) as ended:
            main(["diff", *(str(tmp_path / name) for name in order), *options])
        return ended.value.code, *capsys.readouterr()

    run.before, run.after = before, after
    return run


def test_json_has_the_figures_even_past_a_limit(diff):
    status, output, errors = diff("--json", "--max-moved", "5%", "--max-slower", "10%")
    figures = json.loads(output)
    assert (status, errors.count("Over --max-")) == (1, 2)
    assert (figures["before"]["id"], figures["after"]["id"]) == (diff.before.id, diff.after.id)
    assert (figures["moved_bytes"], figures["moved_share"]) == (20_096, 0.25)
    assert figures["latency_change_us"] == diff.after.latency_us - diff.before.latency_us
    assert figures["tables"] == [
        {"table": "a", "change": "moved", "moved": True, "moved_bytes": 20_096}
    ]


@pytest.mark.parametrize(
    ("option", "limit", "order", "status"),
    [
        ("--max-moved", "25%", "ab", 0),
        ("--max-moved", "24.9%", "ab", 1),
        ("--max-moved", "0%", "aa", 0),
        ("--max-slower", "0%", "aa", 0),
        ("--max-slower", "0%", "ba", 0),
        ("--max-slower", "1000%", "ab", 1),
        ("--max-slower", "1e6%", "ab", 0),
        ("--max-moved", "0.05", "ab", 2),
        ("--max-slower", "-1%", "ab", 2),
    ],
)
def test_a_limit_sets_the_exit_status(diff, option, limit, order, status):
    found, _, errors = diff(option, limit, order=order)
    assert (found, option in errors) == (status, status > 0)
