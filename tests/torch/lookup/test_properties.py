"""Random models, placements and batches, held against the oracle and the unsharded module."""

import random
from collections import defaultdict

import pytest
import torch

from shardplan_torch import counters, shard
from tests.support import builders as b
from tests.support.oracle import Oracle, assert_close, assert_identical, tensors
from tests.support.plain_routing import plain_routing

GPUS = [("gpu", 0), ("gpu", 1)]


def random_case(seed, topology=b.MIXED_TOPOLOGY):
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
    plan = b.plan_for(source, b.random_placements(rng, tables, topology), topology)
    return tables, source, plan


def random_batches(tables, seed):
    """Small and large ones, which are cut into several tiles and parts."""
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


def bad_ids_in(batch, tables):
    counts = batch.lengths().view(len(batch.keys()), batch.stride()).sum(1).tolist()
    ids = dict(zip(batch.keys(), batch.values().split(counts), strict=True))
    reads = [(ids[feature], table.rows) for table in tables for feature in table.features]
    return sum(int(((mine < 0) | (mine >= rows)).sum()) for mine, rows in reads)


@pytest.mark.parametrize("seed", range(80))
def test_any_placement_gives_the_oracles_answer(seed):
    tables, source, plan = random_case(seed)
    on_bad_id = ["raise", "zero", "clamp"][seed % 3]
    oracle = Oracle(source, clamp=on_bad_id == "clamp")
    gathered = shard(source, plan, emulate=True, on_bad_id=on_bad_id)
    in_pieces = shard(source, plan, emulate=True, on_bad_id=on_bad_id, output="sharded")
    for batch in random_batches(tables, seed):
        if seed % 3 and len(batch.values()):
            batch.values()[:: 7 + seed % 5] = [-1, -5, 3, 50, 200, 2**31 - 1][seed % 6]
        before = [batch.values().clone(), batch.lengths().clone(), batch.weights().clone()]
        for model in (gathered, in_pieces):
            counted = counters()["bad_ids"]
            result = model(batch)
            assert counters()["bad_ids"] - counted == bad_ids_in(batch, tables)
            oracle.check(result, batch)
        assert list(result) == list(gathered(batch).keys())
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


@pytest.mark.parametrize("seed", range(300, 360))
def test_on_local_cpus_any_plan_and_any_threads_give_the_unsharded_modules_bits(seed):
    tables, source, plan = random_case(seed, b.TOPOLOGY)
    model = shard(source, plan, threads=1 + seed % 4)
    for size in (1, 7, 1500 if seed % 5 == 0 else 130):
        batch = b.random_batch(tables, size, seed, longest=8, shuffle=True)
        expected, found = tensors(source(batch)), tensors(model(batch))
        # The unsharded sequence module names a shared feature wrongly, as above.
        assert seed % 2 or found.keys() == expected.keys()
        assert all(torch.equal(found[key], expected[key]) for key in found.keys() & expected.keys())


@pytest.mark.parametrize("seed", range(400, 440))
def test_the_compiled_router_gives_the_bits_of_the_plain_one(seed):
    tables, source, plan = random_case(seed)
    options = {"emulate": True, "on_bad_id": ["zero", "clamp"][seed % 3 == 0]}
    compiled = shard(source, plan, output="sharded", **options)
    with plain_routing():
        plain = shard(source, plan, output="sharded", **options)
    for batch in random_batches(tables, seed):
        batch.values()[::9] = [-1, 50, 2**31 - 1][seed % 3]
        counted = counters()["bad_ids"]
        expected = plain(batch)
        assert counters()["bad_ids"] - counted == bad_ids_in(batch, tables)
        assert_identical(compiled(batch), expected)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("output_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("output", ["gathered", "sharded"])
@pytest.mark.parametrize("other", [b.table_wise(GPUS[0]), b.row_wise(GPUS[0], 0)])
def test_routed_tables_that_are_not_cut_by_rows_keep_their_bits_whatever_the_others_do(
    pooled, output_dtype, output, other
):
    tables = [b.Table(kind, dim=64, data_type=kind, pooling="MEAN") for kind in b.DATA_TYPES]
    kinds = [b.column_wise(*GPUS), b.data_parallel(*GPUS), b.table_wise(GPUS[1]), b.table_wise(1)]
    placements = {table.name: kinds[i % 4] for i, table in enumerate(tables)} | {"other": other}
    tables.append(b.Table("other", dim=64, data_type="FP16", pooling="MEAN"))
    source = b.collection(tables, pooled, output_dtype=output_dtype)
    model = shard(
        source, b.plan_for(source, placements, b.MIXED_TOPOLOGY), emulate=True, output=output
    )
    # Sums of so few FP16 rows are exact in any order, so even the row-wise table keeps its bits.
    batch = b.random_batch(tables, 40)
    torch.testing.assert_close(tensors(model(batch)), tensors(source(batch)), rtol=0, atol=0)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("data_type", b.DATA_TYPES)
def test_every_width_has_the_unsharded_modules_bits(pooled, data_type):
    step = {"INT4": 4, "INT2": 8, "INT8": 2}.get(data_type, 1)  # what the quantizer takes
    widths = [*range(step, 20 * step, step), 256 - step, 256 + step, 1000]
    for group in [widths] if pooled else [[width] for width in widths[::3]]:
        tables = [b.Table(f"w{width}", 9, width, data_type) for width in group]
        source, batch = b.collection(tables, pooled), b.random_batch(tables, 5)
        model = b.sharded(source, {table.name: b.row_wise(1, 0) for table in tables})
        torch.testing.assert_close(tensors(model(batch)), tensors(source(batch)), rtol=0, atol=0)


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
    storages = defaultdict(dict)
    for group in plan.groups:
        for part in group.shards:
            name = f"{part.table}.{group.device_group}.{part.rank}"
            view = views.pop("shards.{}.{}_{}".format(name, *part.offsets))
            assert len(view) == part.sizes[0]
            assert -(-view.nbytes // 128) * 128 == part.bytes
            storage = view.untyped_storage()
            storages[group.device_group, part.rank][storage.data_ptr()] = storage.nbytes()
    assert not views
    assert len(set().union(*storages.values())) == sum(map(len, storages.values()))
    for rank in plan.ranks:
        sizes = storages[rank.device_group, rank.rank].values()
        assert sum(-(-size // 128) * 128 for size in sizes) == rank.weight_bytes


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("output", ["gathered", "sharded"])
@pytest.mark.parametrize("on_bad_id", ["zero", "clamp"])
def test_a_table_in_many_ranges_of_rows(pooled, output, on_bad_id):
    source = b.collection(tables := [b.Table("a", 300)], pooled)
    model = b.sharded(
        source, {"a": b.row_wise(*[3, 0, 2, 1] * 17)}, output=output, on_bad_id=on_bad_id
    )
    batch = b.random_batch(tables, 400)
    batch.values()[:302] = torch.arange(-1, 301)
    Oracle(source, clamp=on_bad_id == "clamp").check(model(batch), batch)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.float32), (100, torch.bfloat16)])
def test_an_output_so_large_that_it_is_written_past_the_cache(pooled, dim, dtype):
    tables = [b.Table("a", dim=dim), b.Table("b", dim=dim)]
    source = b.collection(tables, pooled, output_dtype=dtype)
    model = b.sharded(
        source, {"a": b.row_wise(0, 1), "b": b.column_wise(0, 1, sizes=[68, dim - 68])}, threads=2
    )
    batch = b.random_batch(tables, 25_000, longest=2)
    torch.testing.assert_close(tensors(model(batch)), tensors(source(batch)), rtol=0, atol=0)
