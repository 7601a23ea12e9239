"""Modules with steps, plain embeddings and variable batches, under torch.compile and export."""

from functools import partial

import pytest
import torch
from torch import nn

from shardplan import BatchError, ModelError, WeightsError
from shardplan_torch import load_exported, save_weights, shard
from tests.support.builders import float_collection, plan_for, sharded
from tests.support.sharded_models import PLACEMENTS
from tests.support.step_models import (
    TABLES,
    assert_same,
    feature_processed,
    managed_collision,
    mch,
    mpzch,
    own_dict,
    raw_batch,
    row_batch,
    variable,
)


def varied(make):
    return lambda size: variable(make(size), size + 3, seed=size)


HASHED = partial(mch, input_hash_func=lambda ids, size: ids // 2)
CASES = {
    "mch bags": (managed_collision, raw_batch),
    "mch with a hash, and no rows": (partial(managed_collision, HASHED, returns=False), raw_batch),
    "mpzch sequences": (partial(managed_collision, mpzch, False, need_indices=True), raw_batch),
    "mch, variable": (managed_collision, varied(raw_batch)),
    "positions": (feature_processed, row_batch),
    "own processors": (partial(feature_processed, own_dict), row_batch),
    "variable bags": (partial(float_collection, TABLES), varied(row_batch)),
    "variable sequences": (partial(float_collection, TABLES, False), varied(row_batch)),
}


@pytest.fixture(autouse=True)
def _no_graphs():
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("case", "output"),
    [(case, "gathered") for case in CASES] + [(c, "sharded") for c in CASES if "variable " in c],
)
def test_one_graph_serves_every_size(case, output):
    build, make_batch = CASES[case]
    module = sharded(build(), PLACEMENTS, output=output)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    expected = sharded(build(), PLACEMENTS)
    assert_same(compiled(make_batch(9)), expected(make_batch(9)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(make_batch(20)), expected(make_batch(20)))


def test_a_graph_may_break_at_a_lookup():
    """Without `fullgraph`, torch does so for an output whose size depends on the ids."""
    build, make_batch = CASES["mpzch sequences"]
    compiled = torch.compile(sharded(build(), PLACEMENTS), backend="eager")
    for size in (5, 9):
        assert_same(compiled(make_batch(size)), build()(make_batch(size)))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bag = nn.EmbeddingBag(100, 16, mode="sum", padding_idx=3)
        self.words = nn.Embedding(100, 16)

    def forward(self, ids, offsets, history):
        return self.bag(ids, offsets) + self.bag(history) * self.words(history).mean(1)


PLAIN = {"bag": PLACEMENTS["rows"], "words": PLACEMENTS["columns"]}


def plain_call(size):
    return torch.randint(9, (3 * size,)), 2 * torch.arange(size), torch.randint(9, (size, 4))


def test_plain_embeddings_compile():
    compiled = torch.compile(
        sharded(Plain(), PLAIN), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for size in (5, 12, 1):
        call = plain_call(size)
        torch.testing.assert_close(compiled(*call), Plain()(*call))


def exported(source, placements, inputs, tensors, folder):
    """The model after a round trip through files, with the first size of `tensors` free."""
    plan = plan_for(source, placements)
    model, shapes = shard(source, plan), torch.export.ShapesCollection()
    for tensor in tensors:
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), folder / "m.pt2")
    save_weights(model, folder)
    return load_exported(folder / "m.pt2", plan, folder)


def test_plain_embeddings_export(tmp_path):
    example = plain_call(5)
    loaded = exported(Plain(), PLAIN, example, example, tmp_path)
    for size in (12, 1):
        call = plain_call(size)
        torch.testing.assert_close(loaded(*call), Plain()(*call))


def exported_collection(case, folder):
    build, make_batch = CASES[case]
    batch = make_batch(6)
    free = [t for t in (batch.values(), batch.lengths(), batch.weights_or_none()) if t is not None]
    return exported(build(), PLACEMENTS, (batch,), free, folder)


@pytest.mark.parametrize("case", ["mch bags", "mpzch sequences", "positions"])
def test_an_export_takes_its_state_from_the_checkpoint(case, tmp_path):
    (build, make_batch), loaded = CASES[case], exported_collection(case, tmp_path)
    for size in (11, 1):
        assert_same(loaded(make_batch(size)), build()(make_batch(size)))

    other, file, plan = build(seed=1), tmp_path / "m.pt2", plan_for(build(), PLACEMENTS)
    refreshed = load_exported(file, plan, other.state_dict(), check_weights=False)
    assert_same(refreshed(make_batch(5)), other(make_batch(5)))
    old_rows = {key: value for key, value in build().state_dict().items() if "_embedding_" in key}
    with pytest.raises(WeightsError, match=r"state .* has other values"):
        load_exported(file, plan, other.state_dict() | old_rows)


def test_a_variable_batch_exports(tmp_path):
    loaded, batch = exported_collection("variable bags", tmp_path), variable(row_batch(3), 9)
    assert_same(loaded(batch), float_collection(TABLES)(batch))
    with pytest.raises(BatchError, match="was exported with a stride per key"):
        loaded(row_batch(3))


@pytest.mark.parametrize("case", ["own processors", "mch with a hash, and no rows"])
def test_an_export_cannot_hold_the_models_own_code(case, tmp_path):
    with pytest.raises(ModelError, match="cannot be exported: it has an input_hash_func or a"):
        exported_collection(case, tmp_path)
