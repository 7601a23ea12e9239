"""An earlier plan, read against the request as it is now."""

from collections.abc import Iterable, Mapping

from shardplan._cost import CostModel, GlobalShard, Split
from shardplan._schema import Holding, ShardGroup, ShardingType, by_table

#: The rank of a piece whose device is gone.
GONE = -1


class Previous:
    def __init__(self, cost: CostModel, groups: Iterable[ShardGroup]) -> None:
        self._cost, placements = cost, by_table(groups)
        self._placements = [placements.get((m.path, t.name)) for m, t in cost.tables]
        self._holdings = [
            Holding(table, cost.request.topology, placement)
            for (_, table), placement in zip(cost.tables, self._placements, strict=True)
        ]
        self._ranks = {name: rank for rank, name in enumerate(cost.ranks.names)}

    def moved(self, table: int, split: Split) -> int:
        names = self._cost.ranks.names
        blocks = ((*names[p.rank], (p.row, p.column), (p.rows, p.columns)) for p in split.shards)
        return self._holdings[table].moved_bytes(blocks)

    def total_moved(self, splits: Mapping[int, Split]) -> int:
        return sum(self.moved(table, split) for table, split in splits.items())

    def split(self, table: int) -> Split | None:
        """The table where it was, with its last rows grown or cut to today's number."""
        placement, rows = self._placements[table], self._cost.rows.item(table)
        if placement is None or not self._holdings[table].usable:
            return None
        before = max(shard.offsets[0] + shard.sizes[0] for _, shard in placement.shards)
        pieces = []
        for group, shard in placement.shards:
            (row, column), (count, columns) = shard.offsets, shard.sizes
            end = rows if row + count == before else min(row + count, rows)
            rank = self._ranks.get((group, shard.rank), GONE)
            lost_copy = rank == GONE and placement.sharding_type is ShardingType.DATA_PARALLEL
            if count and end > row and not lost_copy:
                pieces.append(GlobalShard(rank, row, end - row, column, columns))
        kind = placement.sharding_type if len(pieces) > 1 else ShardingType.TABLE_WISE
        return Split(kind, tuple(pieces)) if pieces else None
