import pytest
from rich.cells import cell_len

from shardplan import ShardplanError, diff, make_plan
from shardplan_api._cli import main
from tests.support.pictures import (
    CPU,
    GPU,
    PLACEMENTS,
    TABLES,
    colossal,
    drawn,
    hostile,
    mixed,
    placed,
    request,
    table,
    words,
)

MIB = 1 << 20


def changes(difference):
    return [(table.table, table.change, table.moved_bytes) for table in difference.tables]


def test_a_plan_does_not_differ_from_itself():
    same = diff(mixed(), mixed())
    assert (same.tables, same.moved_bytes, same.memory_change_bytes) == ((), 0, 0)
    assert "No table moved; nothing to copy." in str(same)


def test_only_what_a_rank_did_not_hold_is_copied(tmp_path, capsys):
    moved = {
        **PLACEMENTS,
        "users": ("table_wise", ("cpu", 0)),
        "items": ("row_wise", ("gpu", 0, 1 << 19), ("gpu", 2, 1 << 19), ("cpu", 0, 3 << 20)),
        "tiny": ("table_wise", ("gpu", 3)),
    }
    before, after = mixed(), placed(request(TABLES), moved)
    difference = diff(before, after)
    assert changes(difference) == [
        ("users", "moved", 32 * MIB),
        ("items", "moved", 8 * MIB),
        ("tiny", "moved", 0),
    ]
    assert difference.latency_change_us == after.latency_us - before.latency_us

    before.save(tmp_path / "a.json")
    after.save(tmp_path / "b.json")
    with pytest.raises(SystemExit, match="0"):
        main(["diff", str(tmp_path / "a.json"), str(tmp_path / "b.json")])
    text = capsys.readouterr().out
    assert text == f"{difference}\n"
    assert "3 of 4 tables moved; 40.00 MiB to copy, 24% of the weights." in text
    assert "users table_wise gpu:1 table_wise cpu:0 32.00 MiB" in words(text)
    assert "cpu:0 +32.0" in words(text)
    assert f"({after.latency_us / before.latency_us - 1:+.1%})" in text


def test_tables_and_devices_come_and_go():
    tables = [table("users", 3 << 19), table("new", 1 << 15), *TABLES[2:]]
    spare = {**CPU, "name": "spare"}
    places = {**PLACEMENTS, "new": ("table_wise", ("spare", 0))}
    after = placed(request(tables, [{**GPU, "memory": "64MiB"}, spare]), places)
    difference = diff(mixed(), after)
    assert changes(difference) == [
        ("users", "resized", 16 * MIB),
        ("new", "added", MIB),
        ("items", "removed", 0),
    ]
    assert difference.memory_change_bytes == pytest.approx(-111 * MIB, abs=MIB)
    assert "0 of 4 tables moved, 1 resized, 1 added, 1 removed" in str(difference)


def test_a_table_that_grew_and_changed_ranks_counts_as_moved():
    def plan(rows, ranks):
        tables = [table(name, rows) for name in "abc"]
        places = {n: ("table_wise", ("gpu", r)) for n, r in zip("abc", ranks, strict=True)}
        return placed(request(tables), places)

    difference = diff(plan(1000, [0, 1, 2]), plan(1100, [1, 0, 2]))
    assert {table.table for table in difference.tables if table.moved} == {"a", "b"}
    assert "2 of 3 tables moved, 3 resized" in str(difference)


def test_the_bytes_are_those_that_a_replan_reports():
    smaller = [{**GPU, "world_size": 2, "memory": "48MiB"}, CPU]
    after = make_plan(request(TABLES, smaller, previous=mixed()))
    assert diff(mixed(), after).moved_bytes == after.replan.moved_bytes > 0


def test_large_and_hostile_differences_stay_readable():
    for before, after in ((colossal(), colossal(shift=1)), (mixed(), hostile())):
        text = drawn(diff(before, after))
        assert len(text.splitlines()) <= 50
        assert max(map(cell_len, text.splitlines())) <= 80
        assert text.replace("\n", "").isprintable()


def test_only_plans_are_compared():
    with pytest.raises(ShardplanError, match="after: must be a Plan"):
        diff(mixed(), "b.json")
