"""Each device group's share of the ids: in `metrics`, and in what `bench` draws."""

import re

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from benchmarks.traffic import zipf
from shardplan_torch import metrics, reload, shard
from shardplan_torch._bench.traffic import draw_batches
from shardplan_torch._serving import snapshot
from tests.support import ROOT
from tests.support.builders import (
    Table,
    collection,
    column_wise,
    data_parallel,
    make_batch,
    plan_for,
    row_wise,
    table_wise,
)
from tests.support.hot_rows import ROWS, TABLES, drifted, load, on_meta, save_ordered, traffic

HEAD_AND_TAIL = {table.name: row_wise(0, ("far", 0), sizes=[100, ROWS - 100]) for table in TABLES}


def shares(model, name="shardplan_group_id_share"):
    (registry := CollectorRegistry()).register(metrics(model))
    return [registry.get_sample_value(name, {"device_group": group}) for group in ("host", "far")]


def planned(model):
    return shares(model, "shardplan_group_id_share_planned")


def served(folder):
    plan = plan_for(on_meta(), HEAD_AND_TAIL, samples=traffic(), weights=folder)
    return shard(on_meta(), plan, weights=folder)


@pytest.mark.parametrize("size", [1, 5000])
def test_the_shares_show_drift_and_its_cure(folder, size):
    def serve(kind):
        for seed in range(10 if size == 1 else 1):
            for batch in traffic(kind=kind, count=32 if size == 1 else 4, seed=1 + seed, size=size):
                model(batch)
            found = shares(model)
        return found

    model = served(folder)
    assert shares(model) == [None, None]
    assert planned(model)[0] > 0.6
    assert serve(zipf) == pytest.approx(planned(model), abs=0.05)
    reload(model)
    assert serve(drifted)[0] < 0.2
    save_ordered(folder, on_meta(), drifted, weights=folder)
    reload(model, weights=folder)
    assert serve(drifted) == pytest.approx(planned(model), abs=0.05)


def test_an_id_counts_for_each_table_that_reads_it_and_a_bad_one_for_none():
    placements = {
        "a": row_wise(0, ("far", 0), sizes=[10, 90]),
        "b": table_wise(("far", 1)),
        "c": column_wise(0, 1),
        "d": data_parallel(0, 1, 2),
    }
    source = collection([Table(name, features=("f", "g")[: 1 + (name == "a")]) for name in "abcd"])
    model = shard(source, plan_for(source, placements), on_bad_id="zero")
    batch = make_batch({"unused": [[1, 2], [3]], "g": [[9, 10], [-1]], "f": [[], [0, 100]]})
    model(batch)
    batch.values().fill_(50)
    assert shares(model) == pytest.approx([4 / 6, 2 / 6])
    assert planned(model) == pytest.approx([2.2 / 5, 2.8 / 5])


def test_large_and_small_batches_count_by_their_ids():
    source = collection([Table("a")])
    model = shard(source, plan_for(source, {"a": row_wise(0, ("far", 0))}))
    model(make_batch({"a": [[0] * 9000]}))
    model(make_batch({"a": [[99] * 1000]}))
    assert shares(model) == pytest.approx([0.9, 0.1])


def test_bench_draws_the_ids_of_hot_rows(folder):
    model = served(folder)
    for batch in draw_batches(
        model.spec, 250, 8, np.random.default_rng(0), model.engine.rows.orders
    ):
        model(batch)
    assert shares(model) == pytest.approx(planned(model), abs=0.03)


def test_large_maps_that_the_plan_does_not_count_are_worth_a_warning(folder, monkeypatch, recwarn):
    monkeypatch.setattr(snapshot, "_UNCOUNTED_BYTES", 1000)
    served(folder)
    assert not [warning for warning in recwarn if "hot rows" in str(warning.message)]
    with pytest.warns(RuntimeWarning, match="hot rows of module '' first, with maps of"):
        load(folder)


def test_the_example_of_the_docs_does_what_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/disk.md").read_text(), re.S)
    exec("\n".join(blocks), names := {})
    names["model"](next(names["traffic"](1, salt=2)))
    found = (x for metric in metrics(names["model"]).collect() for x in metric.samples)
    on_disk = [x.value for x in found if x.labels.get("device_group") == "nvme"]
    assert on_disk == pytest.approx([0.25, 0.25], abs=0.06)
    (group, head), _ = sorted(
        names["plan"].placements()["", "item"].shards, key=lambda x: x[1].offsets
    )
    assert (group, head.sizes[0]) == ("ram", pytest.approx(50_000, rel=0.3))


def test_lookups_are_sampled_however_seldom_it_is_scraped():
    source = collection([Table("a")])
    model = shard(source, plan_for(source, {"a": row_wise(0, ("far", 0))}))
    first, later = make_batch({"a": [[0]]}), make_batch({"a": [[99]]})
    for batch in [first] * 32 + [later] * 31 * 256:
        model(batch)
    assert shares(model) == pytest.approx([32 / 63, 31 / 63])
