"""The objective: what the shards of a placement add up to.

    latency = the makespan, which is the slowest rank's time, + the gather
    a rank's time = its shards + a launch for each kernel call + a round trip for each module
    the gather = the sum over all shards

`add_up` computes it for a finished placement, and `Tally` follows it while the search changes one.
A solver needs it as linear rows instead, so a change here must also reach `_space/milp.py`,
`_sharding/row_recut.py` and `_search/bound/`.
"""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from shardplan._cost.arrays import Floats, Ints
from shardplan._cost.cost_model import Call, CostModel, ShardArrays, ShardCosts
from shardplan._cost.splits import Split


class Totals(NamedTuple):
    """What a placement costs. Arrays are by rank, except `shard_bytes`, which is by shard."""

    time_us: Floats
    weight_bytes: Ints
    buffer_bytes: Ints
    gather_us: float
    shard_bytes: Ints

    @property
    def latency_us(self) -> float:
        return float(self.time_us.max()) + self.gather_us


def price_splits(
    cost: CostModel, splits: Iterable[tuple[int, Split]]
) -> tuple[Ints, ShardCosts, list[Call]]:
    """The rank, the costs and the kernel call of every shard of each `(table, split)`."""
    flat: list[tuple[int, ...]] = []
    copied = []
    for table, split in splits:
        if (copies := split.copies) > 1:
            copied.append((len(flat), tuple(shard.rank for shard in split.shards)))
        flat += [(table, s.rank, s.row, s.rows, s.columns, copies) for s in split.shards]
    shards = ShardArrays(*np.array(flat, dtype=np.int64).reshape(-1, 6).T)
    calls = cost.calls(shards.table, shards.columns)
    for start, ranks in copied:
        calls[start : start + len(ranks)] = [(*calls[start][:2], ranks)] * len(ranks)
    return shards.rank, cost.price(shards), calls


def call_outputs(cost: CostModel, splits: Iterable[tuple[int, Split]]) -> Iterator[int]:
    """The most elements in the output of every shard of each `(table, split)`."""
    for table, split in splits:
        rows = cost.output_rows(np.array(table), -(-cost.batch_size // split.copies)).item()
        yield from (rows * shard.columns for shard in split.shards)


def add_up(cost: CostModel, splits: Mapping[int, Split]) -> Totals:
    ranks, costs, calls = price_splits(cost, splits.items())
    count = cost.ranks.count
    time_us = np.bincount(ranks, costs.time_us, count).astype(np.float64)
    made = dict.fromkeys(zip(ranks.tolist(), calls, strict=True))
    for rank, _ in made:
        time_us[rank] += cost.launch_us[cost.ranks.site[rank]]
    for rank, module in dict.fromkeys((rank, call[0]) for rank, call in made):
        time_us[rank] += cost.trip_us[module, cost.ranks.site[rank]]
    weight_bytes, buffer_bytes = np.zeros(count, dtype=np.int64), cost.output_rank_bytes.copy()
    np.add.at(weight_bytes, ranks, costs.weight_bytes)
    np.add.at(buffer_bytes, ranks, costs.buffer_bytes)
    gather_us = float(costs.gather_us.sum())
    return Totals(time_us, weight_bytes, buffer_bytes, gather_us, costs.weight_bytes)


class Option(NamedTuple):
    """One way to place a table, or several colocated ones, with what it costs."""

    #: One for each table.
    splits: tuple[Split, ...]
    #: (rank, time, bytes) of each shard
    loads: tuple[tuple[int, float, int], ...]
    #: (rank, call) of each shard
    calls: tuple[tuple[int, Call], ...]
    gather_us: float
    #: (rank, call, elements) of each shard's output. Empty if no call can reach its limit.
    outputs: tuple[tuple[int, Call, int], ...] = ()


class Tally:
    """The running cost of a set of options, as they are added and removed."""

    def __init__(self, cost: CostModel) -> None:
        #: [rank]: its time, and its bytes that are still free.
        self.time_us, self.free = np.zeros(cost.ranks.count), cost.room.copy()
        self.gather_us = 0.0
        self._launch_us = cost.launch_us[cost.ranks.site]
        self._trip_us = cost.trip_us[:, cost.ranks.site]
        self._users: dict[Call, Ints] = {}
        #: [module, rank]: how many kernel calls share the round trip.
        self._trip_users = np.zeros(self._trip_us.shape, dtype=np.int64)
        self._opening_us: dict[Call, Floats] = {}
        self._max_count = cost.ranks.max_count
        self._elements_left: dict[Call, Ints] = {}

    @property
    def makespan_us(self) -> float:
        return float(self.time_us.max())

    @property
    def latency_us(self) -> float:
        return self.makespan_us + self.gather_us

    @property
    def overfull(self) -> bool:
        """Whether a rank has too many bytes, or a kernel call too large an output."""
        return any(left.min() < 0 for left in (self.free, *self._elements_left.values()))

    def copy(self) -> Self:
        other = copy(self)
        other.time_us, other.free = self.time_us.copy(), self.free.copy()
        other._users = {call: users.copy() for call, users in self._users.items()}
        other._trip_users, other._opening_us = self._trip_users.copy(), {}
        other._elements_left = {call: left.copy() for call, left in self._elements_left.items()}
        return other

    def count(self, option: Option, sign: int) -> None:
        """Add an option, with a `sign` of 1, or remove it, with -1."""
        self.gather_us += sign * option.gather_us
        for rank, time_us, size in option.loads:
            self.time_us[rank] += sign * time_us
            self.free[rank] -= sign * size
        for rank, call, elements in option.outputs:
            self._elements_left.setdefault(call, self._max_count.copy())[rank] -= sign * elements
        # The count just after the first user came, or the last one left.
        edge = 1 if sign > 0 else 0
        for rank, call in option.calls:
            users = self._users_of(call)
            users[rank] += sign
            if users[rank] == edge:
                fixed_us = self._launch_us[rank]
                self._trip_users[call[0], rank] += sign
                if self._trip_users[call[0], rank] == edge:
                    fixed_us += self._trip_us[call[0], rank]
                self.time_us[rank] += sign * fixed_us
                self._opening_us.clear()

    def elements_left(self, call: Call) -> Ints:
        """[rank]: how much larger this call's output may grow."""
        return self._elements_left.get(call, self._max_count)

    def new_call_us(self, module: int) -> Floats:
        """[rank]: what one more kernel call of this module would add to its time."""
        trip_us = np.where(self._trip_users[module] == 0, self._trip_us[module], 0)
        return np.asarray(self._launch_us + trip_us)

    def opening_us(self, call: Call) -> Floats:
        """[rank]: what a shard of this call would add to the rank's fixed costs."""
        if call not in self._opening_us:
            self._opening_us[call] = np.where(self._users_of(call), 0, self.new_call_us(call[0]))
        return self._opening_us[call]

    def closing_us(self, call: Call) -> Floats:
        """[rank]: what removing a shard of this call would save in fixed costs."""
        trip_us = np.where(self._trip_users[call[0]] == 1, self._trip_us[call[0]], 0)
        return np.where(self._users_of(call) == 1, self._launch_us + trip_us, 0)

    def copy_sets(self, call: Call) -> list[tuple[int, ...]]:
        """The sets of ranks that already make a call like this one for copies."""
        return [
            ranks
            for (module, width, ranks), users in self._users.items()
            if ranks and (module, width) == call[:2] and users[ranks[0]]
        ]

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
        left: dict[tuple[int, Call], int] = {}
        for rank, call, elements in option.outputs:
            left[rank, call] = left.get((rank, call), self.elements_left(call)[rank]) - elements
        return times if min(*free.values(), *left.values(), 0) == 0 else None

    def latency_with(self, option: Option) -> float:
        """The latency, were the option added. Infinite if it does not fit."""
        if not (times := self.times_with(option)):
            return np.inf
        return max(self.makespan_us, *times.values()) + self.gather_us + option.gather_us

    def _users_of(self, call: Call) -> Ints:
        """[rank]: how many shards share this kernel call."""
        if call not in self._users:
            self._users[call] = np.zeros(len(self.free), dtype=np.int64)
        return self._users[call]
