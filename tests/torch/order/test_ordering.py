"""`save_weights(samples=)` and `describe(weights=)`: which rows come first, and their curve."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open

from benchmarks.traffic import KINDS, batches, zipf
from shardplan import ModelError, Request, WeightsError, make_plan
from shardplan_torch import describe, save_weights, shard
from shardplan_torch._fused.id_map import IdMap
from shardplan_torch._fused.row_order import RowOrder
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._sources.order import ranking
from tests.support.builders import (
    Table,
    collection,
    digest_of,
    float_collection,
    make_batch,
    weights_file,
)
from tests.support.hot_rows import (
    ROWS,
    TABLES,
    assert_serves,
    drifted,
    load,
    on_meta,
    ordered_tables,
    save_ordered,
    traffic,
    uniform,
)

LARGE = [Table("t", 100_000, 4, "FP32")]


def numbered(tables=LARGE):
    """Each row holds its own id."""
    model = float_collection(tables)
    for weight in model.parameters():
        weight.data[:] = torch.arange(len(weight))[:, None]
    return model


def true_shares(folder, kind, name="t"):
    """The share of new traffic that each number of first stored rows takes."""
    ids = ordered_tables(folder)[name][:, 0].long().numpy()
    assert (np.sort(ids) == np.arange(len(ids))).all()
    drawn = kind(len(ids), 300_000, np.random.default_rng(99))
    return np.bincount(drawn, minlength=len(ids))[ids].cumsum() / len(drawn)


def error_of(spec, shares):
    table = spec.modules[0].tables[0]
    rows, predicted = zip((0, 0), *table.access_cdf, (len(shares), 1), strict=True)
    return np.abs(np.interp(np.arange(1, len(shares) + 1), rows, predicted) - shares).max()


def metadata_of(folder):
    with safe_open(weights_file(folder), "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("count", [10, 300])
def test_the_curve_holds_for_new_traffic_whatever_samples_it_is_given(tmp_path, kind, count):
    model, samples = numbered(), traffic(LARGE, kind, count)
    save_weights(model, tmp_path, samples=iter(samples))
    shares = true_shares(tmp_path, kind)
    assert shares[10_000] > (0.6 if count == 300 else 0.3)
    for given in (None, samples, samples[: count // 2], traffic(LARGE, kind, 30, seed=1)):
        assert error_of(describe(model, given, tmp_path), shares) < 0.04


def test_the_curve_shows_drift(tmp_path):
    def half_drifted(rows, count, rng):
        return np.where(rng.random(count) < 0.5, zipf(rows, count, rng), drifted(rows, count, rng))

    model = numbered()
    save_weights(model, tmp_path, samples=traffic(LARGE, count=100))
    spec = describe(model, traffic(LARGE, half_drifted, seed=1), weights=tmp_path)
    assert error_of(spec, true_shares(tmp_path, half_drifted)) < 0.03
    assert error_of(spec, true_shares(tmp_path, zipf)) > 0.3


def test_every_feature_of_a_table_counts_in_a_single_batch(tmp_path):
    def both(rows, count, rng):
        return np.r_[zipf(rows, count // 2, rng), uniform(rows, count // 2, rng)]

    model = numbered([LARGE[0]._replace(features=("f", "g"))])
    ids = both(100_000, 40_000, np.random.default_rng(0)).reshape(2, -1, 1).tolist()
    save_weights(model, tmp_path, samples=make_batch(dict(zip("fg", ids, strict=True))))
    assert error_of(describe(model, weights=tmp_path), true_shares(tmp_path, both)) < 0.04


def test_the_hottest_rows_are_found_among_more_than_can_be_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "MOST_ROWS", 2000)
    save_weights(numbered(), tmp_path, samples=traffic(LARGE, count=200))
    best = np.sort(np.diff(shares := true_shares(tmp_path, zipf), prepend=0))[::-1].cumsum()
    assert shares[500] > best[500] - 0.03
    assert describe(numbered(), weights=tmp_path).modules[0].state_bytes < 2000 * 22


def by_frequency(rows, count, rng):
    return (rng.zipf(1.2, count) - 1) % rows


@pytest.mark.parametrize(
    ("rows", "kind", "size"),
    [
        (100_000, uniform, 500),
        (1000, uniform, 500),
        (100_000, by_frequency, 500),
        (500, zipf, 500),
        (100_000, zipf, 1),
        (100_000, zipf, 0),
    ],
)
def test_a_table_that_gains_nothing_is_left_alone(tmp_path, rows, kind, size):
    model = float_collection(tables := [Table("t", rows, 4)])
    samples = traffic(tables, kind, size=size) if size else make_batch({"t": [[]]})
    save_weights(model, tmp_path / "plain")
    save_weights(model, tmp_path / "sampled", samples=samples)
    assert metadata_of(tmp_path / "sampled") == metadata_of(tmp_path / "plain")
    assert describe(model, samples, tmp_path / "sampled") == describe(model, samples)


def test_an_ordered_file_is_the_same_from_any_source(folder, tmp_path):
    save_ordered(tmp_path / "other", kind=drifted)
    torch.save(float_collection(TABLES).state_dict(), tmp_path / "trained.pt")
    for number, weights in enumerate([tmp_path / "other", tmp_path / "trained.pt"]):
        save_ordered(tmp_path / str(number), on_meta(), weights=weights)
        assert digest_of(tmp_path / str(number)) == digest_of(folder)
    save_ordered(tmp_path / "served", load(tmp_path / "other"))
    save_weights(load(folder), tmp_path / "kept")
    assert digest_of(tmp_path / "served") == digest_of(tmp_path / "kept") == digest_of(folder)
    assert len(list(folder.glob("weights/*"))) == 1


def test_uniform_samples_undo_an_order(folder, tmp_path):
    save_weights(on_meta(), folder, folder, traffic(kind=uniform))
    save_weights(collection(TABLES), tmp_path / "plain")
    assert digest_of(folder) == digest_of(tmp_path / "plain")


def test_saving_leaves_the_models_own_rows_alone(tmp_path, oracle):
    save_ordered(tmp_path, model := collection(TABLES))
    assert_serves(model, oracle)


def test_the_planner_keeps_the_hot_rows_in_fast_memory_and_counts_the_map(tmp_path):
    model = float_collection(tables := [Table("t", 100_000, 64)])
    save_weights(model, tmp_path, samples=traffic(tables, count=100), data_type="INT8")
    samples = list(batches(zipf, {"t": 100_000}, 100, 4, seed=1, bag=50))
    spec = describe(model, samples, weights=tmp_path)
    assert spec.modules[0].tables[0].data_type == "INT8"
    (places,) = (order[2] for order in json.loads(metadata_of(tmp_path)["orders"]))
    assert spec.modules[0].state_bytes == 8 * places
    groups = [
        {"name": "gpu", "compute_device": "cuda", "memory": "3MiB", "reserve": "0B"},
        {"name": "host", "compute_device": "cpu", "memory": "6MiB", "reserve": "0B"},
    ]
    plan = make_plan(Request(model=spec, topology={"device_groups": groups}, batch_size=512))
    first, *_ = sorted(plan.placements()["", "t"].shards, key=lambda x: x[1].offsets)
    assert first[0] == "gpu"
    assert plan.ranks[1].buffer_bytes > 8 * places
    served = shard(model, plan, weights=tmp_path, emulate=True)
    assert describe(served, samples).modules[0].tables == spec.modules[0].tables


def test_bad_samples_write_nothing(tmp_path):
    model, bad = numbered(), make_batch({"t": [[-1, 100_000]]})
    for samples, message in [
        (bad, "has id -1 in the samples"),
        (make_batch({"u": [[1]]}), "no sample has feature 't'"),
        (iter([]), "holds no KeyedJaggedTensor"),
    ]:
        with pytest.raises(ModelError, match=message):
            save_weights(model, tmp_path, samples=samples)
    assert not list(tmp_path.iterdir())
    save_weights(model, tmp_path, samples=[bad, *traffic(LARGE)], on_bad_id="zero")
    assert ordered_tables(tmp_path)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_damaged_map_is_named(folder, mmap):
    content = bytearray((file := weights_file(folder)).read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    content[start + json.loads(content[8:start])["order::rows"]["data_offsets"][0]] ^= 1
    file.write_bytes(content)
    with pytest.raises(WeightsError, match=r"the order of table 'rows' .* fails its checksum"):
        load(folder, mmap=mmap)


def test_a_map_that_points_outside_its_table_is_refused(tmp_path, monkeypatch):
    outside = RowOrder(IdMap.of(np.array([0]), np.array([ROWS]), np.uint32))
    monkeypatch.setattr(ModuleWeights, "order", lambda *_: outside)
    save_weights(collection(TABLES), tmp_path)
    with pytest.raises(WeightsError, match="points outside the table"):
        load(tmp_path)


def test_describe_marks_the_tables_that_have_an_order_and_no_others(tmp_path):
    save_weights(numbered(), tmp_path / "hot", samples=traffic(LARGE))
    save_weights(numbered(), tmp_path / "plain")
    spec = describe(numbered(), weights=tmp_path / "hot")
    assert spec.modules[0].tables[0].steps == ("order",)
    host = {"name": "host", "compute_device": "cpu", "memory": "1GiB"}
    plan = make_plan(Request(model=spec, topology={"device_groups": [host]}))
    model = shard(numbered(), plan, weights=tmp_path / "hot")
    assert describe(model, weights=tmp_path / "plain").modules[0].tables[0].steps == ()
