"""An earlier plan, read against the request as it is now."""

from collections.abc import Iterable, Mapping

from shardplan._cost import GONE, CostModel, Split, read_split
from shardplan._schema import Holding, ShardGroup, by_table
from shardplan._sharding import SHARDINGS
from shardplan._sharding.base import split_or_whole


class Previous:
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
        blocks = ((*names[p.rank], (p.row, p.column), (p.rows, p.columns)) for p in split.shards)
        return self._holdings[table].moved_bytes(blocks)

    def total_moved(self, splits: Mapping[int, Split]) -> int:
        return sum(self.moved(table, split) for table, split in splits.items())

    def split(self, table: int) -> Split | None:
        """The table where it was, with its last rows grown or cut to today's number."""
        placement, rows = self._placements[table], self._cost.rows.item(table)
        if placement is None or not self._holdings[table].usable:
            return None
        kind, old = read_split(self._cost.ranks, placement)
        before = max(piece.row + piece.rows for piece in old)
        pieces = []
        for piece in old:
            end = rows if piece.row + piece.rows == before else min(piece.row + piece.rows, rows)
            lost_copy = piece.rank == GONE and SHARDINGS[kind].replicates
            if piece.rows and end > piece.row and not lost_copy:
                pieces.append(piece._replace(rows=end - piece.row))
        return split_or_whole(kind, pieces) if pieces else None
