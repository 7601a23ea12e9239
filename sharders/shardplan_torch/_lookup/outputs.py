"""A module's outputs: one for each feature of each table, in the unsharded module's order."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from shardplan._schema import Module, Table
from shardplan_torch._layout import KernelLayout, Stack, StoredShard


class Output(NamedTuple):
    """One feature of one table, and its key in the module's answer."""

    key: str
    table: Table
    feature: str


class Outputs:
    """All of a module's outputs. Elsewhere an output is known by its index in `all`."""

    def __init__(self, module: Module, table_order: Iterable[str]) -> None:
        tables = {table.name: table for table in module.tables}
        uses = Counter(feature for table in module.tables for feature in table.feature_names)
        self.module = module
        self.all: list[Output] = []
        self._by_table: dict[str, range] = {}
        for name in table_order:
            first = len(self.all)
            for feature in tables[name].feature_names:
                key = feature if uses[feature] == 1 else f"{feature}@{name}"
                self.all.append(Output(key, tables[name], feature))
            self._by_table[name] = range(first, len(self.all))
        self.keys = [output.key for output in self.all]
        self.widths = [output.table.embedding_dim for output in self.all]
        self.first_columns = [0, *accumulate(self.widths)]

    def of_table(self, table: Table) -> range:
        return self._by_table[table.name]

    def of_stack(self, stack: Stack) -> list[tuple[int, StoredShard]]:
        """The outputs that a stack serves, in the order of its part of a job and of the answer."""
        shards = stack.shards[:1] if self.module.pooled else stack.shards
        return [(output, stored) for stored in shards for output in self.of_table(stored.table)]

    def unaveraged(self, kernel: KernelLayout) -> list[bool]:
        """For each output, whether the module's kernels give a sum where a mean is wanted."""
        summed = self.module.pooled and not kernel.averages
        return [summed and output.table.pooling == "MEAN" for output in self.all]
