import json
import os
import pty
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from rich.cells import cell_len

from shardplan import Plan, ShardplanError, diff, make_plan, show
from shardplan._schema import id_of
from shardplan_api._cli import main
from tests.support.pictures import (
    CPU,
    GPU,
    HOSTILE,
    TABLES,
    colossal,
    drawn,
    hostile,
    line_of,
    lopsided,
    mixed,
    placed,
    request,
    table,
    words,
)


def resealed(plan, **fields):
    stored = {k: v for k, v in {**json.loads(plan.to_json()), **fields}.items() if v is not None}
    return Plan.parse({**stored, "id": id_of(stored)})


def test_each_group_has_a_row():
    text = words(drawn(mixed()))
    assert "4 tables · 168.00 MiB · 5 ranks · batch 256" in text
    for row in (
        "table_wise gpu 1 1 1 32.00 MiB",
        "row_wise gpu 1 2 2 32.00 MiB",
        "row_wise cpu 1 1 1 96.00 MiB",
        "column_wise gpu 1 2 2 8.00 MiB",
        "data_parallel gpu 1 4 4 512 B",
    ):
        assert row in text
    assert "1 on one device, 1 split by columns, 1 split by batch, 1 partial" in text


def test_ranks_are_gathered_by_host_with_bars_to_scale():
    plan = mixed()
    bars = re.findall(r"(?m)^(\d?) +(\w+:\d) +([▇░·]+) +\S+% .*? ([▇░·]+) .*?(◀?)$", drawn(plan))
    assert [bar[:2] for bar in bars] == [
        ("0", "gpu:0"),
        ("", "gpu:1"),
        ("1", "gpu:2"),
        ("", "gpu:3"),
        ("2", "cpu:0"),
    ]
    slowest = max(rank.latency_us for rank in plan.ranks)
    for (_, _, memory, time, mark), rank in zip(bars, plan.ranks, strict=True):
        used = (rank.weight_bytes + rank.buffer_bytes) / rank.capacity_bytes
        for bar, share in ((memory, used), (time, rank.latency_us / slowest)):
            assert len(bar.rstrip("·")) == max(1, round(share * len(bar)))
        assert bool(mark) == (rank.latency_us == slowest)


def test_a_rank_that_takes_most_of_the_time_is_the_bottleneck():
    cause = r"Bottleneck cpu:1 (9\d|>99)% of the latency; \d\d% of that is looking up hot"
    assert re.search(cause, words(drawn(lopsided())))


@pytest.mark.parametrize(
    ("tables", "ranks", "cause"),
    [
        ([table("wide", dim=1024, pooling_factors=900)], 2, "moving ids and outputs, led by wide"),
        ([table("thin")], 16, "starting kernel calls"),
    ],
)
def test_a_gather_that_takes_most_of_the_time_is_the_bottleneck(tables, ranks, cause):
    made = request(tables, [{**GPU, "world_size": 16, "local_world_size": 16, "memory": "1GiB"}])
    cuts = [("gpu", rank, 1000 // ranks + (rank < 1000 % ranks)) for rank in range(ranks)]
    plan = placed(made, {tables[0]["name"]: ("row_wise", *cuts)})
    share = f"{plan.gather_us / plan.latency_us:.0%} of the latency"
    assert re.search(f"Bottleneck the gather {share}; .* of that is {cause}", words(drawn(plan)))


@pytest.mark.parametrize(
    ("bound", "text"),
    [(80.0, "25.0% above it"), (99.999, "under 0.1% above"), (100.0, "proved optimal")],
)
def test_distance_to_the_bound(bound, text):
    plan = resealed(mixed(), latency_us=100.0, lower_bound_us=bound)
    assert text in line_of(drawn(plan), "Bound")


def test_a_plan_with_only_the_required_fields_is_drawn():
    assert "1 partial" in drawn(resealed(mixed(), outputs=None, gather_us=None))
    with pytest.raises(ShardplanError, match="has no shard"):
        show(resealed(mixed(), groups=json.loads(mixed().to_json())["groups"][1:]))


def test_preferences_and_replanning_are_reported():
    plan = make_plan(request(TABLES, preferred_sharding_types=["data_parallel"], previous=mixed()))
    text = words(drawn(plan))
    assert f"{len(plan.preferences.skipped)} skipped" in text
    assert "Skipped For Because data_parallel" in text
    assert re.search(r"Replan [\d.]+ \w*B to copy", text)
    assert "Replan" not in drawn(mixed())


def test_a_large_plan_is_summarised_with_a_bar_for_every_rank():
    text = drawn(colossal())
    assert len(text.splitlines()) <= 60
    assert max(map(cell_len, text.splitlines())) <= 80
    assert len(re.findall("[▁▂▃▄▅▆▇]", text)) == 2 * 80
    assert "and 1,996 more; --all lists them" in text


def test_everything_lists_each_rank_and_table():
    names = [f"t{index}" for index in range(30)]
    made = request([table(name) for name in names], [{**GPU, "world_size": 30, "memory": "1GiB"}])
    plan = placed(made, {name: ("table_wise", ("gpu", i)) for i, name in enumerate(names)})
    text = drawn(plan, everything=True)
    assert sorted(re.findall(r"(?m)^(t\d+) ", text)) == sorted(names)
    assert len(re.findall(r"gpu:\d+ +[▇░]", text)) == 30


def test_a_thousand_hosts_still_fit_a_screen():
    hosts = {**CPU, "world_size": 1024, "local_world_size": 1}
    made = request([table("only")], [{**GPU, "memory": "1GiB"}, hosts])
    text = drawn(placed(made, {"only": ("table_wise", ("cpu", 1023))}))
    assert len(text.splitlines()) <= 50
    assert line_of(text, "-1023").endswith("◀")


@pytest.mark.parametrize("name", [None, *HOSTILE])
def test_names_stay_text(name):
    text = drawn(hostile(), table=name, everything=name is None)
    assert text.replace("\n", "").isprintable()
    assert max(map(cell_len, text.splitlines())) <= 80
    if name:
        assert repr(name)[1:-1] in "".join(text.splitlines()[:2]).replace(" ·", "")
        box = [line for line in text.splitlines() if line[:1] and line[0] in "┌│├└"]
        assert set(map(cell_len, box)) == {80}


def test_notebook_html_has_no_markup_of_the_users():
    class Reader(HTMLParser):
        tags, text = frozenset(), ""

        def handle_starttag(self, tag, attributes):
            self.tags |= {tag}

        def handle_data(self, data):
            self.text += data

    for subject in (hostile(), diff(mixed(), hostile())):
        reader = Reader()
        reader.feed(subject._repr_html_())
        assert reader.tags == {"pre", "span"}
        assert "<script>" in reader.text


def run_show(path, stdout=subprocess.PIPE, **environment):
    inherited = {k: v for k, v in os.environ.items() if "COLOR" not in k and "TTY" not in k}
    command = [sys.executable, "-m", "shardplan_api", "show", path]
    return subprocess.Popen(command, stdout=stdout, env={**inherited, **environment})


def test_a_terminal_gets_colour_and_a_pipe_gets_plain_text(tmp_path):
    mixed().save(path := tmp_path / "plan.json")
    piped = run_show(path, COLUMNS="200", PYTHONIOENCODING="utf-8").communicate()[0].decode()
    assert piped == drawn(mixed())

    ours, theirs = pty.openpty()
    shown = b""
    with run_show(path, theirs, TERM="xterm-256color", COLUMNS="80"), open(ours, "rb", 0) as screen:
        os.close(theirs)
        try:
            while chunk := screen.read(4096):
                shown += chunk
        except OSError:  # how Linux ends a terminal's output
            pass
    assert b"\x1b[38;5;" in shown
    assert re.sub(r"\x1b\[[\d;]*m|\r", "", shown.decode()) == piped


def test_a_stream_without_unicode_gets_ascii(tmp_path):
    hostile().save(path := tmp_path / "plan.json")
    text = run_show(path, PYTHONIOENCODING="ascii").communicate()[0].decode("ascii")
    assert "# shards" in text
    assert " us " in text


def test_importing_shardplan_does_not_load_the_pictures():
    code = """
import sys, shardplan
before = set(sys.modules)
shardplan.show("{maximal device=0}", shape=[4])
assert "shardplan._pictures.picture" in set(sys.modules) - before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "absent.json"], "absent.json"),
        (["show", "plan.json", "--table", "user"], "did you mean 'users'"),
        (["show", "plan.json", "--html", "no/folder.html"], "cannot be written"),
        (["show", "plan.json", "--html", "plan.json"], "would overwrite"),
        (["show", "plan.json", "--shape", "4"], "only with an XLA"),
        (["show", "plan.json", "--devices", "4"], "only with an XLA"),
        (["show", "{devices=[2]0,0}"], "listed twice"),
        (["show", "{replicated}", "--shape", "1,000"], "such as 8,16"),
        (["show", "{manual}", "--shape", "4"], "'manual'"),
        (["diff", "plan.json", "request.json"], "looks like a request"),
    ],
)
def test_bad_input_exits_with_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mixed().save("plan.json")
    mixed().request.save("request.json")
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == 2
    assert message in capsys.readouterr().err
    assert Plan.load("plan.json") == mixed()


def test_other_values_are_refused():
    with pytest.raises(ShardplanError, match=r"Plan\.load"):
        show("plan.json")
