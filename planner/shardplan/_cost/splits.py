"""A table's shards as the planner works on them, and how a plan's shards are read as those."""

from typing import NamedTuple

from shardplan._cost.ranks import Ranks
from shardplan._schema import ShardingType, TablePlacement

#: The rank of a shard of an earlier plan, where the topology no longer has that rank.
GONE = -1


class GlobalShard(NamedTuple):
    """A rectangle of a table on one rank. The rank is global: it counts through all groups."""

    rank: int
    row: int
    rows: int
    column: int
    columns: int


class Split(NamedTuple):
    """One table's sharding type, with its shards in order of their offsets."""

    sharding_type: ShardingType
    shards: tuple[GlobalShard, ...]

    @property
    def copies(self) -> int:
        """How many shards share the batch. Shards do so where they are the same rectangle."""
        first, last = self.shards[0], self.shards[-1]
        return len(self.shards) if (first.row, first.column) == (last.row, last.column) else 1


def read_split(ranks: Ranks, placement: TablePlacement) -> Split:
    """One table of a plan, as a split."""
    shards = []
    for group, shard in placement.shards:
        (row, column), (rows, columns) = shard.offsets, shard.sizes
        rank = ranks.number.get((group, shard.rank), GONE)
        shards.append(GlobalShard(rank, row, rows, column, columns))
    return Split(placement.sharding_type, tuple(shards))
