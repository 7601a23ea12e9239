"""A placement under construction: each unit's option, and what is left on each rank."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from shardplan._cost import Call, Floats, Ints, Split
from shardplan._sharding import Shardings
from shardplan._space.space import Option, Prices, Room

_MOST_SETS = 4


class Packing:
    def __init__(self, shardings: Shardings, options: Sequence[Option | None] = ()) -> None:
        self.shardings = shardings
        space = self.space = shardings.space
        self.options: list[Option | None] = [None] * len(space.members)
        #: [rank]
        self.time_us = np.zeros(len(space.room))
        self.free = space.room.copy()
        self.gather_us = 0.0
        #: [unit]: its rank if it is all on one, in the form that `TableWise` gives it; else -1.
        self.rank = np.full(len(space.members), -1)
        self._users: dict[Call, Ints] = {}
        self._launch_us = space.cost.launch_us[space.cost.ranks.site]
        self._trip_us = space.cost.trip_us[:, space.cost.ranks.site]
        #: [module, rank]: how many kernel calls share the round trip.
        self._trip_users = np.zeros(self._trip_us.shape, dtype=np.int64)
        self._opening_us: dict[Call, Floats] = {}
        for unit, option in enumerate(options):
            if option is not None:
                self.put(unit, option)

    @classmethod
    def of(cls, shardings: Shardings, splits: Mapping[int, Split]) -> "Packing":
        members = shardings.space.members
        placed = [
            (unit, [splits[table] for table in tables]) for unit, tables in enumerate(members)
        ]
        return cls(shardings, shardings.space.options_of(placed))

    @property
    def level_us(self) -> float:
        return float(self.time_us.max())

    @property
    def latency_us(self) -> float:
        return self.level_us + self.gather_us

    @property
    def fits(self) -> bool:
        return bool(self.free.min() >= 0) and None not in self.options

    def copy(self) -> "Packing":
        other = Packing(self.shardings)
        other.options, other.gather_us = self.options.copy(), self.gather_us
        other.time_us, other.free, other.rank = (
            self.time_us.copy(),
            self.free.copy(),
            self.rank.copy(),
        )
        other._users = {call: users.copy() for call, users in self._users.items()}
        other._trip_users = self._trip_users.copy()
        return other

    def put(self, unit: int, option: Option) -> None:
        self.options[unit] = option
        whole = len(option.loads) == 1 or self.space.colocated[unit]
        self.rank[unit] = option.loads[0][0] if whole else -1
        self._account(option, 1)

    def take(self, unit: int) -> Option:
        option = self.options[unit]
        assert option is not None
        self.options[unit], self.rank[unit] = None, -1
        self._account(option, -1)
        return option

    def replace(self, changes: Iterable[tuple[int, Option]]) -> list[tuple[int, Option]]:
        """Give units other options. Returns the changes that undo this."""
        undo = []
        for unit, option in changes:
            undo.append((unit, self.take(unit)))
            self.put(unit, option)
        return undo[::-1]

    def _account(self, option: Option, sign: int) -> None:
        self.gather_us += sign * option.gather_us
        for rank, time_us, size in option.loads:
            self.time_us[rank] += sign * time_us
            self.free[rank] -= sign * size
        for rank, call in option.calls:
            users = self.users(call)
            users[rank] += sign
            if users[rank] == (sign > 0):
                self._trip_users[call[0], rank] += sign
                alone = self._trip_users[call[0], rank] == (sign > 0)
                fixed_us = self._launch_us[rank] + alone * self._trip_us[call[0], rank]
                self.time_us[rank] += sign * fixed_us
                self._opening_us.clear()

    def users(self, call: Call) -> Ints:
        """[rank]: how many shards share this kernel call."""
        if call not in self._users:
            self._users[call] = np.zeros(len(self.free), dtype=np.int64)
        return self._users[call]

    def opening_us(self, call: Call) -> Floats:
        """[rank]: what a shard of this call would add to the rank's fixed costs."""
        if call not in self._opening_us:
            self._opening_us[call] = self._new_call_us(call[0]) * (self.users(call) == 0)
        return self._opening_us[call]

    def closing_us(self, call: Call) -> Floats:
        """[rank]: what taking one away would save."""
        trip_us = self._trip_us[call[0]] * (self._trip_users[call[0]] == 1)
        return np.asarray((self._launch_us + trip_us) * (self.users(call) == 1))

    def _new_call_us(self, module: int) -> Floats:
        return np.asarray(self._launch_us + self._trip_us[module] * (self._trip_users[module] == 0))

    def start_us(self, unit: int) -> Floats:
        """[rank]: its time with the unit's kernel call paid for."""
        return self.time_us + self.opening_us(self.space.calls[unit])

    def room(self, unit: int, level_us: float, prices: Prices) -> Room:
        level = np.where(self.space.eligible(unit), level_us, -np.inf)
        call = self.space.calls[unit]
        after_call = level - self.time_us - self._new_call_us(call[0])
        sets = [
            c[2]
            for c, users in self._users.items()
            if c[2] and c[:2] == call[:2] and users[c[2][0]]
        ]
        return Room(level - self.start_us(unit), after_call, self.free, *prices, sets[:_MOST_SETS])

    def times_with(self, option: Option) -> dict[int, float] | None:
        """The times of an option's ranks, were it added. None if it overfills one."""
        times: dict[int, float] = {}
        free: dict[int, int] = {}
        for rank, time_us, size in option.loads:
            times[rank] = times.get(rank, self.time_us.item(rank)) + time_us
            free[rank] = free.get(rank, self.free.item(rank)) - size
        trips = set()
        for rank, call in dict.fromkeys(option.calls):
            if call not in self._users or not self._users[call][rank]:
                times[rank] += self._launch_us.item(rank)
                if not self._trip_users[call[0], rank] and (rank, call[0]) not in trips:
                    trips.add((rank, call[0]))
                    times[rank] += self._trip_us.item(call[0], rank)
        return times if min(free.values()) >= 0 else None

    def latency_with(self, option: Option) -> float:
        """Infinite if the option does not fit."""
        times = self.times_with(option)
        return (
            max(self.level_us, *times.values()) + self.gather_us + option.gather_us
            if times
            else np.inf
        )

    def units_on(self, rank: int) -> list[int]:
        """The units with a piece on a rank."""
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
