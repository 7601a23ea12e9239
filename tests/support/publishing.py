"""What the tests of published rows share."""

import torch

from shardplan_torch import publish_rows
from shardplan_torch._weights.compact import compact
from tests.support.builders import make_batch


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
