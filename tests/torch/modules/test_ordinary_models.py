"""What model code does with its embeddings besides calling them."""

import warnings

import pytest
import torch
from torch import nn

from shardplan import ModelError
from shardplan_torch import describe, publish_rows, reload, save_weights, shard, update_rows
from shardplan_torch._modules import plain
from tests.support import builders as b
from tests.support.cluster import Cluster, farm, topology
from tests.support.publishing import reaches

# isort: split
import torchrec

IDS = torch.arange(50)


class Scorer(nn.Module):
    """It scores all items for some, as a sequential recommender does."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.items = nn.Embedding(50, 16)

    def forward(self, ids):
        return self.items(ids) @ self.items.weight.T


def plan_of(placement=None, layout=b.TOPOLOGY, data_type="INT8"):
    placements = {"items": placement or b.row_wise(0, 1)}
    return b.plan_for(Scorer(), placements, layout, data_type=data_type)


def assert_weight_is_served(model):
    torch.testing.assert_close(model.items.weight, model.items(IDS), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "placement", [b.row_wise(0, 1), b.column_wise(0, 1), b.data_parallel(0, 1)]
)
def test_weight_has_the_served_rows_and_is_changed_in_place(placement):
    model = shard(Scorer(), plan_of(placement))
    torch.testing.assert_close(model(IDS), Scorer()(IDS), atol=0.2, rtol=0)
    weight = model.items.weight
    update_rows(model, "items", [3, 40], torch.rand(2, 16))
    assert model.items.weight is weight
    assert_weight_is_served(model)
    assert not any("weight" in key for key in model.state_dict())


def test_weight_follows_changes_rollbacks_and_checkpoints(tmp_path, run):
    samples = [{"items": torch.tensor([49, 48, 49] * 99)}] * 9
    save_weights(Scorer(), tmp_path / "weights", samples=samples, data_type="INT8")
    model = shard(Scorer(), plan_of(), weights=tmp_path / "weights", follow=True)
    with torch.inference_mode():
        first = model.items.weight.clone()
    reaches(model, publish_rows(tmp_path / "weights", "items", [0, 49], torch.rand(2, 16)))
    assert_weight_is_served(model)
    assert not model.items.weight.equal(first)
    run("rollback", tmp_path / "weights", "--to", 0)
    reaches(model, 2)
    assert model.items.weight.equal(first)
    save_weights(Scorer(1), tmp_path / "weights")
    reload(model, weights=tmp_path / "weights")
    assert_weight_is_served(model)


def test_a_compiled_model_reads_the_weight_of_its_version():
    model = shard(Scorer(), plan_of())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(IDS), model(IDS))
    update_rows(model, "items", [3], torch.rand(1, 16))
    torch.testing.assert_close(compiled(IDS), model(IDS))
    reload(model, weights=Scorer(1).state_dict())
    torch.testing.assert_close(compiled(IDS), model(IDS))


@pytest.mark.parametrize("was_read", [False, True])
def test_an_export_that_would_keep_the_rows_is_refused(was_read):
    model = shard(Scorer(), plan_of())
    if was_read:
        model(IDS)
    with pytest.raises(ModelError, match=r"an export would keep those rows.* `paths`"):
        torch.export.export(model, (IDS,))


def test_a_weight_that_the_plan_has_no_room_for_names_paths(monkeypatch):
    monkeypatch.setattr(plain, "_ALWAYS_AFFORDED_BYTES", 0)
    source = nn.Embedding(100_000, 16)
    host = {"name": "host", "compute_device": "cpu", "memory": "4MiB"}
    plan = b.plan_for(
        source, {"table": b.table_wise(0)}, {"device_groups": [host]}, data_type="INT8"
    )
    model = shard(source, plan)
    with pytest.raises(ModelError, match=r"takes 6\.1\d* MiB, and the plan leaves .* `paths`"):
        model.weight  # noqa: B018
    assert not hasattr(model, "weight")


def test_a_weight_whose_rows_are_in_a_worker_names_paths(tmp_path):
    plan = plan_of(b.table_wise(*farm(0)), topology(), "FP32")
    with Cluster(tmp_path, Scorer, plan) as cluster, pytest.raises(ModelError, match="`paths`"):
        cluster.start_all().shard()(IDS)


@pytest.mark.parametrize(
    "cast",
    [
        nn.Module.half,
        lambda m: m.to(torch.bfloat16),
        lambda m: m.half().to("cpu").float(),
        nn.Module.double,
    ],
)
def test_a_cast_gives_the_type_that_the_source_would(cast):
    model, source = cast(shard(Scorer(), plan_of(data_type="FP32"))), cast(Scorer())
    torch.testing.assert_close(model(IDS), source(IDS), atol=0.02, rtol=0.02)
    assert model.items.weight.dtype == source.items.weight.dtype


@pytest.mark.parametrize("output", ["gathered", "sharded"])
@pytest.mark.parametrize("placement", [b.row_wise(0, 1), b.column_wise(0, 1)])
def test_a_cast_bag_takes_cast_weights(output, placement):
    source = nn.EmbeddingBag(50, 16, mode="sum")
    model = shard(source, b.plan_for(source, {"table": placement}), output=output).bfloat16()
    given = IDS.view(25, 2), None, torch.ones(25, 2, dtype=torch.bfloat16)
    found = model(*given).full() if output == "sharded" else model(*given)
    torch.testing.assert_close(found, source.bfloat16()(*given), atol=0.05, rtol=0)


class Scaled(nn.Embedding):
    STD = 0.01

    def reset_parameters(self):
        nn.init.normal_(self.weight, std=self.STD)


class Zeroed(torchrec.EmbeddingBagCollection):
    def __init__(self):
        super().__init__([b.Table("a").config(True, "FP32")])
        self._init_weights()

    def _init_weights(self):
        self.embedding_bags["a"].weight.data[0] = 0


def test_a_subclass_that_only_initialises_otherwise_is_sharded_like_its_base():
    source = nn.ModuleDict({"plain": Scaled(50, 16), "bags": Zeroed()})
    rows, batch = source["plain"].weight, b.random_batch([b.Table("a")], 9)
    pooled = source["bags"](batch).values()
    placements = {"plain": b.row_wise(0, 1), "a": b.table_wise(1)}
    model = shard(source, b.plan_for(source, placements, paths=["plain", "bags"]))
    assert model["plain"](IDS).equal(rows)
    torch.testing.assert_close(model["bags"](batch).values(), pooled)


class Xavier(nn.Embedding):
    std = 0.02

    def __init__(self):
        super().__init__(4, 4)
        self.scale = 4.0
        self.xavier()

    def xavier(self):
        nn.init.xavier_normal_(self.weight, self.std)


def test_the_numbers_of_a_subclass_and_of_its_base_stay_readable():
    model = shard(Xavier(), b.plan_for(Xavier(), {"table": b.table_wise(0)}))
    assert (model.std, model.scale, model.sparse, model.max_norm) == (0.02, 4.0, False, None)


class Privately(nn.Embedding):
    def _scaled(self, ids):
        return 2 * self(ids)


class WithBias(nn.Embedding):
    def __init__(self):
        super().__init__(4, 4)
        self.bias = nn.Parameter(torch.zeros(4))


class Scoring(nn.Embedding):
    def score(self, queries):
        return queries @ self.weight.T


class Doubling:
    def forward(self, input):
        return 2 * super().forward(input)


class Mixed(Doubling, nn.Embedding):
    pass


@pytest.mark.parametrize("module", [WithBias(), Privately(4, 4), Scoring(4, 4), Mixed(4, 4)])
def test_a_subclass_that_has_more_is_refused(module):
    with pytest.raises(ModelError, match="a subclass with methods or tensors of its own"):
        describe(module)


@pytest.mark.parametrize("hold", [lambda x: [x.weight], lambda x: {"l2": [("items", x)]}])
def test_an_attribute_that_keeps_the_float_table_is_named_with_its_bytes(hold):
    source = nn.ModuleDict({"tower": Scorer()})
    source["tower"].regularized = hold(source["tower"].items)
    plan = b.plan_for(source, {"tower_items": b.table_wise(0)}, data_type="INT8")
    with pytest.warns(RuntimeWarning, match=r"'tower\.regularized' keeps 3\.12 KiB"):
        shard(source, plan)


def test_other_lists_get_no_warning():
    source = Scorer()
    source.others = [torch.rand(50, 16), "items"]
    with warnings.catch_warnings(record=True) as said:
        shard(source, plan_of())
    assert not [x for x in said if "keeps" in str(x.message)]
