"""The interface of a sharding type: all that the search and the planner may ask of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from shardplan._cost import Bools, Call, Floats, GlobalShard, Ints, RunningCost, Split
from shardplan._schema import DeviceGroup, Layout, Module, ShardingType, Table, format_bytes
from shardplan._sharding.obstacles import Obstacle, no_rank
from shardplan._space.milp import Formulation
from shardplan._space.space import Prices, Space
from shardplan._space.torchrec_target import kernel_fault

#: For each type, [table, group]: whether the constraints and the target permit it.
Permits = Mapping[ShardingType, Bools]


class RelaxedWork(NamedTuple):
    """Fractional work for the bound. Each entry belongs to a unit, and goes to one rank class."""

    #: [entry]
    unit: Ints
    #: [entry, class]
    time_us: Floats
    bytes: Floats
    gather_us: Floats
    possible: Bools
    #: The memory that it keeps from others, if that is not just its bytes.
    claim: Floats | None = None
    #: For rounding cuts: the size and the number of its granules, each of which stays on one rank.
    granules: tuple[Floats | Ints, Floats | int] | None = None
    #: How many shards it stands for that each give the table's whole output.
    full_outputs: Floats | int = 0


#: A relaxed way to place units: each pays for all its entries in all the parts. The first part
#: holds the weights, and so says where the unit lives.
Way = list[RelaxedWork]


class Headroom(NamedTuple):
    """The time and memory that the ranks have left for one unit, and their prices."""

    #: [rank]: time until the target makespan, less any call still to pay. Negative where barred.
    time_us: Floats
    #: [rank]: the same for a shard that needs a kernel call of its own.
    time_after_call_us: Floats
    #: [rank]
    bytes: Ints
    #: [rank]: how much larger the output of a kernel call may grow.
    elements: Callable[[Call], Ints]
    prices: Prices
    #: The sets of ranks that already have a call for copies which this unit could join.
    copy_sets: Sequence[tuple[int, ...]]
    #: Whether to propose a cut even where the whole table would do.
    insist: bool = False


class Recut(NamedTuple):
    """Some units' splits, after the boundaries between their shards were moved."""

    splits: dict[int, Split]
    #: Whether another attempt may move them further.
    unfinished: bool


class Overload(NamedTuple):
    """A shard whose rank is too slow or too full, in a replan."""

    unit: int
    split: Split
    #: The shard's position in the split, and its time.
    at: int
    time_us: float
    #: What its rank should shed. Zero or less where it need not.
    excess_us: float
    excess_bytes: int
    #: Other ranks that have room for so many of the shard's rows.
    targets: Callable[[int], list[int]]


class Sharding(ABC):
    """A sharding type. The class checks a placement, and an instance serves one search."""

    sharding_type: ClassVar[ShardingType]
    #: How the output lies over two or more shards.
    layout: ClassVar[Layout]
    #: Whether one table's shards may be in several device groups.
    spans_groups: ClassVar[bool] = False
    #: Whether shards are copies, so that more of them save no memory and any one may be lost.
    replicates: ClassVar[bool] = False
    #: Whether a shard can be made as small as any gap in a rank's memory.
    fills_gaps: ClassVar[bool] = False

    #: [unit, class]: where a unit may have shards of this type.
    allowed: Bools

    def __init__(self, space: Space, permits: Permits) -> None:
        self.space = space
        self.obstacles = [no_rank(space), *self.find_obstacles()]
        #: [table, group]: where an obstacle applies.
        self.blocked: Bools = np.any([obstacle.applies for obstacle in self.obstacles], axis=0)
        #: [table, group]: where the type is permitted, and no obstacle applies.
        self.possible: Bools = permits[self.sharding_type] & ~self.blocked

    @abstractmethod
    def find_obstacles(self) -> list[Obstacle]:
        """What keeps tables from this type. A user is told of the first that applies."""

    @staticmethod
    @abstractmethod
    def cover_fault(table: Table, shards: Sequence[GlobalShard]) -> str | None:
        """Why these shards, sorted by offset, do not cover the table in this way."""

    @classmethod
    def stock_table_fault(cls, module: Module, table: Table, group: DeviceGroup) -> str | None:
        """Why stock TorchRec cannot shard this table this way in this group."""
        return f"TorchRec's quantized modules have no {cls.sharding_type}"

    @classmethod
    def stock_fault(cls, module: Module, table: Table, group: DeviceGroup) -> str | None:
        """Why stock TorchRec cannot run this table here: `stock_table_fault`, or what it gets wrong
        under every type."""
        return kernel_fault(module, table, group) or cls.stock_table_fault(module, table, group)

    @staticmethod
    def stock_shards_fault(shards: Sequence[GlobalShard]) -> str | None:
        """Why stock TorchRec cannot run these shards together."""
        return None

    @abstractmethod
    def relax(self, limit_us: Floats) -> list[Way]:
        """Ways that at any prices cost no more than any real split within `limit_us[unit, class]`.

        Their entries must not depend on the limit, only the entries' values.
        """

    @abstractmethod
    def formulate(self, program: Formulation, unit: int) -> None:
        """Add selectors that cover every split of the unit, at no more than its real cost."""

    def no_room_reason(self, unit: int, needed: int, free: Ints) -> str:
        """Why a unit of `needed` bytes found no split in a group whose ranks have `free` bytes."""
        size, left = format_bytes(needed), format_bytes(int(free.sum()))
        if free.sum() < needed:
            return f"it needs {size} and more when cut, and the ranks have {left} free"
        return f"no shards were found that fit the gaps in the {left} that the ranks have free"

    def shifts(self, overload: Overload) -> list[Split]:
        """Splits of this type that relieve the shard's rank and differ little from its split."""
        return []

    def halves(self, shard: GlobalShard) -> list[GlobalShard]:
        """Two smaller shards that could stand for this one, if the type has any."""
        return []

    def joined(self, shards: Iterable[GlobalShard]) -> Split:
        """The split of these shards, which may come in any order."""
        return split_or_whole(self.sharding_type, by_offset(shards))


class Cutting(Sharding):
    """A sharding type that gives a table two or more shards."""

    #: [unit, class]: every shard's weights are a multiple of this, if it is large enough to matter.
    granule_bytes: Floats | None = None

    @abstractmethod
    def propose(self, unit: int, room: Headroom) -> list[Split]:
        """A few cheap splits that stay within the room."""

    def even(self, unit: int, ranks: Sequence[int], free: Ints) -> Split | None:
        """A shard on each of these ranks, as equal as `free[rank]` bytes allow, if any fit."""
        return None

    def recut(
        self, splits: Mapping[int, Split], tally: RunningCost, may_be_whole: Bools, attempt: int
    ) -> Recut | None:
        """Move the boundaries in these units' splits to balance the ranks, if the type can.

        A split may be left with one shard only where `may_be_whole[unit, class]`.
        """
        return None


def by_offset(shards: Iterable[GlobalShard]) -> tuple[GlobalShard, ...]:
    return tuple(sorted(shards, key=lambda shard: (shard.row, shard.column, shard.rank)))


def split_or_whole(sharding_type: ShardingType, shards: Sequence[GlobalShard]) -> Split:
    """A split of this type, or a table-wise one if there is only one shard."""
    return Split(sharding_type if len(shards) > 1 else ShardingType.TABLE_WISE, tuple(shards))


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


def rows_fault(table: Table, shards: Sequence[GlobalShard]) -> str | None:
    """Why not every shard has all the table's rows."""
    return _uncut_fault(((p.row, p.rows) for p in shards), table.num_embeddings, "rows")


def columns_fault(table: Table, shards: Sequence[GlobalShard]) -> str | None:
    """Why not every shard has all the table's columns."""
    return _uncut_fault(((p.column, p.columns) for p in shards), table.embedding_dim, "columns")


def _uncut_fault(spans: Iterable[tuple[int, int]], total: int, unit: str) -> str | None:
    for start, size in spans:
        if (start, size) != (0, total):
            return f"each shard must have all {total} {unit}, and one has {size} from {start}"
    return None
