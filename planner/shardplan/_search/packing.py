"""A placement under construction: each unit's option, and what is left on each rank."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from shardplan._cost import Bools, Call, Floats, Option, RunningCost, Split
from shardplan._sharding import Shardings
from shardplan._sharding.base import Headroom
from shardplan._space.space import Prices

# A unit is offered at most this many existing sets of ranks for its copies.
_MOST_COPY_SETS = 4


class Packing(RunningCost):
    """A placement that the search is working on. Units may be unplaced, and ranks overfull."""

    def __init__(self, shardings: Shardings, options: Sequence[Option | None] = ()) -> None:
        super().__init__(shardings.space.cost)
        self.shardings, self.space = shardings, shardings.space
        #: [unit]: its option, or None while it is unplaced.
        self.options: list[Option | None] = [None] * len(self.space.members)
        #: [unit]: its rank if it is all on one, as `Shardings.whole` places it; else -1.
        self.rank = np.full(len(self.options), -1)
        #: [rank]: those that a build counts on using, so that their first start is no extra cost.
        self.counted_on = np.zeros(len(self.free), dtype=np.bool_)
        for unit, option in enumerate(options):
            if option is not None:
                self.put(unit, option)

    @classmethod
    def of(cls, shardings: Shardings, splits: Mapping[int, Split]) -> Self:
        members = enumerate(shardings.space.members)
        placed = [(unit, [splits[table] for table in tables]) for unit, tables in members]
        return cls(shardings, shardings.space.options_of(placed))

    @property
    def fits(self) -> bool:
        return not self.overfull and None not in self.options

    def copy(self) -> Self:
        other = super().copy()
        other.options, other.rank = self.options.copy(), self.rank.copy()
        return other

    def put(self, unit: int, option: Option) -> None:
        self.options[unit] = option
        whole = len(option.loads) == 1 or self.space.colocated[unit]
        self.rank[unit] = option.loads[0][0] if whole else -1
        self.count(option, 1)

    def take(self, unit: int) -> Option:
        option = self.options[unit]
        assert option is not None
        self.options[unit], self.rank[unit] = None, -1
        self.count(option, -1)
        return option

    def replace(self, changes: Iterable[tuple[int, Option]]) -> list[tuple[int, Option]]:
        """Give units other options. Returns the changes that undo this."""
        undo = []
        for unit, option in changes:
            undo.append((unit, self.take(unit)))
            self.put(unit, option)
        return undo[::-1]

    def start_us(self, unit: int) -> Floats:
        """[rank]: its time with the unit's kernel call paid for."""
        return self.time_us + self.opening_us(self.space.calls[unit])

    def extra_starts_us(self, call: Call) -> Floats:
        """[rank]: what starting this call there would add to the gather, unforeseen."""
        return np.asarray(self.starting_us(call) * ~(self.counted_on & self.idle))

    def open_to(self, unit: int) -> Bools:
        """[rank]: where the whole unit is eligible, and its kernel call has room for its output."""
        space = self.space
        if not space.large_outputs:
            return space.eligible(unit)
        has_room: Bools = self.elements_left(space.calls[unit]) >= space.elements[unit]
        return space.eligible(unit) & has_room

    def room(
        self, unit: int, target_us: float, prices: Prices, ranks: Bools | bool = True
    ) -> Headroom:
        """What these ranks have left for a unit, if none is to be slower than `target_us`."""
        limit_us = np.where(self.space.eligible(unit) & ranks, target_us, -np.inf)
        call = self.space.calls[unit]
        after_call_us = limit_us - self.time_us - self.new_call_us(call[0])
        sets = self.copy_sets(call)[:_MOST_COPY_SETS]
        left = limit_us - self.start_us(unit), after_call_us, self.free, self.elements_left
        return Headroom(*left, prices, sets)

    def slowest_ranks(self, count: int) -> list[int]:
        return list(np.argsort(-self.time_us, kind="stable")[:count].tolist())

    def units_on(self, rank: int) -> list[int]:
        """The units with a shard on a rank."""
        cut = np.flatnonzero(self.rank < 0).tolist()
        parts = [u for u in cut if (o := self.options[u]) and any(r == rank for r, _, _ in o.loads)]
        return [*np.flatnonzero(self.rank == rank).tolist(), *parts]

    def heaviest_on(self, rank: int, count: int) -> list[int]:
        """The units that take most of a rank's time."""
        loads = {
            unit: sum(time_us for at, time_us, _ in option.loads if at == rank)
            for unit in self.units_on(rank)
            if (option := self.options[unit])
        }
        return sorted(loads, key=lambda unit: -loads[unit])[:count]

    def splits(self) -> dict[int, Split]:
        """Each placed table's split."""
        return {
            table: split
            for members, option in zip(self.space.members, self.options, strict=True)
            if option is not None
            for table, split in zip(members, option.splits, strict=True)
        }
