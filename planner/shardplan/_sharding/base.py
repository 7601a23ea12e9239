"""What the planner needs to know of a sharding type."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from shardplan._cost import Bools, Floats, GlobalShard, Split
from shardplan._schema import Layout, ShardingType, Table
from shardplan._space.milp import Formulation
from shardplan._space.space import Room, Space, Way


class Sharding(ABC):
    """The static methods check a placement. An instance serves one search."""

    kind: ClassVar[ShardingType]
    #: How the output lies over two or more shards.
    layout: ClassVar[Layout]
    spans_groups: ClassVar[bool] = False

    space: Space
    #: [unit, pool]: where a unit may have shards of this type.
    allowed: Bools

    @staticmethod
    @abstractmethod
    def cover_fault(table: Table, pieces: Sequence[GlobalShard]) -> str | None:
        """Why these pieces, sorted by offset, do not cover the table in this way."""

    @staticmethod
    def stock_fault(pieces: Sequence[GlobalShard]) -> str | None:
        """Why stock TorchRec cannot run these pieces."""
        return None

    @abstractmethod
    def relax(self, limit_us: Floats) -> list[Way]:
        """Ways that cost no more, at any prices, than any real split within `limit_us[unit, pool]`.

        Their entries must not depend on the limit, only the entries' values.
        """

    @abstractmethod
    def formulate(self, program: Formulation, unit: int) -> None:
        """Add choices that cover every split of the unit, at no more than its real cost."""


class Cutting(Sharding):
    """A type that gives a table two or more shards."""

    @abstractmethod
    def __init__(self, space: Space) -> None: ...

    @abstractmethod
    def propose(self, unit: int, room: Room) -> list[Split]:
        """A few cheap splits that stay within the room."""


def tiling_fault(spans: Iterable[tuple[int, int]], total: int, unit: str) -> str | None:
    """Why sorted `(start, size)` spans do not cover `total` rows or columns exactly once."""
    end = 0
    for start, size in spans:
        if start > end:
            return f"no shard has {unit} {end} to {start - 1}"
        if start < end:
            return f"two shards have {unit} {start} to {min(end, start + size) - 1}"
        end = start + size
    return None if end == total else f"its shards have {end} {unit}, and the table has {total}"


def rows_fault(table: Table, pieces: Sequence[GlobalShard]) -> str | None:
    """Why not every piece has all the table's rows."""
    return _uncut_fault(((p.row, p.rows) for p in pieces), table.num_embeddings, "rows")


def columns_fault(table: Table, pieces: Sequence[GlobalShard]) -> str | None:
    """Why not every piece has all the table's columns."""
    return _uncut_fault(((p.column, p.columns) for p in pieces), table.embedding_dim, "columns")


def _uncut_fault(spans: Iterable[tuple[int, int]], total: int, unit: str) -> str | None:
    for start, size in spans:
        if (start, size) != (0, total):
            return f"each shard must have all {total} {unit}, and one has {size} from {start}"
    return None
