import re
from itertools import pairwise

import pytest
from rich.cells import cell_len

from shardplan import ShardplanError, tile_slices
from tests.support.pictures import CPU, drawn, line_of, mixed, placed, request, table, words


def heights(text):
    """The lines that each band of tiles takes, with its border."""
    rules = [at for at, line in enumerate(text.splitlines()) if line.startswith(("┌", "├", "└"))]
    return [b - a for a, b in pairwise(rules)]


def widths(text):
    return [len(part) + 1 for part in line_of(text, "┌")[1:-1].split("┬")]


def test_row_tiles_are_labelled_and_in_proportion():
    text = drawn(mixed(), table="items")
    assert "gpu:0 · host 0 · rows 0-262,143 · 8.00 MiB · 90% of ids" in text
    assert "gpu:2 · host 1 · rows 262,144-1,048,575 · 24.00 MiB · 2% of ids" in text
    assert "cpu:0 · host 2 · rows 1,048,576-4,194,303 · 96.00 MiB · 8% of ids" in text
    lines = heights(text)
    assert lines == pytest.approx([sum(lines) * part / 16 for part in (1, 3, 12)], abs=1)
    assert "XLA" not in text


def test_column_tiles_are_in_proportion():
    text = drawn(mixed(), table="sparse:wide")
    assert widths(text) == [round(79 * 28 / 120), round(79 * 92 / 120)]
    assert "gpu:3 · host 1 · cols 28-119 · 6.00 MiB" in text


def test_copies_share_a_tile_and_exact_strings_are_given():
    text = drawn(mixed(), table="tiny")
    assert "gpu:0-3 · host 0-1 · rows 0-3 · cols 0-27 · 4 copies of 128 B" in text
    assert "XLA {replicated}" in words(text)
    assert "XLA {maximal device=1}" in words(drawn(mixed(), table="users"))


def test_a_label_that_does_not_fit_is_listed():
    shards = ("cpu", 0, 4), ("cpu", 0, 252)
    plan = placed(request([table("t", dim=256)]), {"t": ("column_wise", *shards)})
    text = drawn(plan, table="t")
    assert "cpu:0 host 2 cols 0-3 7.88 KiB" in words(text)
    assert "drawn larger than they are" in text


def test_many_tiles_are_drawn_in_runs():
    made = request([table("t", 80_000)], [{**CPU, "world_size": 80, "remote": False}])
    plan = placed(made, {"t": ("row_wise", *(("cpu", rank, 1000) for rank in range(80)))})
    text = drawn(plan, table="t")
    assert len(heights(text)) == 8
    assert "cpu:70-79 · host 0 · rows 70,000-79,999 · 312.50 KiB in 10 tiles" in text
    assert "cpu:79 host 0 rows 79,000-79,999" in words(drawn(plan, table="t", everything=True))


def test_an_xla_string_over_two_hosts():
    text = drawn("{devices=[2,2]<=[2,2]T(1,0)}", shape=(8, 6), local_world_size=2)
    assert re.findall(r"device:(\d) · host (\d) · rows (\S+)", text) == [
        ("0", "0", "0-3"),
        ("2", "1", "0-3"),
        ("1", "0", "4-7"),
        ("3", "1", "4-7"),
    ]


def test_partial_replication_and_empty_tiles():
    text = drawn("{devices=[2,1,2]<=[4] last_tile_dim_replicate}", shape=(8, 6))
    assert "device:2-3 · rows 4-7 · 2 copies of 4" in text
    assert "Empty tiles: device:3." in drawn("{devices=[4]<=[4]}", shape=(3,))
    assert "no elements" in drawn("{devices=[2,1]<=[2]}", shape=(0, 4))


@pytest.mark.parametrize(
    ("sharding", "shape"),
    [
        ("{replicated}", ()),
        ("{maximal device=3}", (5,)),
        ("{devices=[64]<=[64]}", (1000,)),
        ("{devices=[16,4]<=[64]}", (17, 3)),
        ("{devices=[1,19]<=[19]}", (10**12, 10**12)),
        ("{devices=[4,4,4]<=[8,8]T(1,0)}", (9, 9, 9)),
        ("{devices=[1,2,1,8,4]<=[64] last_tile_dim_replicate}", (3, 4, 5, 60)),
    ],
)
def test_any_tiling_is_a_closed_box_in_80_columns(sharding, shape):
    text = drawn(sharding, shape=shape, devices=range(64))
    box = [line for line in text.splitlines() if line.startswith(("┌", "│", "├", "└"))]
    assert len(set(map(cell_len, box))) == 1
    assert max(map(cell_len, text.splitlines())) <= 80
    assert len(text.splitlines()) <= 60
    listed = drawn(sharding, shape=shape, devices=range(64), everything=True)
    devices = [int(device) for device in re.findall(r"(?m)^device:(\d+)", listed)]
    assert devices == list(tile_slices(sharding, shape, range(64)))


def test_a_sharded_activation():
    torch = pytest.importorskip("torch")
    import shardplan_torch

    mesh = shardplan_torch.Mesh(mixed(), "gpu", emulate=True)
    value = shardplan_torch.mark_sharding(torch.zeros(8, 4), mesh, (0, None))
    gathers = shardplan_torch.counters()["gathers"]
    text = drawn(value, plan=mixed())
    assert "Sharded [8, 4] · split by batch · {devices=[4,1]<=[4]}" in text
    assert "gpu:3 · host 1 · rows 6-7 · 32 B" in text
    assert "gpu:3 · rows 6-7 · 32 B" in value._repr_html_()
    assert shardplan_torch.counters()["gathers"] == gathers
    other = placed(
        request([table("t")], [{**CPU, "remote": False}]), {"t": ("table_wise", ("cpu", 0))}
    )
    with pytest.raises(ShardplanError, match="no rank 0 of 'gpu'"):
        drawn(value, plan=other)


@pytest.mark.parametrize(
    ("sharding", "expected"),
    [
        ("{devices=[2,2]<=[2,2]T(1,0)}", ["Tiles [2, 2]", "device:2 · dim0 0 · dim1 1 · 1 tile"]),
        ("{devices=[2,1,2]<=[4] last_tile_dim_replicate}", ["Tiles [2, 1]", "device:2-3 · dim0 1"]),
        ("{maximal device=3}", ["device:3"]),
        ("{replicated}", ["a copy on every device"]),
    ],
)
def test_a_string_with_no_shape_is_drawn_as_its_tiles(sharding, expected):
    text = drawn(sharding)
    assert all(part in text for part in expected), text
