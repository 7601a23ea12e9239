"""`counters(model)` and `metrics(model)`."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from shardplan import BatchError
from shardplan_torch import counters, metrics, one_version, reload, shard
from tests.support.builders import Table, collection, column_wise, make_batch, plan_for, row_wise
from tests.support.publishing import publish, reaches
from tests.support.remote_models import load

ODD = 'b "x"\\'
TABLES = [Table("a", 10, features=("f", "g")), Table(ODD, 100, features=("f",))]
BATCH = make_batch({"f": [[1, 50], [100]], "g": [[-1], []], "unused": [[1, 2, 3], [4]]})


def model_of(**options):
    source = collection(TABLES)
    return shard(source, plan_for(source, {"a": column_wise(0, 1), ODD: row_wise(1, 2)}), **options)


def scraped(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


@pytest.mark.parametrize("output", ["gathered", "sharded"])
def test_each_model_counts_its_own_lookups_ids_and_errors(output):
    model, other = model_of(on_bad_id="zero", output=output), model_of()
    (registry := CollectorRegistry(auto_describe=True)).register(metrics(model))
    for _ in range(3):
        model(BATCH)
        reload(model)
    with pytest.raises(BatchError):
        other(BATCH)
    shown = ("lookups", "ids", "bad_ids", "errors")
    assert [counters(model)[name] for name in shown] == [3, 21, 12, 0]
    assert [counters(other)[name] for name in shown] == [0, 0, 0, 1]
    samples = scraped(registry)
    assert [samples["shardplan_bad_ids_total", "", name] for name in ("a", ODD)] == [9, 3]
    assert samples["shardplan_lookups_total",] == samples["shardplan_lookup_seconds_count",] == 3
    assert 0 < samples["shardplan_lookup_seconds_sum",] < 60
    del model
    assert not scraped(registry)


def test_no_count_is_lost_between_threads():
    model, interval = model_of(on_bad_id="clamp"), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(model, [BATCH] * 2000))
    finally:
        sys.setswitchinterval(interval)
    assert [counters(model)[name] for name in ("lookups", "ids", "bad_ids")] == [2000, 14000, 8000]


def test_the_version_and_its_lag(folder, oracle):
    following, still = load(folder, follow=True), load(folder)
    reaches(following, publish(folder, oracle, "rows", [1]))
    for model, expected in ((following, [1, 0]), (still, [0, 1])):
        (registry := CollectorRegistry()).register(metrics(model))
        assert [
            scraped(registry)[f"shardplan_{x}",] for x in ("version", "version_lag")
        ] == expected


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = collection(TABLES)

    def forward(self, batch):
        time.sleep(0.02)
        return self.sparse(batch).values()


def watched_ranker():
    source = Ranker()
    model = shard(
        source, plan_for(source, {"a": row_wise(0, 1), ODD: row_wise(1, 2)}), on_bad_id="zero"
    )
    (registry := CollectorRegistry()).register(metrics(model))
    return model, registry


def test_a_calls_time_has_the_models_other_work_beside_its_lookups():
    model, registry = watched_ranker()
    model(BATCH)
    samples = scraped(registry)
    assert samples["shardplan_call_seconds_count",] == 1
    assert samples["shardplan_call_seconds_sum",] >= samples["shardplan_lookup_seconds_sum",] + 0.02


def test_a_block_of_one_version_counts_as_one_call():
    model, registry = watched_ranker()
    with one_version(model), one_version(model):
        model(BATCH)
        model(BATCH)
    samples = scraped(registry)
    assert samples["shardplan_call_seconds_count",] == 1
    assert samples["shardplan_call_seconds_sum",] >= 0.04
