"""A model that is served from an ordered checkpoint answers by the model's own ids."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from shardplan import BatchError
from shardplan_torch import counters, save_weights, shard
from shardplan_torch._fused.row_order import RowOrder
from shardplan_torch._sources.source import WeightSource
from tests.support.builders import (
    MIXED_TOPOLOGY,
    TOPOLOGY,
    Table,
    collection,
    float_collection,
    make_batch,
    plan_for,
    random_batch,
    random_placements,
    random_tables,
    row_wise,
)
from tests.support.hot_rows import (
    PLACEMENTS,
    ROWS,
    TABLES,
    assert_serves,
    load,
    on_meta,
    ordered_tables,
    some_ids,
    traffic,
)
from tests.support.oracle import Oracle, tensors
from tests.support.plain_routing import plain_routing
from tests.support.remote_models import update

OPTIONS = {
    "direct": (TOPOLOGY, {}),
    "mapped": (TOPOLOGY, {"mmap": True}),
    "sharded": (TOPOLOGY, {"output": "sharded"}),
    "gpu": (MIXED_TOPOLOGY, {"emulate": True}),
    "plain": (MIXED_TOPOLOGY, {"emulate": True}),
}


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("path", OPTIONS)
def test_any_plan_runs_on_an_order(tmp_path, path, pooled):
    (topology, options), rng = OPTIONS[path], random.Random(f"{path} {pooled}")
    for number, on_bad_id in enumerate(["raise", "zero", "clamp"]):
        tables = [t._replace(rows=ROWS if t.rows > 3 else 3) for t in random_tables(rng, pooled)]
        # Each form of the loop takes seconds to compile, and the map comes before any type matters.
        tables = [table._replace(data_type="FP32") for table in tables]
        tables.insert(0, tables[0]._replace(name="hot", rows=ROWS, features=("own",)))
        source = collection(tables, pooled, need_indices=True)
        samples = traffic([table._replace(rows=ROWS) for table in tables], count=10)
        save_weights(source, tmp_path, samples=samples, on_bad_id="zero")
        assert ordered_tables(tmp_path).keys() == {t.name for t in tables if t.rows == ROWS}
        plan = plan_for(source, random_placements(rng, tables, topology), topology)
        oracle, given = Oracle(source, on_bad_id == "clamp"), options | {"on_bad_id": on_bad_id}
        with plain_routing() if path == "plain" else nullcontext():
            model = shard(source, plan, weights=tmp_path, **given)
        unordered = shard(source, plan, **given | {"mmap": False})
        batch = random_batch(tables, 300, number, dtype=[torch.int64, torch.int32][number % 2])
        if on_bad_id != "raise":
            batch.values()[::7], batch.values()[1::7] = -1, ROWS
        oracle.check(model(batch), batch)
        # Under the others, a bag's sum depends on which ranks add up which of its rows.
        expected = unordered(batch)
        if path in ("direct", "mapped") or not pooled:
            torch.testing.assert_close(tensors(model(batch)), tensors(expected), rtol=0, atol=0)
        assert (
            counters(model)["bad_ids"] / counters(model)["lookups"]
            == counters(unordered)["bad_ids"]
        )


def test_a_bad_id_is_named_as_it_was_given(folder):
    with pytest.raises(BatchError, match=f"feature 'whole' has id {ROWS}"):
        load(folder)(make_batch({table.name: [[3, ROWS]] for table in TABLES}))


class RowNumbers(WeightSource):
    """Each stored row holds its own number."""

    def __init__(self, order):
        self._order = order

    def check(self, module):
        pass

    def read(self, module_path, table, start, stop):
        return torch.arange(start, stop).float()[:, None].view(torch.uint8)

    def order(self, module_path, table, in_place=True):
        return self._order


@pytest.mark.parametrize("output", ["gathered", "sharded"])
def test_the_map_of_a_table_beyond_32_bits(output):
    """Such a table does not fit here, so a small one is given its kind of map."""
    hot = np.random.default_rng(0).permutation(5000)[:1000]
    order = RowOrder.hot_first(hot, 2**32)
    assert order.moved.entries.dtype == np.uint64
    source = float_collection([Table("t", 5000, 1)], pooled=False)
    plan = plan_for(source, {"t": row_wise(0, 1)})
    found = shard(source, plan, weights=RowNumbers(order), output=output)(
        make_batch({"t": [[*hot.tolist(), *sorted(set(range(5000)) - set(hot.tolist()))]]})
    )["t"]
    rows = (found.full() if output == "sharded" else found.values()).flatten().tolist()
    assert rows[:1000] == list(range(1000))
    assert sorted(rows) == list(range(5000))


def test_a_tail_on_disk_is_read_and_updated_by_ids(folder, oracle):
    host, far = TOPOLOGY["device_groups"]
    topology = {"device_groups": [host, far | {"storage": "disk"}]}
    model = shard(on_meta(), plan_for(on_meta(), PLACEMENTS, topology), weights=folder)
    update(model, oracle, "rows", some_ids(0))
    assert_serves(model, oracle)
