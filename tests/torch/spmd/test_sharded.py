"""Lookups whose outputs stay on their ranks, and meet a mesh there."""

import pytest
import torch
from torch import nn

from shardplan import tile_slices
from shardplan_torch import Mesh, counters, mark_sharding, shard
from tests.support.builders import Table, collection, column_wise, plan_for, random_batch
from tests.support.sharded_models import PLACEMENTS, TABLES, sharded_collection


@pytest.fixture(scope="module")
def mesh():
    return Mesh(plan_for(collection(TABLES), PLACEMENTS), "host", axis_names=["model"])


def counted(function, *arguments):
    before = counters()
    result = function(*arguments)
    return result, [counters()[name] - before[name] for name in ("gathers", "gathered_bytes")]


@pytest.mark.parametrize("pooled", [True, False])
def test_nothing_is_gathered_until_asked_and_then_it_is_the_gathered_form(pooled):
    batch = random_batch(TABLES, 9)
    gathered, cost = counted(sharded_collection(pooled), batch)
    assert cost == [0, 0]
    outputs, cost = counted(sharded_collection(pooled, output="sharded"), batch)
    assert cost == [0, 0]
    for key, output in outputs.items():
        whole, cost = counted(output.full)
        assert cost == [1, sum(piece.nbytes for piece in output.pieces)]
        assert torch.equal(whole, gathered[key] if pooled else gathered[key].values())
        assert (output.shape, output.dtype) == (whole.shape, whole.dtype)
        assert pooled or torch.equal(output.lengths, gathered[key].lengths())


def test_a_lookup_has_the_plans_layout_and_a_string_only_where_one_is_exact():
    outputs = sharded_collection(output="sharded")(random_batch(TABLES, 9))
    plan = plan_for(collection(TABLES), PLACEMENTS)
    assert {k: v.layout for k, v in outputs.items()} == {o.table: o.layout for o in plan.outputs}
    assert {key: value.sharding for key, value in outputs.items()} == {
        "whole": "{maximal device=2}",
        "rows": None,
        "means": None,
        "columns": "{devices=[1,4]<=[4]}",
        "uneven": None,
        "copies": "{devices=[4,1]<=[4]}",
    }
    assert outputs["uneven"].tiles == [
        ("host", 1, [(0, 9), (0, 4)], 144),
        ("host", 0, [(0, 9), (4, 12)], 288),
        ("host", 1, [(0, 9), (12, 16)], 144),
    ]


@pytest.mark.parametrize("pooled", [True, False])
def test_any_output_can_be_marked(mesh, pooled):
    for output in sharded_collection(pooled, output="sharded")(random_batch(TABLES, 9)).values():
        for spec in [("model", None), (None, "model")]:
            marked, whole = mark_sharding(output, mesh, spec), output.full()
            held = tile_slices(marked.sharding, whole.shape)
            for rank, piece in enumerate(marked.pieces):
                assert torch.equal(piece, whole[slice(*held[rank][0]), slice(*held[rank][1])])
            assert marked.lengths is output.lengths


@pytest.mark.parametrize("compile_", [False, True])
def test_marking_the_layout_that_a_lookup_has_is_no_work(mesh, compile_):
    module = sharded_collection(output="sharded")

    def same(batch):
        outputs = module(batch)
        by_columns = mark_sharding(outputs["columns"], mesh, (None, "model"))
        by_batch = mark_sharding(outputs["copies"], mesh, ("model", None))
        return by_columns is outputs["columns"], by_batch is outputs["copies"], by_batch.pieces

    torch._dynamo.reset()
    run = torch.compile(same, fullgraph=True, backend="aot_eager") if compile_ else same
    for size in (8, 9, 2):
        (*identical, _), cost = counted(run, random_batch(TABLES, size))
        assert (identical, cost) == ([True, True], [0, 0])


class FirstLayer(nn.Module):
    """A dense layer whose weight is cut like the lookup's columns, so only its output moves."""

    def __init__(self, lookup, linear, mesh):
        super().__init__()
        self.lookup, self.mesh, self.bias = lookup, mesh, linear.bias
        self.weight = mark_sharding(linear.weight.detach(), mesh, (None, "model"))

    def forward(self, batch):
        pooled = mark_sharding(self.lookup(batch)["item"], self.mesh, (None, "model"))
        terms = [x @ w.T for x, w in zip(pooled.pieces, self.weight.pieces, strict=True)]
        return pooled.partial(terms).full() + self.bias


@pytest.mark.parametrize("compile_", [False, True])
def test_columns_feed_a_dense_layer_with_the_same_predictions_and_fewer_bytes(compile_):
    tables = [Table("item", dim=512)]
    source, linear = collection(tables), nn.Linear(512, 16)
    plan = plan_for(source, {"item": column_wise(0, 1, 2, 3)})
    lookup = shard(source, plan, output="sharded")
    model = FirstLayer(lookup, linear, Mesh(plan, "host", axis_names=["model"]))
    torch._dynamo.reset()
    model = torch.compile(model, fullgraph=True, backend="aot_eager") if compile_ else model
    for size in (64, 7):
        batch = random_batch(tables, size)
        plain, plain_cost = counted(lambda batch: linear(lookup(batch)["item"].full()), batch)
        found, cost = counted(model, batch)
        torch.testing.assert_close(found, linear(source(batch)["item"]))
        torch.testing.assert_close(found, plain)
        assert (plain_cost, cost) == ([1, size * 512 * 4], [1, 4 * size * 16 * 4])
