"""What the tests of published rows share."""

import random

import psutil
import torch

from shardplan_torch import counters, publish_rows, save_weights, update_rows
from shardplan_torch._store.compact import compact
from tests.support.builders import make_batch, random_batch
from tests.support.oracle import assert_identical, tensors
from tests.support.remote_models import TABLES
from tests.support.server import wait_for


def changes_in(folder):
    return sorted(folder.glob("changes-*/0*"))


def every_row(tables):
    """A batch whose sample `n` reads row `n` of each table. They have equally many."""
    return make_batch({table.name: [[row] for row in range(table.rows)] for table in tables})


def rows_of(model, tables, name):
    return model(every_row(tables))[name]


def publish_for_ever(folder, table, dim, report):
    """Sets rows 0 to 99 to ever higher values, and reports each. It compacts now and then."""
    value = publish_rows(folder, table, [], [])
    while True:
        value += 1
        publish_rows(folder, table, range(100), torch.full((100, dim), float(value)))
        report.send(value)
        if value % 3 == 0:
            compact(folder)


def publish(folder, oracle, table, ids, seed=0):
    """New FP32 rows, of which the oracle is told."""
    values = torch.rand(len(ids), 16, generator=torch.Generator().manual_seed(seed))
    oracle.weights[table][ids] = values.double()
    return publish_rows(folder, table, ids, values)


def reaches(model, version):
    wait_for(lambda: counters(model)["version"] == version)


def mappings_of(folder, grouped=True):
    return [x for x in psutil.Process().memory_maps(grouped) if x.path.startswith(str(folder))]


def whole_and_rising(model, last):
    """For tables in which each change sets all rows to one value, higher than the last."""
    for name, rows in tensors(model(every_row(TABLES))).items():
        assert last.get(name, 0) <= rows.min() == rows.max(), name
        last[name] = rows.max()


def fill(folder, value):
    name = TABLES[value % 4].name
    return publish_rows(folder, name, range(100), torch.full((100, 16), float(value)))


def assert_alike_after_updates(models, tables, folder, seed):
    """Two models from one folder answer and save the same, and leave its file as it was."""
    rng, before = random.Random(seed), (folder / "weights.safetensors").read_bytes()
    for table in tables:
        ids, values = rng.choices(range(table.rows), k=9), torch.rand(9, table.dim)
        for model in models:
            update_rows(model, table.name, ids, values)
    batch = random_batch(tables, 50, seed)
    batch.values()[::7] = -1
    assert_identical(*(model(batch) for model in models))
    for model, name in zip(models, "ab", strict=True):
        save_weights(model, folder / name)
    assert len({(folder / name / "weights.safetensors").read_bytes() for name in "ab"}) == 1
    assert (folder / "weights.safetensors").read_bytes() == before
