"""The sharding types. Each has one module here, with all that the planner knows of it."""

from functools import cached_property

import numpy as np

from shardplan._cost import Floats
from shardplan._schema import ShardingType
from shardplan._sharding.base import Cutting, Sharding
from shardplan._sharding.column_wise import ColumnWise
from shardplan._sharding.data_parallel import DataParallel
from shardplan._sharding.row_wise import RowWise
from shardplan._sharding.table_wise import TableWise
from shardplan._space.rounding_cuts import lump_sizes
from shardplan._space.space import Space

SHARDINGS: dict[ShardingType, type[Sharding]] = {
    sharding.kind: sharding for sharding in (TableWise, RowWise, ColumnWise, DataParallel)
}


class Shardings:
    """Every type, set up for one search."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.rows = RowWise(space)
        columns = ColumnWise(space)
        every: list[Cutting] = [columns, self.rows, DataParallel(space)]
        self.cuttings = [cutting for cutting in every if cutting.allowed.any()]
        #: [unit]
        self.cuttable = np.any([cutting.allowed.any(axis=1) for cutting in every], axis=0)
        self.whole = TableWise(space, self.cuttable)
        self.all: list[Sharding] = [self.whole, *self.cuttings]
        self._columns = columns

    @cached_property
    def lump_sizes(self) -> Floats:
        smallest = np.where(self._columns.allowed, self._columns.lump_bytes, self.whole.bytes)
        weight = self.whole.time_us.max(axis=1, keepdims=True) * self.space.reaches
        return lump_sizes(self.space, smallest, weight)
