"""A module's outputs: one for each feature of each table, in the unsharded module's order."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from shardplan._schema import Module, Table
from shardplan_torch._layout import KernelLayout, StoredShard


class FeatureOutput(NamedTuple):
    """One feature of one table, and its key in the module's answer."""

    key: str
    table: Table
    feature: str


class Piece(NamedTuple):
    """The part of one output that one stack gives: some columns, and perhaps only some rows."""

    output: int
    first_column: int
    columns: int
    by_rows: bool
    stack: int  # in its kernel
    shards: list[StoredShard]


class Outputs:
    """All of a module's outputs. Elsewhere an output is known by its index in `all`."""

    def __init__(self, module: Module, table_order: Iterable[str]) -> None:
        tables = {table.name: table for table in module.tables}
        uses = Counter(feature for table in module.tables for feature in table.feature_names)
        self.module, self.table_order = module, list(table_order)
        self.all: list[FeatureOutput] = []
        self._by_table: dict[str, range] = {}
        for name in self.table_order:
            first = len(self.all)
            for feature in tables[name].feature_names:
                key = feature if uses[feature] == 1 else f"{feature}@{name}"
                self.all.append(FeatureOutput(key, tables[name], feature))
            self._by_table[name] = range(first, len(self.all))
        self.keys = [output.key for output in self.all]
        self.widths = [output.table.embedding_dim for output in self.all]
        self.first_columns = [0, *accumulate(self.widths)]

    def pieces(self, kernel: KernelLayout) -> list[Piece]:
        """A kernel's pieces, in the order of its job and of its answer."""
        pieces = []
        for index, stack in enumerate(kernel.stacks):
            held = defaultdict(list)
            for stored in stack.shards:
                held[stored.table.name, stored.shard.offsets[1]].append(stored)
            pieces += [
                Piece(output, first_column, stack.columns, stack.by_rows, index, shards)
                for (table, first_column), shards in held.items()
                for output in self._by_table[table]
            ]
        return pieces

    def is_unaveraged(self, output: int, kernel: KernelLayout) -> bool:
        """Whether the kernel gives a sum where this output wants a mean."""
        summed = self.module.pooled and not kernel.averages
        return summed and self.all[output].table.pooling == "MEAN"
