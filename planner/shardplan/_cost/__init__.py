"""The cost model: the time and the bytes of a shard on a rank, and a placement's latency."""

from shardplan._cost.arrays import Bools, Floats, Ints
from shardplan._cost.cache import cache_levels
from shardplan._cost.cost_model import COLUMNS, COPY, Call, CostModel, ShardArrays
from shardplan._cost.objective import GlobalShard, Split, Totals, add_up, price_splits

__all__ = [
    "COLUMNS",
    "COPY",
    "Bools",
    "Call",
    "CostModel",
    "Floats",
    "GlobalShard",
    "Ints",
    "ShardArrays",
    "Split",
    "Totals",
    "add_up",
    "cache_levels",
    "price_splits",
]
