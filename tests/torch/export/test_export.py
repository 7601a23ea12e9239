import gc
from contextlib import chdir

import pytest
import torch
from torch.export import Dim, ShapesCollection

from shardplan import ShardplanError
from shardplan_torch import load_exported, save_weights, shard, update_rows
from tests.support.builders import (
    MIXED_TOPOLOGY,
    Table,
    collection,
    float_collection,
    make_batch,
    plan_for,
    random_batch,
    table_wise,
)
from tests.support.cluster import in_a_process
from tests.support.oracle import Oracle, tensors
from tests.support.sharded_models import PLACEMENTS, TABLES, dlrm, dlrm_inputs

ONE_RANK = dict.fromkeys(PLACEMENTS, table_wise(0))

# As text, so that its process imports none of the model's code.
SERVER = """
import torch
from shardplan import Plan
from shardplan_torch import load_exported
from torchrec import KeyedJaggedTensor

model = load_exported("model.pt2", Plan.load("plan.json"), "weights")
batches = torch.load("inputs.pt")
torch.save([model(dense, KeyedJaggedTensor(**sparse)) for dense, sparse in batches], "outputs.pt")
"""


def export(model, inputs, path, strict=False):
    shapes = ShapesCollection()
    for tensor in torch.utils._pytree.tree_leaves(inputs):
        if tensor is not None:
            shapes[tensor] = {0: Dim.DYNAMIC}
    program = torch.export.export(model, inputs, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, path)
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a DLRM's export, plan and weights. The model is gone from this process."""
    folder, model = tmp_path_factory.mktemp("export"), dlrm()
    plan = plan_for(model, PLACEMENTS)
    plan.save(folder / "plan.json")
    save_weights(model, folder / "weights")
    export(shard(model, plan), dlrm_inputs(8), folder / "model.pt2")
    del model
    torch._dynamo.reset()
    gc.collect()
    return folder


@pytest.fixture
def loaded(saved):
    return load_exported(saved / "model.pt2", plan_for(dlrm(), PLACEMENTS), saved / "weights")


def test_a_new_process_gives_the_same_numbers(saved):
    inputs = [dlrm_inputs(size) for size in (1, 8, 21)]
    plain = [
        (
            dense,
            {
                "keys": sparse.keys(),
                "values": sparse.values(),
                "lengths": sparse.lengths(),
                "weights": sparse.weights(),
            },
        )
        for dense, sparse in inputs
    ]
    torch.save(plain, saved / "inputs.pt")
    with chdir(saved):
        in_a_process(exec, SERVER, {})
    model = dlrm()
    model = shard(model, plan_for(model, PLACEMENTS))
    expected = [model(*batch) for batch in inputs]
    torch.testing.assert_close(torch.load(saved / "outputs.pt"), expected, rtol=0, atol=0)


def test_an_export_runs_under_another_plan_for_the_same_tables(saved):
    model, inputs = dlrm(), dlrm_inputs(5)
    loaded = load_exported(saved / "model.pt2", plan_for(model, ONE_RANK), saved / "weights")
    torch.testing.assert_close(loaded.eval()(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("pooled", "output", "strict"),
    [
        (True, "gathered", True),
        (True, "sharded", False),
        (False, "gathered", False),
        (False, "sharded", True),
    ],
)
def test_a_collection_comes_back_as_it_was_sharded(tmp_path, pooled, output, strict):
    tables = [TABLES[2], *TABLES[:2], *TABLES[3:], Table("last", data_type="INT4", pooling="MEAN")]
    source = collection(tables, pooled, need_indices=True)
    plan = plan_for(source, {**PLACEMENTS, "last": table_wise(("gpu", 1))}, MIXED_TOPOLOGY)
    save_weights(source, tmp_path)
    oracle = Oracle(source)
    module = shard(source, plan, emulate=True, output=output, on_bad_id="zero")
    path = export(module, (random_batch(tables, 4),), tmp_path / "model.pt2", strict)
    loaded = load_exported(path, plan, tmp_path)
    for size in (1, 9):
        batch = random_batch(tables, size, seed=size)
        oracle.check(loaded(batch), batch)
    bad = make_batch({table.name: [[100], [3]] for table in tables}, [1.0] * 2 * len(tables))
    torch.testing.assert_close(tensors(loaded(bad)), tensors(module(bad)), rtol=0, atol=0)
    if output == "sharded":
        with pytest.raises(ShardplanError, match="gives its outputs in another layout"):
            load_exported(path, plan_for(source, {**ONE_RANK, "last": table_wise(0)}), tmp_path)


def test_a_loaded_program_takes_updates_and_refuses_bad_ids(loaded):
    model, inputs = dlrm(), dlrm_inputs(8)
    model, before = shard(model, plan_for(model, PLACEMENTS)), loaded(*inputs)
    rows = torch.randn(100, 16)
    for serving in (model, loaded):
        update_rows(serving, "rows", range(100), rows)
    assert torch.equal(loaded(*inputs), model(*inputs))
    assert not torch.equal(loaded(*inputs), before)
    inputs[1].values()[0] = -1
    with pytest.raises(ShardplanError, match="has id -1"):
        loaded(*inputs)


def test_a_batch_may_have_offsets_but_not_another_key_order(loaded):
    dense, sparse = dlrm_inputs(8)
    expected = loaded(dense, sparse)
    offsets = type(sparse)(sparse.keys(), sparse.values(), sparse.weights(), None, sparse.offsets())
    assert torch.equal(loaded(dense, offsets), expected)
    assert torch.equal(loaded(dense, sparse), expected)  # it now has both
    with pytest.raises(ShardplanError, match="an export fixes the order of keys"):
        loaded(dense, sparse.permute([1, 0, 2, 3, 4, 5]))


def test_other_weights_are_refused_unless_they_are_meant(saved, tmp_path):
    model, inputs = dlrm(), dlrm_inputs(4)
    plan = plan_for(model, PLACEMENTS)
    model = shard(model, plan)
    update_rows(model, "uneven", [57], torch.ones(1, 16))
    save_weights(model, tmp_path)
    with pytest.raises(ShardplanError, match=r"table 'uneven' in .* has other rows"):
        load_exported(saved / "model.pt2", plan, tmp_path)
    loaded = load_exported(saved / "model.pt2", plan, tmp_path, check_weights=False)
    assert torch.equal(loaded(*inputs), model(*inputs))


def test_a_plan_for_another_model_is_refused(saved):
    model, larger = dlrm(), [TABLES[0]._replace(rows=200), *TABLES[1:]]
    model.sparse_arch.embedding_bag_collection = collection(larger)
    with pytest.raises(ShardplanError, match="num_embeddings is 200 in the plan and 100"):
        load_exported(saved / "model.pt2", plan_for(model, PLACEMENTS), saved / "weights")
    with pytest.raises(ShardplanError, match=r"looks up module 'sparse_arch\."):
        load_exported(
            saved / "model.pt2", plan_for(collection(TABLES), ONE_RANK), saved / "weights"
        )


def test_a_file_that_is_no_sharded_export_is_refused(saved, tmp_path):
    plan = plan_for(dlrm(), PLACEMENTS)
    (tmp_path / "cut").write_bytes((saved / "model.pt2").read_bytes()[:5000])
    export(torch.nn.Linear(2, 2), (torch.ones(3, 2),), tmp_path / "dense.pt2")
    for name, message in [
        ("none", "cannot open"),
        ("cut", "not a program"),
        ("dense.pt2", "no sharded lookup"),
    ]:
        with pytest.raises(ShardplanError, match=message):
            load_exported(tmp_path / name, plan, saved / "weights")


def test_torchs_own_loader_points_to_load_exported(saved):
    inputs = dlrm_inputs(8)
    with torch.serialization.safe_globals([type(inputs[1])]):
        program = torch.export.load(saved / "model.pt2").module()
    with pytest.raises(ShardplanError, match="Open it with load_exported"):
        program(*inputs)


@pytest.mark.parametrize("form", ["offsets", "derived", "static"])
def test_a_dynamic_export_takes_a_batch_of_one_and_a_static_one_says_why_not(saved, tmp_path, form):
    model, (dense, sparse), batch = dlrm(), dlrm_inputs(8), Dim("batch")
    plan, shapes = plan_for(model, PLACEMENTS), ShapesCollection()
    model = shard(model, plan)
    if form == "offsets":
        sparse = type(sparse)(sparse.keys(), sparse.values(), offsets=sparse.offsets())
        shapes[dense] = shapes[sparse.offsets()] = shapes[sparse.values()] = {0: Dim.DYNAMIC}
    elif form == "derived":
        shapes[dense], shapes[sparse.lengths()] = {0: batch}, {0: len(TABLES) * batch}
        shapes[sparse.values()] = shapes[sparse.weights()] = {0: Dim.DYNAMIC}
    program = torch.export.export(model, (dense, sparse), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded, one = load_exported(tmp_path / "model.pt2", plan, saved / "weights"), dlrm_inputs(1)
    if form == "static":
        with pytest.raises(ShardplanError, match="must be named in its dynamic_shapes"):
            loaded(*one)
    else:
        assert torch.equal(loaded(*one), model(*one))


class TwoCollections(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = torch.nn.ModuleList([collection(TABLES), collection(TABLES, False, seed=1)])
        self.unused = collection(TABLES, seed=2)

    def forward(self, batch):
        with torch.no_grad():
            pooled = self.towers[0](batch).values()
        return pooled.sum() + self.towers[1](batch)["rows"].values()


def test_each_of_several_modules_gets_its_own_tables_back(tmp_path):
    model, batch = TwoCollections(), random_batch(TABLES, 6)
    plan = plan_for(model, PLACEMENTS)
    save_weights(model, tmp_path)
    model = shard(model, plan)
    path, expected = export(model, (batch,), tmp_path / "model.pt2"), model(batch)
    loaded = load_exported(path, plan, tmp_path)
    for table in ("towers.0:rows", "towers.1:rows"):
        update_rows(model, table, range(100), torch.zeros(100, 16))
    assert torch.equal(loaded(batch), expected)


def test_an_export_of_a_newer_format_says_so(saved, monkeypatch):
    monkeypatch.setattr("shardplan_torch._export.load.FORMAT_VERSION", 0)
    with pytest.raises(ShardplanError, match="has format 3, from a newer shardplan"):
        load_exported(saved / "model.pt2", plan_for(dlrm(), PLACEMENTS), saved / "weights")


def test_a_loaded_program_compiles_whole(loaded):
    torch._dynamo.reset()
    fast, inputs = torch.compile(loaded, fullgraph=True, backend="aot_eager"), dlrm_inputs(8)
    with torch.no_grad():
        torch.testing.assert_close(fast(*inputs), loaded(*inputs))


class TwoTowers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (float_collection([Table("a", 10)]) for _ in range(2))
        self.right.embedding_bags["a"].weight = self.left.embedding_bags["a"].weight

    def forward(self, batch):
        return self.left(batch).values(), self.right(batch).values()


def test_a_loaded_export_still_clamps_and_keeps_its_ties(tmp_path):
    model, batch = TwoTowers(), make_batch({"a": [[99], [3]]})
    plan = plan_for(model, {"a": table_wise(0)})
    save_weights(model, tmp_path)
    export(shard(model, plan, on_bad_id="clamp"), (batch,), tmp_path / "model.pt2")
    loaded = load_exported(tmp_path / "model.pt2", plan, tmp_path)
    update_rows(loaded, "left:a", [9], torch.ones(1, 16))
    assert [bool(tower[0].eq(1).all()) for tower in loaded(batch)] == [True, True]
