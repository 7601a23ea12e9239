"""torch's own nn.Embedding and nn.EmbeddingBag."""

import warnings

import pytest
import torch
from torch import nn

from shardplan import BatchError, ModelError, Request, make_plan
from shardplan_torch import describe, save_weights, shard, update_rows
from tests.support.builders import TOPOLOGY, Table, float_collection, plan_for, sharded, table_wise
from tests.support.sharded_models import PLACEMENTS

WHOLE = {"table": table_wise(0)}
IDS, OFFSETS = torch.tensor([3, 99, 3, 50, 0, 3, 12]), torch.tensor([0, 2, 3, 3, 6])
close = torch.testing.assert_close


@pytest.mark.parametrize("placement", PLACEMENTS.values(), ids=PLACEMENTS)
@pytest.mark.parametrize("padding_idx", [None, 3, -1])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_are_answered_as_the_source_does(mode, padding_idx, placement):
    for last in (False, True):
        source = nn.EmbeddingBag(
            100, 16, mode=mode, padding_idx=padding_idx, include_last_offset=last
        )
        source.weight.data.normal_()  # the padding row too
        module = sharded(source, {"table": placement})
        offsets = torch.cat([OFFSETS, torch.tensor([7])]) if last else OFFSETS
        for call in ((IDS, offsets), (IDS.int(), offsets.int()), (IDS[:6].view(2, 3).T,)):
            close(module(*call), source(*call))
            if mode == "sum":
                weights = {"per_sample_weights": torch.rand(call[0].shape)}
                close(module(*call, **weights), source(*call, **weights))
        assert module(IDS[:0], offsets[: int(last)]).shape == (0, 16)


@pytest.mark.parametrize("placement", PLACEMENTS.values(), ids=PLACEMENTS)
def test_an_embedding_takes_any_shape(placement):
    source = nn.Embedding(100, 16, padding_idx=3)
    source.weight.data.normal_()
    module = sharded(source, {"table": placement})
    for ids in (IDS, IDS[0], IDS[:6].view(2, 1, 3).int(), IDS[:6].view(2, 3).T, IDS[:0].view(2, 0)):
        close(module(input=ids), source(ids), rtol=0, atol=0)
    assert (module.num_embeddings, module.embedding_dim, module.padding_idx) == (100, 16, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_output_has_the_weights_type(dtype):
    source = nn.Embedding(100, 16, dtype=dtype)
    close(sharded(source, WHOLE)(IDS), source(IDS), rtol=0, atol=0)


def test_sharded_outputs():
    bags, rows = nn.EmbeddingBag(100, 16), nn.Embedding(100, 16)
    placements = {"table": PLACEMENTS["rows"]}
    close(sharded(bags, placements, output="sharded")(IDS, OFFSETS).full(), bags(IDS, OFFSETS))
    close(sharded(rows, placements, output="sharded")(IDS[None]).full(), rows(IDS))


class Dlrm(nn.Module):
    """Its tables are held and called as in facebookresearch/dlrm."""

    def __init__(self):
        super().__init__()
        self.emb_l = nn.ModuleList(
            nn.EmbeddingBag(n, 16, mode="sum", sparse=True) for n in (100, 5000)
        )

    def forward(self, offsets, ids):
        calls = zip(self.emb_l, ids, offsets, strict=True)
        return torch.cat([bag(i, o, per_sample_weights=None) for bag, i, o in calls], 1)


def test_a_model_with_no_collection_is_planned_quantized_saved_and_updated(tmp_path):
    source, call = Dlrm(), ([OFFSETS] * 2, [IDS] * 2)
    spec = describe(source, data_type="INT8")
    assert [(m.path, m.tables[0].name) for m in spec.modules] == [
        ("emb_l.0", "emb_l_0"),
        ("emb_l.1", "emb_l_1"),
    ]
    plan = make_plan(Request(model=spec, topology=TOPOLOGY))
    save_weights(source, tmp_path)
    with torch.device("meta"):
        empty = Dlrm()
    model = shard(empty, plan, weights=tmp_path)
    close(model(*call), source(*call), rtol=0, atol=0.05)
    update_rows(model, "emb_l_1", [12], torch.ones(1, 16))
    assert model(*call)[-1, 16:].eq(1).all()
    assert describe(model) == spec


def test_beside_a_collection_one_is_planned_if_named_and_a_large_one_is_warned_of():
    large = nn.Embedding(2**20, 16, device="meta")
    model = nn.ModuleDict(
        {"a": float_collection([Table("t")]), "b": nn.Embedding(9, 4), "c": large}
    )
    with pytest.warns(
        RuntimeWarning, match="'c' is a plain embedding of 64.* MiB.*`paths`"
    ) as seen:
        assert [module.path for module in describe(model).modules] == ["a"]
    assert [warning.filename for warning in seen] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert [module.path for module in describe(model, paths=["a", "c"]).modules] == ["a", "c"]
    with pytest.raises(ModelError, match="is a part of 'a'"):
        describe(model, paths=["a.embedding_bags.t"])


def test_samples_map_a_path_to_its_arguments():
    model = nn.ModuleDict(
        {"bag": nn.EmbeddingBag(100, 4, padding_idx=3), "seq": nn.Embedding(100, 4)}
    )
    samples = [{"bag": (IDS, OFFSETS), "seq": torch.zeros(500, 6, dtype=torch.long)}]
    for described in (model, sharded(nn.ModuleDict(model), dict.fromkeys(model, table_wise(0)))):
        (_, bag), (_, seq) = describe(described, samples).tables()
        assert (bag.pooling_factors, bag.max_pooling_factors) == (0.8, 2)
        assert seq.pooling_factors == 6
        assert dict(seq.access_cdf)[1] > 0.9
    with pytest.raises(ModelError, match="nor a mapping from a path such as 'bag'"):
        describe(model, [(IDS, OFFSETS)])
    with pytest.raises(ModelError, match="in the samples, the offsets for 'bag' do not rise"):
        describe(model, {"bag": (IDS, OFFSETS.flip(0))})


def test_a_tied_output_layer_follows_an_update():
    model = nn.ModuleDict({"words": nn.Embedding(100, 16), "head": nn.Linear(16, 100)})
    model["head"].weight = model["words"].weight
    update_rows(sharded(model, {"words": table_wise(0)}), "words", [4], torch.ones(1, 16))
    assert model["head"].weight[4].eq(1).all()


def test_a_plan_may_do_without_per_sample_weights():
    source = nn.EmbeddingBag(100, 16, mode="sum")
    module = shard(source, plan_for(float_collection([Table("table")]), WHOLE))
    close(module(IDS, OFFSETS), source(IDS, OFFSETS))
    with pytest.raises(BatchError, match="is_weighted: true"):
        module(IDS, OFFSETS, torch.ones(7))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nn.EmbeddingBag(9, 4, mode="max"), "mode='max'"),
        (nn.Embedding(9, 4, max_norm=1), "has a max_norm"),
        (nn.Embedding(9, 4, dtype=torch.float64), "output dtype torch.float64"),
    ],
)
def test_what_would_be_answered_otherwise_is_refused(source, message):
    with pytest.raises(ModelError, match=message):
        sharded(source, WHOLE)


@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((IDS,), "has 1, without offsets"),
        ((IDS[None], OFFSETS), "has 2, with offsets"),
        ((IDS, OFFSETS[None]), "offsets must have one dimension"),
        ((IDS, OFFSETS + 1), "must start at 0, not at 1"),
        ((IDS, OFFSETS * 2), "a bag of length"),
        ((IDS + 1, OFFSETS), "has id 100, but table 'table' has rows 0 to 99"),
        ((IDS.float(), OFFSETS), "must be int32 or int64"),
        ((IDS.tolist(), OFFSETS), "input must be a plain tensor, not a list"),
        ((IDS, OFFSETS, torch.ones(3)), r"shape \[3\], and the input has \[7\]"),
    ],
)
def test_a_malformed_call_is_named(call, message, padding_idx):
    module = sharded(nn.EmbeddingBag(100, 16, mode="sum", padding_idx=padding_idx), WHOLE)
    with pytest.raises(BatchError, match=message):
        module(*call)
