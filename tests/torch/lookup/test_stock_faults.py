"""Where stock TorchRec's sharded modules answer wrongly or crash, with the right values."""

import pytest
import torch

from shardplan import ShardplanError
from shardplan_torch import counters, shard
from tests.support import builders as b
from tests.support.oracle import Oracle, tensors

PLACEMENTS = {
    "table_wise": b.table_wise(2),
    "row_wise": b.row_wise(3, ("far", 0), 1, sizes=[1, 6, 3]),
    "column_wise": b.column_wise(1, 0, 1, sizes=[1, 2, 1]),
    "data_parallel": b.data_parallel(3, 0),
}
every_placement = pytest.mark.parametrize("placement", PLACEMENTS.values(), ids=PLACEMENTS)
both_kinds = pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])


def numbered(names, placement, pooled=True, pooling="SUM", **options):
    """Tables of 10 x 4, in which row r of the nth holds 100 n + r + 1 throughout."""
    tables = [b.Table(name, 10, 4, "FP32", pooling=pooling) for name in names]
    source = b.float_collection(tables, pooled)
    for number, weight in enumerate(source.parameters()):
        weight.data[:] = 100 * number + torch.arange(1, 11)[:, None]
    return b.sharded(source, dict.fromkeys(names, placement), **options)


def first_columns(result):
    return {key: value[:, 0].tolist() for key, value in tensors(result).items()}


def check(tables, placements, pooled=True, batches=None, **options):
    source = b.collection(tables, pooled, **options)
    model = b.sharded(source, placements)
    for batch in batches or [b.random_batch(tables, 9)]:
        Oracle(source).check(model(batch), batch)
    return model


@every_placement
def test_the_sources_weights_are_copied(placement):
    model = numbered("a", placement)
    assert model(b.make_batch({"a": [[0], [9, 4]]})).values().tolist() == [[1] * 4, [15] * 4]


def test_a_row_wise_mean_is_over_the_whole_bag():
    model = numbered("a", b.row_wise(0, 1), pooling="MEAN")
    assert first_columns(model(b.make_batch({"a": [[0, 8], [0, 1, 2, 9], []]}))) == {"a": [5, 4, 0]}


@both_kinds
@every_placement
def test_keys_are_matched_by_name_at_every_call(placement, pooled):
    model = numbered("ab", placement, pooled)
    for bags in ({"a": [[1]], "b": [[7]]}, {"b": [[7]], "a": [[1]]}, {"a": [[1]], "b": [[7]]}):
        assert first_columns(model(b.make_batch(bags))) == {"a": [2], "b": [108]}


@pytest.mark.parametrize("ranks", [(0, 1, 2), (2, 1, 0), (1, 0, 1)])
def test_output_columns_do_not_follow_the_plan(ranks):
    tables = [b.Table("c", dim=8), b.Table("a", dim=32), b.Table("b")]
    source, batch = b.collection(tables), b.random_batch(tables, 3)
    placements = {t.name: b.table_wise(rank) for t, rank in zip(tables, ranks, strict=True)}
    result = b.sharded(source, placements)(batch)
    assert (result.keys(), result.length_per_key()) == (["c", "a", "b"], [8, 32, 16])
    assert torch.equal(result.values(), source(batch).values())


@pytest.mark.parametrize(
    ("build", "pooled", "order"),
    [
        (b.collection, True, "acb"),
        (b.collection, False, "acb"),
        (b.float_collection, True, "abc"),
        (b.float_collection, False, "abc"),
    ],
)
def test_the_order_is_the_sources_own_where_it_regroups_its_tables(build, pooled, order):
    tables = [b.Table("a"), b.Table("b", data_type="INT4", pooling="MEAN"), b.Table("c")]
    source, batch = build(tables, pooled), b.random_batch(tables, 3)
    types = {table.name: table.data_type for table in tables}
    plan = b.plan_for(source, dict.fromkeys("abc", b.row_wise(0, 1)), data_type=types)
    result = shard(source, plan)(batch)
    assert list(result.keys()) == list(source(batch).keys()) == list(order)
    Oracle(b.collection(tables, pooled)).check(result, batch)


@both_kinds
@every_placement
@pytest.mark.parametrize("bad", [10, -1, 2**32 + 1])
def test_an_id_out_of_range_raises_or_reads_zeros_and_is_never_overwritten(placement, pooled, bad):
    batch = b.make_batch({"a": [[2], [3]], "b": [[bad], [4]]})
    with pytest.raises(ShardplanError, match=f"feature 'b' has id {bad}, but table 'b' has rows 0"):
        numbered("ab", placement, pooled)(batch)
    before = counters()["bad_ids"]
    result = numbered("ab", placement, pooled, on_bad_id="zero")(batch)
    assert first_columns(result) == {"a": [3, 4], "b": [0, 105]}
    assert counters()["bad_ids"] == before + 1
    assert batch.values().tolist() == [2, 3, bad, 4]


@every_placement
def test_a_zeroed_id_still_counts_in_a_mean(placement):
    model = numbered("a", placement, pooling="MEAN", on_bad_id="zero")
    assert first_columns(model(b.make_batch({"a": [[7, 99], [99]]}))) == {"a": [4, 0]}


def test_row_wise_shards_are_on_the_plans_ranks():
    model = numbered("a", b.row_wise(3, 1, sizes=[7, 3]))
    held = {
        name: rows.view(torch.float32)[:, 0].tolist() for name, rows in model.state_dict().items()
    }
    assert held == {"shards.a.host.3.0_0": [1, 2, 3, 4, 5, 6, 7], "shards.a.host.1.7_0": [8, 9, 10]}
    assert first_columns(model(b.make_batch({"a": [[6], [7]]}))) == {"a": [7, 8]}


@pytest.mark.parametrize("split", [False, True])
def test_column_wise_gives_the_tables_width_however_scale_and_bias_are_stored(split):
    tables, placements = [b.Table("a", dim=128)], {"a": b.column_wise(0, 1, 2, 3)}
    model = check(tables, placements, quant_state_dict_split_scale_bias=split)
    assert model(b.make_batch({"a": [[1]]})).values().shape == (1, 128)


def test_a_plan_for_fewer_rows_or_another_path_is_refused():
    small = torch.nn.ModuleDict({"sparse": b.collection([b.Table("a", 100)])})
    plan = b.plan_for(small, {"a": b.row_wise(0, 1)})
    with pytest.raises(ShardplanError, match="num_embeddings is 100 in the plan and 200 in the"):
        shard(torch.nn.ModuleDict({"sparse": b.collection([b.Table("a", 200)])}), plan)
    with pytest.raises(ShardplanError, match="no module 'sparse'; its collections are 'other'"):
        shard(torch.nn.ModuleDict({"other": small["sparse"]}), plan)


@both_kinds
@pytest.mark.parametrize("data_type", ["FP16", "FP32"])
def test_float_tables_beside_split_scale_and_bias(data_type, pooled):
    tables = [b.Table("a", data_type=data_type), b.Table("b")]
    placements = {"a": b.row_wise(0, 1), "b": b.table_wise(0)}
    check(tables, placements, pooled, quant_state_dict_split_scale_bias=True)


def test_column_wise_sequences_with_unequal_widths_on_a_rank():
    placements = {"a": b.column_wise(0, 0, 1, sizes=[4, 20, 8]), "b": b.table_wise(0)}
    check([b.Table("a", dim=32), b.Table("b", dim=32)], placements, pooled=False)


@both_kinds
@pytest.mark.parametrize("data_type", ["INT4", "INT2"])
def test_a_narrow_row_wise_shard_that_is_the_whole_table(data_type, pooled):
    check([b.Table("a", data_type=data_type)], {"a": b.row_wise(2)}, pooled)


@both_kinds
@every_placement
def test_a_batch_of_no_samples(placement, pooled):
    assert tensors(numbered("a", placement, pooled)(b.make_batch({"a": []})))["a"].shape == (0, 4)


@both_kinds
def test_an_extra_trailing_key_under_row_wise(pooled):
    model = numbered("a", b.row_wise(0, 1), pooled)
    assert first_columns(model(b.make_batch({"a": [[8]], "z": [[-4, 10**9]]}))) == {"a": [9]}


@both_kinds
def test_ids_that_change_type_between_calls_under_uneven_row_wise(pooled):
    tables = [b.Table("a")]
    dtypes = [torch.int64, torch.int32, torch.int64]
    batches = [b.random_batch(tables, 9, dtype=dtype) for dtype in dtypes]
    check(tables, {"a": b.row_wise(0, 1, 2, sizes=[5, 90, 5])}, pooled, batches)


def test_sequence_tables_of_different_types_that_share_a_feature_both_answer():
    tables = [b.Table("a", features=("f",)), b.Table("b", data_type="FP16", features=("f",))]
    model = check(tables, dict.fromkeys("ab", b.table_wise(0)), pooled=False)
    assert list(model(b.make_batch({"f": [[1]]}))) == ["f@a", "f@b"]


@pytest.mark.parametrize("data_type", ["FP32", "FP16"])
@pytest.mark.parametrize("form", ["sequence", "SUM", "MEAN", "weighted"])
@pytest.mark.parametrize("table_count", [1, 70])
def test_rows_of_one_column_are_read_after_an_id_out_of_range(data_type, form, table_count):
    pooling = "MEAN" if form == "MEAN" else "SUM"
    tables = [b.Table(f"t{i}", 10, 1, data_type, pooling=pooling) for i in range(table_count)]
    source = b.collection(tables, form != "sequence", weighted=form == "weighted")
    oracle = Oracle(source)
    plan = b.plan_for(source, {table.name: b.table_wise(0) for table in tables})
    model = shard(source, plan, on_bad_id="zero")
    for bags in ([[2, -1, 4]], [[2], [-1], [4, 10, 5], []], [[-1]]):
        weights = [0.5] * (table_count * sum(map(len, bags)))
        batch = b.make_batch({table.name: bags for table in tables}, weights)
        oracle.check(model(batch), batch)
