from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from shardplan import ShardplanError
from shardplan_torch import describe, shard
from tests.support import builders
from tests.support.builders import Table, collection, float_collection, make_batch

# isort: split
import torchrec
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection

TABLES = [Table("a", 100, 16, "INT4", ("x", "y"), "MEAN"), Table("b", 50, 32, "FP16")]


def meta_bags(rows, **options):
    config = torchrec.EmbeddingBagConfig(name="t", num_embeddings=rows, embedding_dim=8, **options)
    return torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))


def measured(rows, ids):
    batch = torchrec.KeyedJaggedTensor(["t"], ids, lengths=torch.ones(len(ids), dtype=torch.int32))
    return describe(meta_bags(rows), batch).modules[0].tables[0]


def share_of(table, rows):
    points = [(0, 0), *(table.access_cdf or ()), (table.num_embeddings, 1)]
    return np.interp(rows, *zip(*points, strict=True))


def test_quantized_collections_are_described_by_path():
    bags = collection(TABLES, weighted=True, output_dtype=torch.float16)
    model = nn.ModuleDict({"sparse": nn.Sequential(bags), "s": collection([Table("c")], False)})
    first, second = describe(model).modules
    assert (first.path, first.kind, first.is_weighted) == ("sparse.0", "embedding_bag", True)
    assert (second.path, second.kind) == ("s", "embedding")
    assert (first.output_dtype, second.output_dtype) == ("FP16", "FP32")
    assert [
        (t.name, t.num_embeddings, t.embedding_dim, t.data_type, t.feature_names, t.pooling)
        for t in first.tables
    ] == [("a", 100, 16, "INT4", ("x", "y"), "MEAN"), ("b", 50, 32, "FP16", ("b",), "SUM")]
    assert [module.path for module in describe(model, paths=["s"]).modules] == ["s"]


def test_float_tables_keep_their_type_unless_one_is_asked_for():
    def types(model, **options):
        return [table.data_type for _, table in describe(model, **options).tables()]

    model = float_collection(TABLES)
    assert types(model) == ["FP32", "FP32"]
    assert types(model, data_type="int8") == ["INT8", "INT8"]
    assert types(model, data_type={"b": torchrec.DataType.INT4}) == ["FP32", "INT4"]
    assert types(model, data_type={"b": "INT4", "*": "INT8"}) == ["INT8", "INT4"]
    assert types(model, data_type={"*": "INT8", "a*": "FP16"}) == ["FP16", "INT8"]
    assert types(model.half()) == ["FP16", "FP16"]


def test_a_meta_model_of_any_size_needs_no_memory():
    (module,) = describe(meta_bags(10**11)).modules
    assert (module.path, module.tables[0].num_embeddings) == ("", 10**11)


def test_a_sharded_model_can_be_planned_for_another_topology():
    model = nn.ModuleDict({"m": collection(TABLES)})
    before = describe(model)
    shard(model, builders.plan_for(model, dict.fromkeys("ab", builders.row_wise(0, 1))))
    assert describe(model) == before


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 2), {}, "Linear has no EmbeddingBagCollection"),
        ({}, {}, "must be a torch.nn.Module, not dict"),
        (collection(TABLES), {"data_type": "INT8"}, "'a'.* already quantized to INT4"),
        (float_collection(TABLES), {"data_type": "INT7"}, "table 'a'.*data_type"),
        (float_collection(TABLES), {"data_type": {"c": "INT8"}}, "no table is named 'c'"),
        (float_collection(TABLES), {"data_type": {"c*": "INT8"}}, r"'c\*' matches no table"),
        (float_collection(TABLES), {"data_type": {"a*": "INT8", "*a": "INT4"}}, "'a'.* disagree"),
        (nn.Sequential(meta_bags(5)), {"paths": ["1"]}, "no module '1'; its collections are '0'"),
        (collection([Table("a")], output_dtype=torch.uint8), {}, "output dtype torch.uint8"),
        (meta_bags(9, num_embeddings_post_pruning=5), {}, "table 't'.* is pruned"),
        (meta_bags(9, use_virtual_table=True), {}, "table 't'.* is virtual"),
        (meta_bags(9), {"samples": []}, "no KeyedJaggedTensor"),
        (meta_bags(9), {"samples": make_batch({"u": [[1]]})}, "no sample has feature 't'"),
        (meta_bags(9), {"samples": make_batch({"t": [[1, 9]]})}, "feature 't' has id 9"),
        (meta_bags(9), {"samples": make_batch({"t": [[-1]]})}, "feature 't' has id -1"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(ShardplanError, match=message):
        describe(model, **options)


def unsupported():
    configs = [Table("a").config(True, "FP32")]

    class Scaled(torchrec.EmbeddingBagCollection):
        def forward(self, features):
            return super().forward(features).values() * 2

    class Logged(FeatureProcessedEmbeddingBagCollection):
        def __call__(self, features):
            return print(features) or super().__call__(features)

    class Hashed(nn.Embedding):
        def forward(self, input):
            return super().forward(input % 4)

    weighted = torchrec.EmbeddingBagCollection(configs, is_weighted=True)
    positions = PositionWeightedModuleCollection({"a": 4})
    return [
        (ITEPEmbeddingBagCollection(weighted, nn.Identity()), "is a ITEP.*: pruning"),
        (Scaled(configs), "is a Scaled: a subclass"),
        (Logged(weighted, positions), "is a Logged: a subclass"),
        (
            FeatureProcessedEmbeddingBagCollection(Scaled(configs, True), positions),
            "wraps a Scaled",
        ),
        (Hashed(4, 4), "is a Hashed: a subclass"),
    ]


@pytest.mark.parametrize(("module", "reason"), unsupported())
def test_a_subclass_or_wrapper_is_never_taken_for_its_base(module, reason):
    model = nn.ModuleDict({"odd": module, "plain": float_collection(TABLES)})
    with pytest.raises(ShardplanError, match=f"'odd' {reason}"):
        describe(nn.ModuleDict({"odd": module}))
    with pytest.raises(ShardplanError, match=f"'odd' {reason}"):
        describe(model, paths=["odd._embedding_module"])
    assert len(describe(model, paths=["plain"]).modules) == 1


def test_pooling_factors_are_measured_over_all_batches_for_each_feature():
    @dataclass
    class Batch:
        dense: torch.Tensor
        sparse: torchrec.KeyedJaggedTensor

    first = make_batch({"x": [[1, 2, 3]], "y": [[]], "b": [[4]], "other": [[10**9]]})
    second = make_batch({"b": [[1], [2], [3]], "y": [[5], [], []], "x": [[], [1], [2, 3]]})
    loader = iter([Batch(torch.ones(1, 3), first), (torch.ones(3, 3), {"sparse": second})])
    a, b = describe(collection(TABLES), loader).modules[0].tables
    assert (a.pooling_factors, a.max_pooling_factors) == ((1.5, 0.25), (3, 1))
    assert (b.mean_ids, b.max_ids) == (1, 1)


@pytest.mark.parametrize("hot_end", ["head", "tail"])
def test_the_curve_of_skewed_ids_is_short_and_close(hot_end):
    rows = 1_000_000
    skewed = torch.rand(200_000, generator=torch.Generator().manual_seed(0)).double()
    ids = (skewed ** (8 if hot_end == "head" else 1 / 8) * rows).long()
    table = measured(rows, ids)
    assert len(table.access_cdf) <= 12
    for edge in (1, 100, 10_000, 100_000, 500_000, 900_000, 990_000):
        assert share_of(table, edge) == pytest.approx(int((ids < edge).sum()) / len(ids), abs=0.015)


@pytest.mark.parametrize("count", [3, 100, 100_000])
def test_uniform_ids_get_no_curve(count):
    ids = torch.randint(10**6, (count,), generator=torch.Generator().manual_seed(0))
    assert measured(10**6, ids).access_cdf is None


def test_rows_that_a_sample_missed_keep_a_share_that_falls_with_its_size():
    unseen = [1 - share_of(measured(10**6, torch.arange(n) % 10), 1000) for n in (25, 10**4, 10**6)]
    assert unseen[0] > 0.1 > unseen[1] > unseen[2] > 0


@pytest.mark.parametrize(("on_bad_id", "shares"), [("zero", (0, 1)), ("clamp", (0.5, 0.75))])
def test_ids_out_of_range_count_as_they_are_served(on_bad_id, shares):
    bags = make_batch({"t": [[500, -1, -1, 1000]] * 10_000})
    (table,) = describe(meta_bags(1000), bags, on_bad_id=on_bad_id).modules[0].tables
    assert (table.pooling_factors, table.max_pooling_factors) == (4, 4)
    assert (share_of(table, 100), share_of(table, 900)) == pytest.approx(shares, abs=0.02)
    with pytest.raises(
        ShardplanError, match=r"id -1 .* 't' has 1000 rows, in module ''.*on_bad_id"
    ):
        describe(meta_bags(1000), bags)
    with pytest.raises(ShardplanError, match="on_bad_id: is 'raise', 'zero' or 'clamp'"):
        describe(meta_bags(1000), bags, on_bad_id="skip")
