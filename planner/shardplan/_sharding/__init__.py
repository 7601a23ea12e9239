"""The sharding types. Each has one module here, with all that the planner knows of it."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from shardplan._cost import Floats, Split
from shardplan._schema import Layout, ShardingType
from shardplan._sharding.base import Cutting, Permits, Sharding
from shardplan._sharding.column_wise import ColumnWise
from shardplan._sharding.data_parallel import DataParallel
from shardplan._sharding.permits import read_permits, rule_fault
from shardplan._sharding.row_wise import RowWise
from shardplan._sharding.table_wise import TableWise
from shardplan._space.rounding_cuts import rounding_divisors
from shardplan._space.space import Space

# The types that give a table several shards, in the order that the search tries them.
_CUTTINGS: Sequence[type[Cutting]] = (ColumnWise, RowWise, DataParallel)
_ALL: Sequence[type[Sharding]] = (TableWise, *_CUTTINGS)
#: Each type's class, in the order that a plan lists them.
SHARDINGS = {
    sharding_type: cls
    for sharding_type in ShardingType
    for cls in _ALL
    if cls.sharding_type is sharding_type
}


def output_layout(split: Split) -> Layout:
    """How a table's output lies over its shards."""
    return SHARDINGS[split.sharding_type].layout if len(split.shards) > 1 else TableWise.layout


class Shardings:
    """Every sharding type, set up for one search. `permits` may narrow what the request permits."""

    def __init__(self, space: Space, permits: Permits | None = None) -> None:
        self.space = space
        self.permits = permits or read_permits(space, SHARDINGS.values())
        every = [cutting(space, self.permits) for cutting in _CUTTINGS]
        #: The types with several shards that some unit may have.
        self.cuttings = [cutting for cutting in every if cutting.allowed.any()]
        #: [unit]: whether it may have several shards.
        self.cuttable = np.any([cutting.allowed.any(axis=1) for cutting in every], axis=0)
        self.whole = TableWise(space, self.permits, self.cuttable)
        self.all: list[Sharding] = [self.whole, *self.cuttings]
        self.by_type = {sharding.sharding_type: sharding for sharding in (self.whole, *every)}

    def or_whole(self) -> "Shardings | None":
        """These sharding types, with one shard allowed of any permitted type. None if that adds
        nothing."""
        anywhere = np.any(list(self.permits.values()), axis=0)
        if (anywhere == self.permits[ShardingType.TABLE_WISE]).all():
            return None
        return Shardings(self.space, {**self.permits, ShardingType.TABLE_WISE: anywhere})

    def only(self, cuttings: Sequence[Cutting]) -> Self:
        """These sharding types, for a search that cuts tables in only these ways."""
        narrower = copy(self)
        narrower.cuttings, narrower.all = list(cuttings), [self.whole, *cuttings]
        return narrower

    @cached_property
    def rounding_divisors(self) -> Floats:
        """[cut, class]: the divisors of the bound's rounding cuts."""
        smallest = self.whole.bytes.astype(np.float64)
        for cutting in self.cuttings:
            if cutting.granule_bytes is not None:
                smallest = np.where(cutting.allowed, cutting.granule_bytes, smallest)
        weight = np.where(self.space.reaches, self.whole.time_us.max(axis=1, keepdims=True), 0)
        return rounding_divisors(self.space, smallest, weight)

    def obstacle(self, table: int, sharding_type: ShardingType, group: int) -> str | None:
        """Why a table cannot have this type in this group, however much memory there is."""
        space, sharding = self.space, self.by_type[sharding_type]
        rule, devices = space.rules[table], space.cost.ranks.groups[group]
        if fault := rule_fault(rule, sharding_type, devices.name):
            return fault
        if space.stock and (fault := sharding.stock_fault(*space.cost.tables[table], devices)):
            return fault
        met = (obstacle for obstacle in sharding.obstacles if obstacle.applies[table, group])
        return next((obstacle.reason(table, group) for obstacle in met), None)
