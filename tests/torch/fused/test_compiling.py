"""The compiled code under Numba's other settings. They are read at import, in a new process."""

import random

import pytest
import torch

from shardplan import BatchError
from shardplan_torch import shard
from shardplan_torch._fused.lookup_loops import lookup_loop
from tests.support import builders as b
from tests.support.cluster import in_a_process
from tests.support.oracle import Oracle, tensors
from tests.support.processes import new_python

NO_FOLDER = "/dev/null/cache"


def run(function, **environment):
    code = f"from tests.torch.fused.test_compiling import *; {function.__name__}()"
    done = new_python(code, **environment)
    assert done.returncode == 0, done.stderr[-3000:]


def look_up_wrong_batches():
    for seed in range(12):
        rng, pooled = random.Random(seed), seed % 2 == 0
        tables = [table._replace(data_type="INT4") for table in b.random_tables(rng, pooled)]
        source, on_bad_id = (
            b.collection(tables, pooled, weighted=True),
            ["zero", "clamp"][seed % 3 == 0],
        )
        placements = b.random_placements(rng, tables, b.MIXED_TOPOLOGY)
        plan = b.plan_for(source, placements, b.MIXED_TOPOLOGY)
        oracle = Oracle(source, clamp=on_bad_id == "clamp")
        for output in ("gathered", "sharded"):
            model = shard(source, plan, emulate=True, on_bad_id=on_bad_id, output=output, threads=2)
            for size in (0, 1, 3, 129, 700):
                look_up_wrong_batch(rng, model, oracle, tables, size)


def look_up_wrong_batch(rng, model, oracle, tables, size):
    dtype = rng.choice([torch.int32, torch.int64])
    wrong = [-1, -2, 1, 3, 50, 200, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    batch = b.random_batch(tables, size, rng.random(), longest=rng.choice([0, 2, 20]), dtype=dtype)
    keys, values, weights = batch.keys(), batch.values(), batch.weights()
    values[::3] = torch.tensor(rng.choices(wrong, k=len(values[::3])), dtype=dtype)
    oracle.check(model(batch), batch)
    for field in ("lengths", "offsets") * 4 * bool(size):
        given = getattr(batch, field)().to(dtype, copy=True)
        at, change = rng.randrange(len(given)), rng.choice([-1, 1]) * (len(values) + 1)
        given[at] += change
        if field == "lengths":  # with the right total, or one that wraps round to it
            given[at - 1] -= change * (len(given) > 1)
            given[:4] += 2 ** (dtype.itemsize * 8 - 2) * rng.randint(0, 1)
        with pytest.raises(BatchError):
            model(b.torchrec.KeyedJaggedTensor(keys, values, weights, **{field: given}))


def catch_a_wrong_offset():
    """Shows that the checks are compiled in, with a key that the batch lacks."""
    from shardplan_torch._fused.slots import Bags

    engine = b.sharded(
        b.collection([b.Table("a", data_type="INT4")], pooled=False), {"a": b.table_wise(0)}
    ).engine
    ids, offsets, keys = (torch.tensor(x).numpy() for x in ([1, 2], [0, 2], [1]))
    with pytest.raises(IndexError):
        engine._merge._direct.fused(Bags(1, ids, None, offsets, keys), offsets, torch.empty(2, 16))


def with_bounds_checks():
    catch_a_wrong_offset()
    look_up_wrong_batches()


def test_no_wrong_id_length_or_offset_leaves_a_buffer():
    run(with_bounds_checks, NUMBA_BOUNDSCHECK="1")


def compare_with_fbgemm():
    """Over every finite FP16 number, since a generic CPU has no instructions to convert them."""
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    tables = [b.Table("a", 1024, 62, "FP16", pooling="MEAN"), b.Table("b", 50, 70, pooling="MEAN")]
    source = b.collection(tables, output_dtype=torch.float16)
    rows, _ = source._emb_modules[0].split_embedding_weights(split_scale_shifts=False)[0]
    rows[:, :124] = halves[halves.isfinite()].view(1024, 62).view(torch.uint8)
    model = b.sharded(source, {"a": b.row_wise(0, 1), "b": b.table_wise(1)})
    each = b.make_batch({"a": [[row] for row in range(1024)], "b": [[7]] * 1024})
    for batch in (each, b.random_batch(tables, 3000)):
        torch.testing.assert_close(tensors(model(batch)), tensors(source(batch)), rtol=0, atol=0)


def test_a_generic_cpu_and_nowhere_to_write_a_cache():
    locator = "UserProvidedCacheLocator"
    run(
        compare_with_fbgemm,
        NUMBA_CPU_NAME="generic",
        NUMBA_CACHE_LOCATOR_CLASSES=locator,
        NUMBA_CACHE_DIR=NO_FOLDER,
    )


def test_this_cpu_converts_fp16_as_fbgemm_does():
    compare_with_fbgemm()


def serve_without_compiling():
    from numba.core import event

    lookup_loop.cache_clear()  # the fork has inherited some
    tables = [b.Table("a"), b.Table("b")]
    source = b.collection(tables)
    placements = {"a": b.table_wise(0), "b": b.row_wise(("gpu", 0), 0)}
    with event.install_recorder("numba:compile") as compiling:
        model = shard(source, b.plan_for(source, placements, b.MIXED_TOPOLOGY), emulate=True)
        assert not compiling.buffer, "it was not cached"
        for dtype in (torch.int32, torch.int64):
            model(b.random_batch(tables, 5, dtype=dtype))
    assert not compiling.buffer


def test_a_second_process_and_served_calls_compile_nothing():
    source = b.collection([b.Table("a")])
    b.sharded(source, {"a": b.table_wise(0)}, output="sharded")
    in_a_process(serve_without_compiling)
