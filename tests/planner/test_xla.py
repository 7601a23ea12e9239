import math

import pytest

from shardplan import ShardplanError, tile_slices
from shardplan._schema import Located, Shard, TablePlacement
from shardplan._xla import table_sharding
from tests.support.xla_tilings import CASES, PARSER_CASES, slices_of

REFUSED = {
    "{manual}": "'manual' form",
    "{unknown}": "'unknown' form",
    "{unreduced}": "'unreduced' form",
    "{devices=[2,1,2]<=[4] last_tile_dims={manual}}": "'manual' form",
    "{{replicated}, {devices=[2]0,1}}": "tuple sharding",
    "{devices=[2,2]0,0,1,2}": "device 0 is listed twice",
    "{devices=[1,1]0}": "2 devices or more",
    "": "is not {replicated}",
}


@pytest.mark.parametrize("form", ["hlo_sharding", "hlo_sharding_explicit"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_slices_are_those_that_xla_gave(case, form):
    assert tile_slices(case[form], case["shape"], case["mesh_device_ids"]) == slices_of(case)


@pytest.mark.parametrize("case", PARSER_CASES, ids=lambda case: case["input"])
def test_recorded_strings_are_read_as_xla_reads_them_or_refused_by_name(case):
    text, shape, devices = case["input"], (16, 16), range(16)
    if text in REFUSED:
        with pytest.raises(ShardplanError, match=REFUSED[text]):
            tile_slices(text, shape, devices)
        return
    order = case.get("tile_devices", range(4))
    devices = range(max(order) + 1)
    held = tile_slices(text, shape, devices)
    assert held == tile_slices(case["canonical"], shape, devices)
    if "tile_dims" in case:
        rows, columns = case["tile_dims"][:2]
        copies = math.prod(case["tile_dims"][2:])
        corners = [(r * 16 // rows, c * 16 // columns) for r in range(rows) for c in range(columns)]
        assert [(held[d][0][0], held[d][1][0]) for d in order] == [
            corner for corner in corners for _ in range(copies)
        ]


def test_maximal_is_one_device_and_its_number_is_a_position():
    assert tile_slices("{maximal device=1}", (4, 2)) == {1: [(0, 4), (0, 2)]}
    assert tile_slices("{maximal device=1}", (), devices=[7, 5]) == {5: []}


def test_tile_counts_of_ten_and_more():
    held = tile_slices("{devices=[12,10]<=[120]}", (24, 100))
    assert len(held) == 120
    assert held[119] == [(22, 24), (90, 100)]


def test_a_size_that_does_not_divide_leaves_the_last_tiles_short():
    assert tile_slices("{devices=[4]<=[4]}", [5]) == {
        0: [(0, 2)],
        1: [(2, 4)],
        2: [(4, 5)],
        3: [(5, 5)],
    }


def test_spaces_between_tokens_do_not_matter():
    spaced = " { devices = [2, 1, 2] <= [2, 2] T(1, 0)\n last_tile_dims={ replicated } } "
    tight = "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}"
    assert tile_slices(spaced, (4, 4)) == tile_slices(tight, (4, 4))


@pytest.mark.parametrize(
    ("sharding", "shape", "devices", "message"),
    [
        ("{replicated}", (4,), None, "pass their ids as `devices`"),
        ("{devices=[2,2]<=[4]}", (4,), None, "tiles 2 dimensions, and the shape has 1"),
        ("{devices=[2,2]0,1,2}", (4, 4), None, "need 4 devices, and the sharding has 3"),
        ("{devices=[0,2]<=[2]}", (4, 4), None, "need 0 devices"),
        ("{devices=[2]0 1}", (4,), None, "is not {replicated}"),
        ("{devices=[4]<=[2,2]T(0,0)}", (4,), None, "not an order of the 2 axes"),
        ("{devices=[2]0,2}", (4,), [5, 6], "position 2 of 2 devices"),
        ("{devices=[2]0,1}", (4,), [5, 5], "each device once"),
        ("{devices=[2]0,1}", (-4,), None, "negative"),
        ("{devices=[2]0,1}", (4.5,), None, "whole numbers"),
        ("{devices=[2]0,1 shard_as 3}", (4,), None, "'shard_as' form"),
        ('{replicated metadata={op_name="a"}}', (4,), [0], "'metadata' form"),
        ("{devices=[999999999]<=[999999999]}", (4,), None, "not 1 to 65536"),
        (None, (4,), None, "a sharding is a string"),
    ],
)
def test_bad_input_is_refused_with_its_numbers(sharding, shape, devices, message):
    with pytest.raises(ShardplanError, match=message):
        tile_slices(sharding, shape, devices)


def rows(*cuts, ranks=None, groups=None):
    spans = list(zip((0, *cuts), cuts, strict=False))
    return [
        ((groups or "g" * len(cuts))[i], (ranks or range(len(cuts)))[i], (a, 0), (b - a, 8))
        for i, (a, b) in enumerate(spans)
    ]


def copies(*ranks):
    return [("g", rank, (0, 0), (10, 8)) for rank in ranks]


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        (copies(2), "{maximal device=2}"),
        (copies(0, 1, 2, 3), "{replicated}"),
        (copies(3, 1), "{devices=[1,1,2]1,3 last_tile_dim_replicate}"),
        (rows(5, 10), "{devices=[2,1]<=[2]}"),
        (rows(5, 10, ranks=[3, 1]), "{devices=[2,1]3,1}"),
        (rows(3, 6, 9, 10), "{devices=[4,1]<=[4]}"),
        ([("g", 1, (0, 0), (10, 4)), ("g", 0, (0, 4), (10, 4))], "{devices=[1,2]1,0}"),
        (rows(3, 6, 8, 10), None),
        (rows(4, 10), None),
        (rows(5, 10, groups="gh"), None),
        ([("g", 0, (0, 0), (10, 4)), ("g", 0, (0, 4), (10, 4))], None),
    ],
)
def test_a_table_has_a_string_only_where_it_is_exact(shards, expected):
    located = tuple(
        Located(group, Shard(table="t", rank=rank, offsets=offsets, sizes=sizes))
        for group, rank, offsets, sizes in shards
    )
    assert table_sharding(TablePlacement("row_wise", located), (10, 8), world_size=4) == expected
