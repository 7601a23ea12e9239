"""Updates, publishing, workers, exports and reloads take the model's own ids, in any order."""

import gc
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.traffic import zipf
from shardplan import BatchError, ModelError, WeightsError
from shardplan_api._cli import main
from shardplan_torch import (
    counters,
    describe,
    load_exported,
    publish_rows,
    reload,
    save_weights,
    shard,
    update_rows,
)
from shardplan_torch._store.upkeep import compact
from tests.support.builders import (
    MIXED_TOPOLOGY,
    collection,
    column_wise,
    data_parallel,
    digest_of,
    float_collection,
    make_batch,
    plan_for,
    row_wise,
    table_wise,
)
from tests.support.cluster import Cluster, farm, topology
from tests.support.hot_rows import (
    PLACEMENTS,
    ROWS,
    TABLES,
    assert_serves,
    drifted,
    load,
    on_meta,
    ordered_tables,
    save_ordered,
    some_ids,
    traffic,
)
from tests.support.oracle import Oracle, assert_identical
from tests.support.processes import wait_for
from tests.support.publishing import every_row, mappings_of, publish, reaches
from tests.support.remote_models import busy, update
from tests.support.step_models import RAW_IDS, managed, mc_modules, mch

HOTTEST = int(np.bincount(zipf(ROWS, 1000, np.random.default_rng(0))).argmax())
OTHER = PLACEMENTS | {"whole": row_wise(1, 0), "rows": row_wise(0, 1, sizes=[20, 1980])}
REMOTE = {
    "whole": table_wise(*farm(0)),
    "rows": row_wise(0, *farm(1, 0), sizes=[20, 180, 1800]),
    "columns": column_wise(*farm(0, 1)),
    "copies": data_parallel(*farm(0, 1)),
}


def publish_to_all(folder, oracle, seed=0):
    return max(publish(folder, oracle, table.name, some_ids(seed), seed) for table in TABLES)


@pytest.mark.parametrize("mmap", [False, True])
def test_updated_rows_are_served_saved_and_kept_by_a_reload(folder, oracle, tmp_path, mmap):
    model = load(folder, mmap=mmap)
    assert bool(mappings_of(folder)) == mmap
    for table in TABLES:
        update(model, oracle, table.name, some_ids(0))
    assert_serves(model, oracle)
    assert (
        model.read_rows("rows", 0, ROWS).view(torch.float32).equal(oracle.weights["rows"].float())
    )
    reload(model, plan_for(on_meta(), OTHER))
    assert_serves(model, oracle)
    save_weights(model, tmp_path / "again")
    assert len(ordered_tables(tmp_path / "again")) == len(TABLES)
    assert_serves(load(tmp_path / "again"), oracle)


@pytest.mark.parametrize("mmap", [False, True])
def test_published_rows_are_followed_loaded_compacted_and_converted(folder, oracle, tmp_path, mmap):
    model = load(folder, follow=True, mmap=mmap)
    reaches(model, publish_to_all(folder, oracle))
    for each in (model, load(folder, mmap=mmap)):
        assert_serves(each, oracle)
    del each
    curves = describe(on_meta(), weights=folder)
    with busy(partial(assert_serves, model, oracle)):
        assert not compact(folder).is_held_back
    reaches(model, publish_to_all(folder, oracle, 1))
    reload(model, plan_for(on_meta(), OTHER))
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(folder), str(tmp_path / "copy"), "--data-type", "FP32"])
    for each in (model, load(folder), load(tmp_path / "copy")):
        assert_serves(each, oracle)
    assert describe(on_meta(), weights=tmp_path / "copy") == curves


def test_a_float_checkpoint_is_quantized_in_its_order(folder):
    source = collection([table._replace(data_type="INT4") for table in TABLES])
    plan = plan_for(on_meta(), OTHER | {"columns": table_wise(0)}, data_type="INT4")
    assert_identical(
        shard(on_meta(), plan, weights=folder)(every_row(TABLES)), source(every_row(TABLES))
    )


def test_errors_name_a_row_by_its_id(tmp_path):
    source = float_collection(TABLES)
    source.embedding_bags["whole"].weight.data[HOTTEST, 0] = 50_000
    save_ordered(tmp_path, source)
    placements = dict.fromkeys(PLACEMENTS, table_wise(("gpu", 0)))
    plan = plan_for(source, placements, MIXED_TOPOLOGY, data_type="INT8")
    with pytest.raises(WeightsError, match=f"row {HOTTEST} of table 'whole'"):
        shard(on_meta(), plan, weights=tmp_path, emulate=True)
    publish_rows(tmp_path, "whole", [HOTTEST], torch.zeros(1, 16))
    model, values = shard(on_meta(), plan, weights=tmp_path, emulate=True), torch.zeros(2, 16)
    values[1, 0] = 50_000
    with pytest.raises(BatchError, match=f"id {HOTTEST} of table 'whole'"):
        update_rows(model, "whole", [0, HOTTEST], values)
    publish_rows(tmp_path, "whole", [HOTTEST], torch.full((1, 16), 1e9))
    with pytest.raises(WeightsError, match=f"row {HOTTEST} of table 'whole'"):
        shard(on_meta(), plan, weights=tmp_path, emulate=True)


def test_a_padding_row_is_known_by_its_id(tmp_path, caplog):
    def padded(row):
        source = float_collection(TABLES)
        source.embedding_bags["rows"].padding_idx = row
        source.embedding_bags["rows"].weight.data[HOTTEST] = 0
        return source

    save_ordered(tmp_path, padded(HOTTEST))
    plan = plan_for(on_meta(), PLACEMENTS)
    with pytest.raises(ModelError, match="padding_idx=0"):
        shard(padded(0), plan, weights=tmp_path)
    model = shard(padded(HOTTEST), plan, weights=tmp_path, follow=True)
    reaches(model, publish_rows(tmp_path, "rows", [0], torch.ones(1, 16)))
    publish_rows(tmp_path, "rows", [HOTTEST], torch.ones(1, 16))
    wait_for(lambda: f"id {HOTTEST} is the padding_idx" in caplog.text)


def test_tied_tables_with_different_orders_are_updated_together(tmp_path):
    source = float_collection(TABLES[:2])
    source.embedding_bags["rows"].weight = source.embedding_bags["whole"].weight
    save_weights(source, tmp_path, samples=traffic(TABLES[:1]) + traffic(TABLES[1:2], drifted))
    model = shard(source, plan_for(source, PLACEMENTS), weights=tmp_path)
    update_rows(model, "whole", ids := some_ids(0), values := torch.rand(len(ids), 16))
    found = model(every_row(TABLES))
    assert found["rows"].equal(found["whole"])
    assert found["rows"][ids].equal(values)


def test_an_export_is_checked_by_ids_and_so_loads_in_any_order(folder, oracle, tmp_path):
    batch, plan = every_row(TABLES), plan_for(on_meta(), PLACEMENTS)
    torch.export.save(torch.export.export(load(folder), (batch,)), program := tmp_path / "m.pt2")
    save_weights(collection(TABLES), tmp_path / "plain")
    save_ordered(tmp_path / "other", kind=drifted)
    for weights in (folder, tmp_path / "plain", tmp_path / "other"):
        oracle.check(load_exported(program, plan, weights)(batch), batch)
    publish(folder, oracle, "rows", [HOTTEST])
    with pytest.raises(WeightsError, match=r"table 'rows' .* has other rows"):
        load_exported(program, plan, folder)


def publishing_meanwhile(step):
    """Samples that run `step` once the checkpoint to be ordered has been opened."""
    step()
    yield from traffic(kind=drifted)


@pytest.mark.parametrize("compacts", [False, True])
def test_ordering_a_folder_anew_keeps_what_is_published_meanwhile(folder, oracle, compacts):
    def step():
        for seed in range(1, 4):
            publish_to_all(folder, oracle, seed)
            if compacts and seed == 2:
                compact(folder)

    publish_to_all(folder, oracle)
    model, before = load(folder, follow=True), digest_of(folder)
    save_weights(on_meta(), folder, folder, publishing_meanwhile(step))
    assert digest_of(folder) != before
    assert_serves(load(folder), oracle)
    reaches(model, 16)
    with busy(partial(assert_serves, model, oracle), threads=2):
        reload(model, weights=folder)
    reaches(model, publish_to_all(folder, oracle, 4))
    assert_serves(model, oracle)


def test_ordering_anew_loses_nothing_of_a_publisher_that_never_stops(folder):
    acknowledged = []

    def step():
        publish_rows(folder, "rows", [len(acknowledged) % ROWS], torch.full((1, 16), 7.0))
        acknowledged.append(len(acknowledged) % ROWS)

    with busy(step):
        for kind in (drifted, zipf, drifted):
            save_ordered(folder, on_meta(), kind, weights=folder)
    assert load(folder)(every_row(TABLES))["rows"][acknowledged].eq(7).all()


def test_a_following_model_that_is_saved_to_its_folder_loses_nothing(folder, oracle):
    model = load(folder, follow=True)
    save_weights(
        model, folder, samples=publishing_meanwhile(partial(publish_to_all, folder, oracle))
    )
    assert_serves(load(folder), oracle)


def test_ordering_anew_never_replaces_a_newer_checkpoint(folder):
    step = partial(save_weights, collection(TABLES, seed=1), folder)
    with pytest.raises(WeightsError, match=r"left as it was.* another checkpoint was saved there"):
        save_weights(on_meta(), folder, folder, publishing_meanwhile(step))
    assert_serves(load(folder), Oracle(collection(TABLES, seed=1)))


def test_the_maps_of_mapped_models_are_the_files_own_pages(folder):
    mapped, copied = (load(folder, mmap=mmap).engine.rows.orders["rows"] for mmap in (True, False))
    spans = [[int(x, 16) for x in each.addr.split("-")] for each in mappings_of(folder, False)]
    inside = [any(a <= x.moved.entries.ctypes.data < b for a, b in spans) for x in (mapped, copied)]
    assert inside == [True, False]
    del mapped
    gc.collect()
    assert not mappings_of(folder)


@pytest.fixture
def cluster(folder):
    with Cluster(folder.parent, on_meta, plan_for(on_meta(), REMOTE, topology(2))) as made:
        yield made


def test_shared_workers_follow_and_move_to_a_new_order(cluster, folder, oracle):
    publish_to_all(folder, oracle)
    model = cluster.connect([cluster.listen(0), cluster.listen(1, "--mmap")])
    reaches(model, publish_to_all(folder, oracle, 1))
    assert_serves(model, oracle)
    with busy(partial(assert_serves, model, oracle)):
        save_ordered(folder, on_meta(), drifted, weights=folder)
        reload(model, weights=folder)
    reaches(model, publish_to_all(folder, oracle, 2))
    assert_serves(model, oracle)
    assert counters(model)["errors"] == 0


def test_rows_are_read_and_saved_from_workers_by_their_ids(cluster, folder, oracle, tmp_path):
    model = cluster.start_all().shard()
    assert (
        model.read_rows("rows", 0, 99)
        .view(torch.float32)
        .equal(oracle.weights["rows"][:99].float())
    )
    save_ordered(tmp_path / "again", model, drifted)
    assert_serves(load(tmp_path / "again"), oracle)


def test_raw_ids_are_counted_as_the_rows_that_the_weights_give_them(tmp_path):
    def build():
        inner = float_collection(TABLES[:1])
        remaps = mc_modules.ManagedCollisionCollection(
            {"whole": mch(0, ROWS)}, inner.embedding_bag_configs()
        )
        return managed.ManagedCollisionEmbeddingBagCollection(inner, remaps).eval()

    source, batch = build(), make_batch({"whole": [[id_] for id_ in RAW_IDS]})
    with torch.device("meta"):
        empty = build()
    save_weights(empty, tmp_path, source.state_dict(), [batch] * 50)
    (table,) = describe(empty, [batch] * 50, tmp_path).modules[0].tables
    assert np.interp(61, *zip(*table.access_cdf, strict=True)) > 0.95
    model = shard(empty, plan_for(empty, PLACEMENTS), weights=tmp_path)
    assert model(batch)[0].values().equal(source(batch)[0].values())
