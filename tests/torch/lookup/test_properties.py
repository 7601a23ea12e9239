"""Random models, placements and batches, held against the oracle and the unsharded module."""

import random

import pytest
import torch

from shardplan_torch import shard
from tests.support import builders as b
from tests.support.oracle import Oracle, assert_close, tensors


def random_case(seed):
    rng = random.Random(seed)
    pooled = seed % 2 == 0
    tables = b.random_tables(rng, pooled)
    source = b.collection(
        tables,
        pooled,
        weighted=rng.random() < 0.4,
        need_indices=rng.random() < 0.5,
        output_dtype=rng.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16]),
        seed=seed,
    )
    plan = b.plan_for(source, b.random_placements(rng, tables, b.MIXED_TOPOLOGY), b.MIXED_TOPOLOGY)
    return tables, source, plan


def random_batches(tables, seed):
    """Small and large ones, since routing and merging change their methods with the size."""
    rng = random.Random(seed)
    for size in (0, 1, rng.randint(2, 9), rng.choice([70, 400])):
        yield b.random_batch(
            tables,
            size,
            rng.random(),
            longest=rng.choice([0, 1, 4, 4]),
            extra_keys=["unused"] * rng.randint(0, 1),
            shuffle=True,
            dtype=rng.choice([torch.int32, torch.int64]),
        )


@pytest.mark.parametrize("seed", range(80))
def test_any_placement_gives_the_oracles_answer(seed):
    tables, source, plan = random_case(seed)
    oracle = Oracle(source)
    gathered = shard(source, plan, emulate=True, on_bad_id="zero" if seed % 3 else "raise")
    in_pieces = shard(source, plan, emulate=True, on_bad_id="zero", output="sharded")
    for batch in random_batches(tables, seed):
        if seed % 3 and len(batch.values()):
            batch.values()[:: 7 + seed % 5] = [-1, -5, 3, 50, 200, 2**31 - 1][seed % 6]
        before = [batch.values().clone(), batch.lengths().clone(), batch.weights().clone()]
        result = gathered(batch)
        oracle.check(result, batch)
        joined = tensors(in_pieces(batch))
        assert list(joined) == list(result.keys())
        for key, value in tensors(result).items():
            assert joined[key].dtype == value.dtype
            assert torch.equal(joined[key], value), key
        assert all(map(torch.equal, before, [batch.values(), batch.lengths(), batch.weights()]))


@pytest.mark.parametrize("seed", range(100, 130))
def test_any_placement_gives_the_unsharded_modules_answer_in_its_order(seed):
    tables, source, plan = random_case(seed)
    batch = b.random_batch(tables, 5, seed, shuffle=True)
    expected, found = source(batch), shard(source, plan, emulate=True)(batch)
    if seed % 2 == 0:
        assert found.keys() == expected.keys()
        assert found.length_per_key() == expected.length_per_key()
        assert_close(found.values(), expected.values())
        return
    # The unsharded module names a shared feature wrongly where its tables' types differ.
    comparable = [key for key in expected if key in found]
    assert [key for key in found if key in expected] == comparable
    for key in comparable:
        assert_close(found[key].values(), expected[key].values())
        assert torch.equal(found[key].lengths(), expected[key].lengths())
        ids = [jagged[key].weights_or_none() for jagged in (found, expected)]
        assert ids == [None, None] if not source.need_indices() else torch.equal(*ids)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("output_dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("mean", ["MEAN", "SUM"])
def test_without_partial_sums_the_numbers_are_the_unsharded_modules_bit_for_bit(
    pooled, output_dtype, mean
):
    tables = [b.Table(kind, dim=64, data_type=kind, pooling=mean) for kind in b.DATA_TYPES]
    tables.append(b.Table("other", dim=64, pooling="MEAN"))
    kinds = [b.column_wise(0, 1), b.data_parallel(1, 2), b.table_wise(1)]
    placements = {table.name: kinds[i % 3] for i, table in enumerate(tables)}
    source, batch = (
        b.collection(tables, pooled, output_dtype=output_dtype),
        b.random_batch(tables, 40),
    )
    expected, found = (
        tensors(source(batch)),
        tensors(b.sharded(source, placements)(batch)),
    )
    assert all(torch.equal(found[key], expected[key]) for key in expected)


@pytest.mark.parametrize("size", [2, 9000])
def test_widths_that_only_a_cpu_takes(size):
    widths = {"INT8": 6, "INT4": 12, "INT2": 8, "FP16": 3, "FP32": 1}
    tables = [b.Table(kind, 9, width, kind) for kind, width in widths.items()]
    source, batch = b.collection(tables), b.random_batch(tables, size, longest=2)
    placements = {table.name: b.table_wise(i % 2) for i, table in enumerate(tables)}
    for changes in ({}, {"INT8": b.row_wise(0, 1), "FP16": b.row_wise(1, 0)}):
        Oracle(source).check(b.sharded(source, placements | changes)(batch), batch)


@pytest.mark.parametrize("seed", range(200, 230))
def test_each_rank_allocates_the_plans_bytes_and_holds_only_its_shards(seed):
    _, source, plan = random_case(seed)
    views = shard(source, plan, emulate=True).state_dict()
    storages = {}
    for group in plan.groups:
        for part in group.shards:
            name = f"{part.table}.{group.device_group}.{part.rank}"
            view = views.pop("shards.{}.{}_{}".format(name, *part.offsets))
            assert len(view) == part.sizes[0]
            assert -(-view.nbytes // 128) * 128 == part.bytes
            storage = view.untyped_storage()
            found = storage.data_ptr(), storage.nbytes()
            assert storages.setdefault((group.device_group, part.rank), found) == found
    assert not views
    assert len(set(storages.values())) == len(storages)
    for rank in plan.ranks:
        assert storages.get((rank.device_group, rank.rank), (0, 0))[1] == rank.weight_bytes
