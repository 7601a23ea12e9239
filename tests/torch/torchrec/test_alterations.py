"""Collections that were changed by hand: each change is kept, or refused by name."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from shardplan import BatchError, ModelError
from shardplan_torch import describe, save_weights, shard, update_rows
from tests.support import builders as b
from tests.support.oracle import tensors

TABLES = [b.Table("a", 10, pooling="MEAN"), b.Table("b", 10)]
PLACEMENTS = {"a": b.row_wise(0, 1), "b": b.table_wise(0)}
BATCH = b.make_batch({"a": [[0, 0, 0, 4]], "b": [[0, 4]]})


class Doubled(nn.EmbeddingBag):
    def forward(self, *arguments, **options):
        return 2 * super().forward(*arguments, **options)


class CalledTwice(nn.EmbeddingBag):
    def __call__(self, *arguments, **options):
        return 2 * super().__call__(*arguments, **options)


def swap_features(source):
    first, second = source.embedding_bag_configs()
    first.feature_names, second.feature_names = second.feature_names, first.feature_names


def subclass_kernel(source):
    kernel = source._emb_modules[0]
    kernel.__class__ = type("Own", (type(kernel),), {"forward": print, "__module__": __name__})


def bag(name, **changes):
    return lambda source: vars(source.embedding_bags[name]).update(changes)


def kernel(**changes):
    return lambda source: vars(source._emb_modules[0]).update(changes)


def config(**changes):
    return lambda source: vars(source.embedding_bag_configs()[0]).update(changes)


def patch_forward(source):
    source.forward = lambda features: None


FLOAT = {
    r"it has its own forward\(\).* on_bad_id=\"clamp\"": patch_forward,
    r"table 'b' has its own forward\(\)": bag("b", forward=print),
    "table 'a' has padding_idx=0": bag("a", padding_idx=0),
    "table 'b' has padding_idx=4": bag("b", padding_idx=4),
    "table 'b' has a max_norm": bag("b", max_norm=1.0),
    "table 'b' has mode='max'": bag("b", mode="max"),
    "include_last_offset=False": bag("b", include_last_offset=False),
    "mode='mean' .* config says SUM": config(pooling=b.torchrec.PoolingType.SUM),
    "feature names of table 'a' were changed": config(feature_names=["c"]),
    "feature names of table 'a'": swap_features,
    "table 'b' is a CalledTwice": lambda s: s.embedding_bags.update({"b": CalledTwice(10, 16)}),
    "table 'b' is a Doubled": lambda s: s.embedding_bags.update({"b": Doubled(10, 16)}),
    "table 'a' has a forward hook": lambda s: s.embedding_bags["a"].register_forward_hook(print),
}
QUANTIZED = {
    r"it has its own forward\(\)": patch_forward,
    r"kernel of table 'a' has its own forward\(\)": kernel(forward=print),
    r"table 'a' is looked up as \(10, 16, 'INT8', 'SUM'": kernel(pooling_mode=0),
    r"looked up as \(.*torch.float16\), but": kernel(output_dtype=1),
    "feature names of table 'a'": swap_features,
    "the kernel of table 'a' is a Own": subclass_kernel,
    r"its config says \(9, 16": config(num_embeddings=9),
    "table 'a' has an index remapping": lambda s: s._emb_modules[0].set_index_remappings_array(
        [torch.arange(10, dtype=torch.int32).flip(0)]
    ),
}


@pytest.mark.parametrize(
    ("build", "message", "alter"),
    [(b.float_collection, *case) for case in FLOAT.items()]
    + [(b.collection, *case) for case in QUANTIZED.items()],
)
def test_a_change_that_would_be_lost_is_refused(build, message, alter):
    model = nn.ModuleDict({"sparse": (source := build(TABLES))})
    alter(source)
    with pytest.raises(ModelError, match=f"module 'sparse' cannot be sharded: .*{message}"):
        b.sharded(model, PLACEMENTS)
    assert model["sparse"] is source


def test_changes_that_the_sharded_module_keeps():
    source = b.float_collection(TABLES)
    source.forward = source.forward
    source.embedding_bags["b"].padding_idx = 0
    source.embedding_bags["b"].weight.data[0] = 0
    parametrize.register_parametrization(source.embedding_bags["a"], "weight", nn.Tanh())
    expected = tensors(source(BATCH))
    torch.testing.assert_close(tensors(b.sharded(source, PLACEMENTS)(BATCH)), expected)


def test_a_padding_row_is_zeros_in_the_checkpoint_and_stays_so(tmp_path):
    source = b.float_collection(TABLES)
    save_weights(source, tmp_path / "full")
    source.embedding_bags["b"].weight.data[4] = 0
    save_weights(source, tmp_path / "zeros")
    source.embedding_bags["b"].padding_idx = 4
    with pytest.raises(ModelError, match="table 'b' has padding_idx=4"):
        b.sharded(source, PLACEMENTS, weights=tmp_path / "full")
    model = b.sharded(source.to("meta"), PLACEMENTS, weights=tmp_path / "zeros")
    with pytest.raises(BatchError, match="id 4 is the padding_idx of table 'b'"):
        update_rows(model, "b", [0, 4], torch.ones(2, 16))
    update_rows(model, "b", [0], torch.ones(1, 16))
    assert model(BATCH)["b"].eq(1).all()


def test_clamping_takes_the_place_of_a_patch():
    source = b.float_collection(TABLES, pooled=False)
    model = b.sharded(source, PLACEMENTS, on_bad_id="clamp")
    found = model(b.make_batch({"a": [[-3, 2, 10]], "b": [[2**40]]}))
    expected = source(b.make_batch({"a": [[0, 2, 9]], "b": [[9]]}))
    torch.testing.assert_close(tensors(found), tensors(expected))


@pytest.mark.parametrize("pooled", [True, False])
def test_a_collection_with_no_tables_is_left_as_it_is(pooled):
    empty = b.float_collection([], pooled)
    model = nn.ModuleDict({"empty": empty, "sparse": b.collection(TABLES)})
    assert [module.path for module in describe(model).modules] == ["sparse"]
    assert describe(model, paths=["empty", "sparse"]) == describe(model)
    shard(model, b.plan_for(model, PLACEMENTS))
    assert model["empty"] is empty
