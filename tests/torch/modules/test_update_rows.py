"""Rows written into a serving model."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from shardplan import ShardplanError
from shardplan_torch import save_weights, shard, update_rows
from tests.support import builders as b
from tests.support.oracle import Oracle, tensors

TABLES = [b.Table("a", 10), b.Table("b", 10, data_type="FP16")]
PLACEMENTS = {"a": b.column_wise(0, 1), "b": b.row_wise(0, 1)}
EVERY_ROW = b.make_batch({name: [[row] for row in range(10)] for name in "ab"})


def sharded(**options):
    source = b.collection(TABLES)
    return b.sharded(source, PLACEMENTS, **options)


@pytest.mark.parametrize("seed", range(24))
def test_an_updated_model_equals_one_quantized_from_the_new_rows(seed):
    rng, pooled = random.Random(seed), seed % 2 == 0
    tables = b.random_tables(rng, pooled)
    source = b.collection(tables, pooled)
    placements = b.random_placements(rng, tables, b.MIXED_TOPOLOGY)
    with torch.inference_mode():
        model = shard(source, b.plan_for(source, placements, b.MIXED_TOPOLOGY), emulate=True)
    oracle, new = Oracle(source), Oracle(b.collection(tables, pooled, seed=1))
    floats = b.float_collection(tables, pooled, seed=1).parameters()
    for table, values in zip(tables, floats, strict=True):
        ids = rng.sample(range(table.rows), rng.randint(0, table.rows))
        update_rows(model, table.name, torch.tensor(ids, dtype=torch.int32), values[ids])
        oracle.weights[table.name][ids] = new.weights[table.name][ids]
    batch = b.random_batch(tables, 60)
    oracle.check(model(batch), batch)


def test_the_last_of_a_repeated_id_wins():
    model = sharded()
    update_rows(model, "b", [7, 2, 7, 2, 7], [[float(value)] * 16 for value in range(5)])
    assert model(EVERY_ROW)["b"][[2, 7], 0].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("table", "ids", "values", "message"),
    [
        ("aa", [1], torch.ones(1, 16), "no table is named 'aa'; did you mean 'a'"),
        ("a", [1, 10], torch.ones(2, 16), "id 10 is out of range: table 'a' has rows 0 to 9"),
        ("b", [1, -1], torch.ones(2, 16), "id -1 is out of range"),
        ("a", [1.5], torch.ones(1, 16), "ids must be integers"),
        ("a", [True], torch.ones(1, 16), "ids must be integers"),
        ("a", [[1]], torch.ones(1, 16), "ids must have one dimension"),
        ("a", "1", torch.ones(1, 16), "ids cannot be read as a tensor"),
        ("a", [1, 2], torch.ones(1, 16), r"must have shape \[2, 16\], not \[1, 16\]"),
        ("a", [1], torch.ones(1, 8), r"must have shape \[1, 16\], not \[1, 8\]"),
        ("a", [1], torch.ones(1, 16, dtype=torch.uint8), "values must be floats"),
        ("a", [1, 2], torch.tensor([[1.0], [torch.nan]]).expand(2, 16), "id 2 .* not finite"),
        ("a", [1], torch.full((1, 16), -1e6), "beyond the range of INT8"),
        ("b", [1], torch.full((1, 16), 1e6), "beyond the range of FP16"),
    ],
)
def test_a_bad_update_changes_nothing(table, ids, values, message):
    model = sharded()
    before = model(EVERY_ROW).values()
    with pytest.raises(ShardplanError, match=message):
        update_rows(model, table, ids, values)
    assert torch.equal(model(EVERY_ROW).values(), before)


def test_a_name_that_two_modules_share_needs_its_path():
    model = nn.ModuleDict({"x": b.collection(TABLES), "y": b.collection(TABLES)})
    with pytest.raises(ShardplanError, match="has no sharded module"):
        update_rows(model, "b", [0], torch.ones(1, 16))
    b.sharded(model, PLACEMENTS)
    with pytest.raises(ShardplanError, match="say 'x:b' or 'y:b'"):
        update_rows(model, "b", [0], torch.ones(1, 16))
    update_rows(model, "y:b", [0], torch.ones(1, 16))
    assert [bool((model[path](EVERY_ROW)["b"][0] == 1).all()) for path in "xy"] == [False, True]


def test_neither_the_checkpoint_nor_earlier_answers_change(tmp_path):
    save_weights(b.collection(TABLES), tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    model = sharded(weights=tmp_path)
    earlier = model(EVERY_ROW).values()
    update_rows(model, "a", range(10), torch.zeros(10, 16))
    assert not model(EVERY_ROW)["a"].any()
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")} == files
    assert torch.equal(sharded(weights=tmp_path)(EVERY_ROW).values(), earlier)


@pytest.mark.parametrize(
    "placement", [b.column_wise(0, 1, 2, 3), b.row_wise(0, 1, 2), b.data_parallel(0, 1)]
)
def test_a_lookup_sees_all_of_an_update_or_none(placement):
    source = b.collection([b.Table("a", 64, 256, "FP32")], pooled=False)
    model = shard(source, b.plan_for(source, {"a": placement}))
    update_rows(model, "a", range(64), torch.zeros(64, 256))
    batch = b.make_batch({"a": [[row] * 4 for row in range(64)]})
    done, looked = threading.Event(), threading.Semaphore(0)

    def look():
        ranges = []
        while not done.is_set():
            ranges.append([float(end) for end in tensors(model(batch))["a"].aminmax()])
            looked.release()
        return ranges

    with ThreadPoolExecutor(3) as threads:
        readers = [threads.submit(look) for _ in range(3)]
        try:
            for version in range(1, 60):
                assert looked.acquire(timeout=60)
                update_rows(model, "a", range(64), torch.full((64, 256), float(version)))
        finally:
            done.set()
    for reader in readers:
        assert all(low == high for low, high in reader.result())
        assert reader.result() == sorted(reader.result())
    assert (tensors(model(batch))["a"] == 59).all()


def tied_model(device="cpu"):
    """Table "a" of "bags", table "b" of "sequences", and the weight of "scores" are one tensor."""
    model = nn.ModuleDict(
        {
            "bags": b.float_collection(TABLES),
            "sequences": b.float_collection(TABLES, pooled=False, seed=1),
            "scores": nn.Linear(16, 10),
        }
    ).to(device)
    weight = model["bags"].embedding_bags["a"].weight
    model["sequences"].embeddings["b"].weight = model["scores"].weight = weight
    return model


@pytest.mark.parametrize("through", ["bags:a", "sequences:b"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_update_changes_everything_that_was_tied_to_the_table(through, device, tmp_path):
    types = {"bags:a": "INT8", "sequences:b": "FP16"}
    save_weights(tied_model(), tmp_path)
    source = tied_model(device)
    model = shard(source, b.plan_for(source, PLACEMENTS, data_type=types), weights=tmp_path)
    update_rows(model[through.split(":")[0]], through, [3], torch.full((1, 16), 5.0))
    rows = {
        f"{path}:{key}": bool((value[3] == 5).all())
        for path in ("bags", "sequences")
        for key, value in tensors(model[path](EVERY_ROW)).items()
    }
    assert rows == {"bags:a": True, "bags:b": False, "sequences:a": False, "sequences:b": True}
    assert device == "meta" or model["scores"].weight[:, 0].eq(5).nonzero().tolist() == [[3]]


def test_ties_to_buffers_and_views_and_across_two_plans_hold():
    model = tied_model()
    weight = model["scores"].weight.detach()
    model.register_buffer("whole", weight)
    model.register_buffer("transposed", weight.T)
    for path in ("bags", "sequences"):
        shard(model, b.plan_for(model, PLACEMENTS, paths=[path]))
    for row, through in enumerate(["bags:a", "sequences:b"]):
        update_rows(model, through, [row], torch.full((1, 16), 5.0))
        looked_up = model["bags"](EVERY_ROW)["a"], model["sequences"](EVERY_ROW)["b"].values()
        for rows in (*looked_up, model["scores"].weight, model.whole, model.transposed.T):
            assert rows[row].eq(5).all()


def test_one_collection_planned_under_two_paths_stays_one():
    source = b.collection(TABLES)
    model = nn.ModuleDict({"x": source, "y": source})
    shard(model, b.plan_for(model, PLACEMENTS, paths=["x", "y"]))
    update_rows(model, "x:b", [0], torch.ones(1, 16))
    assert model["y"](EVERY_ROW)["b"][0].eq(1).all()
