"""Outputs that stay on the ranks that made them."""

import pytest
import torch

from shardplan_torch import Sharded, counters, shard
from tests.support import builders as b
from tests.support.oracle import Oracle, assert_close

TABLES = [b.Table(name, 10) for name in ("whole", "columns", "copies", "rows")]
PLACEMENTS = {
    "whole": b.table_wise(2),
    "columns": b.column_wise(3, 1, sizes=[4, 12]),
    "copies": b.data_parallel(1, 0),
    "rows": b.row_wise(0, ("far", 1)),
}
BATCH = b.make_batch({table.name: [[1, 7], [], [8, 9, 2]] for table in TABLES})


def look_up(pooled):
    source = b.collection(TABLES, pooled)
    plan = b.plan_for(source, PLACEMENTS)
    return shard(source, plan, output="sharded")(BATCH), plan, Oracle(source)


@pytest.mark.parametrize(
    ("pooled", "shapes"),
    [
        (True, [[(3, 16)], [(3, 4), (3, 12)], [(2, 16), (1, 16)], [(3, 16), (3, 16)]]),
        (False, [[(5, 16)], [(5, 4), (5, 12)], [(2, 16), (3, 16)], [(2, 16), (3, 16)]]),
    ],
)
def test_pieces_lie_as_the_plan_states(pooled, shapes):
    result, plan, _ = look_up(pooled)
    assert all(isinstance(value, Sharded) for value in result.values())
    assert {key: value.layout for key, value in result.items()} == {
        output.table: output.layout for output in plan.outputs
    }
    assert [[piece.shape for piece in value.pieces] for value in result.values()] == shapes
    assert [[tile[:2] for tile in value.tiles] for value in result.values()] == [
        [("host", 2)],
        [("host", 3), ("host", 1)],
        [("host", 1), ("host", 0)],
        [("host", 0), ("far", 1)],
    ]


def test_a_partial_piece_holds_only_its_own_rows():
    result, _, oracle = look_up(pooled=True)
    table = oracle.weights["rows"].float()
    assert_close(result["rows"].pieces[0], torch.stack([table[1], table[0] * 0, table[2]]))
    result, _, _ = look_up(pooled=False)
    assert_close(result["rows"].pieces[1], table[[7, 8, 9]])
    assert [positions.tolist() for positions in result["rows"].positions] == [[0, 4], [1, 2, 3]]
    assert result["rows"].lengths.tolist() == [2, 0, 3]


@pytest.mark.parametrize("pooled", [True, False])
def test_nothing_is_gathered_until_it_is_asked_for(pooled):
    before = counters()
    result, _, oracle = look_up(pooled)
    assert counters() == before
    whole = result["columns"].full()
    assert_close(whole, oracle(BATCH)["columns"])
    assert counters()["gathers"] == before["gathers"] + 1
    assert counters()["gathered_bytes"] == before["gathered_bytes"] + whole.nbytes
