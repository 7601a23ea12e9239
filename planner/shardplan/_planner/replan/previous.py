"""An earlier plan, read against the request as it is now."""

from collections.abc import Iterable, Mapping

from shardplan._cost import GONE, CostModel, Split, read_split
from shardplan._schema import Holding, ShardGroup, by_table
from shardplan._sharding import SHARDINGS
from shardplan._sharding.base import split_or_whole


class PreviousPlacement:
    """Where an earlier plan had today's tables, and how many bytes a new split would copy."""

    def __init__(self, cost: CostModel, groups: Iterable[ShardGroup]) -> None:
        self._cost, placements = cost, by_table(groups)
        self._placements = [placements.get((m.path, t.name)) for m, t in cost.tables]
        self._holdings = [
            Holding(table, cost.request.topology, placement)
            for (_, table), placement in zip(cost.tables, self._placements, strict=True)
        ]

    def moved(self, table: int, split: Split) -> int:
        names = self._cost.ranks.ids
        shards = ((*names[p.rank], (p.row, p.column), (p.rows, p.columns)) for p in split.shards)
        return self._holdings[table].moved_bytes(shards)

    def total_moved(self, splits: Mapping[int, Split]) -> int:
        return sum(self.moved(table, split) for table, split in splits.items())

    def split(self, table: int) -> Split | None:
        """The table where it was, with its last rows grown or cut to today's number."""
        placement, rows = self._placements[table], self._cost.rows.item(table)
        if placement is None or not self._holdings[table].usable:
            return None
        sharding_type, old = read_split(self._cost.ranks, placement)
        before = max(shard.row + shard.rows for shard in old)
        shards = []
        for shard in old:
            end = rows if shard.row + shard.rows == before else min(shard.row + shard.rows, rows)
            lost_copy = shard.rank == GONE and SHARDINGS[sharding_type].replicates
            if shard.rows and end > shard.row and not lost_copy:
                shards.append(shard._replace(rows=end - shard.row))
        return split_or_whole(sharding_type, shards) if shards else None
