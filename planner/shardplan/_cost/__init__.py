"""The cost model: the time and the bytes of a shard on a rank, and a placement's latency."""

from shardplan._cost.arrays import Bools, Floats, Ints, distinct
from shardplan._cost.cache import cache_levels, page_misses
from shardplan._cost.cost_model import Call, CostModel
from shardplan._cost.objective import (
    Option,
    RunningCost,
    Totals,
    add_up,
    call_outputs,
    price_splits,
)
from shardplan._cost.splits import GONE, GlobalShard, Split, read_split
from shardplan._cost.terms import COLUMNS, COPY
from shardplan._cost.throughput import CONTENTION, occupancy, throughput

__all__ = [
    "COLUMNS",
    "CONTENTION",
    "COPY",
    "GONE",
    "Bools",
    "Call",
    "CostModel",
    "Floats",
    "GlobalShard",
    "Ints",
    "Option",
    "RunningCost",
    "Split",
    "Totals",
    "add_up",
    "cache_levels",
    "call_outputs",
    "distinct",
    "occupancy",
    "page_misses",
    "price_splits",
    "read_split",
    "throughput",
]
