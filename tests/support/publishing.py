"""What the tests of published rows share."""

import psutil
import torch

from shardplan_torch import counters, publish_rows
from shardplan_torch._weights.compact import compact
from tests.support.builders import make_batch
from tests.support.oracle import tensors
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
