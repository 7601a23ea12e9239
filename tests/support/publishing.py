"""What the tests of published rows share."""

import random
import subprocess
from contextlib import contextmanager

import psutil
import pytest
import torch

from shardplan_torch import counters, publish_rows, save_weights, update_rows
from shardplan_torch._store.upkeep import compact
from tests.support.builders import digest_of, make_batch, random_batch
from tests.support.oracle import assert_identical, tensors
from tests.support.processes import wait_for
from tests.support.remote_models import TABLES


def changes_in(folder):
    """The entries of the log that have rows."""
    entries = sorted(path for path in folder.glob("log/*/*") if path.name.isdecimal())
    return [path for path in entries if b'"parts":[]' not in path.read_bytes()]


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def weights_files(folder):
    return sorted(folder.glob("weights/*"))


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
    rng, before = random.Random(seed), digest_of(folder)
    for table in tables:
        ids, values = rng.choices(range(table.rows), k=9), torch.rand(9, table.dim)
        for model in models:
            update_rows(model, table.name, ids, values)
    batch = random_batch(tables, 50, seed)
    batch.values()[::7] = -1
    assert_identical(*(model(batch) for model in models))
    for model, name in zip(models, "ab", strict=True):
        save_weights(model, folder / name)
    assert digest_of(folder / "a") == digest_of(folder / "b")
    assert digest_of(folder) == before


@contextmanager
def read_only(folder, at):
    """The folder, mounted again so that not even root can write to it."""
    at.mkdir()
    if subprocess.run(["mount", "--bind", "-o", "ro", folder, at], capture_output=True).returncode:
        pytest.skip("it cannot mount")
    try:
        yield at
    finally:
        subprocess.run(["umount", "--lazy", at], check=True)
