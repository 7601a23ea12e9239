"""The objective: what the shards of a placement add up to.

    latency = the makespan, which is the slowest rank's time, + the gather + the waits
    a rank's time = its shards + a launch for each kernel call + a round trip for each module
    the gather = a fixed time + a start for each kernel call + the sum over all shards

The launcher's cpu ranks share one clock, so each has the time of them all. The waits are what it
costs that modules run one after another, where each has another slowest rank.

`add_up` computes it for a finished placement, and `RunningCost` follows it during the search.
A solver needs it as linear rows instead, so a change here must also reach `_space/milp.py`,
`_sharding/row_recut.py` and `_search/bound/`. Those leave the waits out.
"""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from shardplan._cost.arrays import Bools, Floats, Ints
from shardplan._cost.cost_model import Call, CostModel, ShardArrays, ShardCosts
from shardplan._cost.splits import Split


class Totals(NamedTuple):
    """What a placement costs. Arrays are by rank, except `shard_bytes`, which is by shard."""

    time_us: Floats
    weight_bytes: Ints
    buffer_bytes: Ints
    #: With the waits.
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
    count, site, clock = cost.ranks.count, cost.ranks.site, cost.ranks.clock
    module_us = np.zeros(cost.awaited.shape)
    np.add.at(module_us, (np.array([call[0] for call in calls]), clock[ranks]), costs.time_us)
    gather_us = cost.fixed_us + float(costs.gather_us.sum())
    made = dict.fromkeys(zip(ranks.tolist(), calls, strict=True))
    for rank, (module, *_) in made:
        module_us[module, clock[rank]] += cost.launch_us[module, site[rank]]
        gather_us += cost.start_us.item(module, site[rank])
    for rank, module in dict.fromkeys((rank, call[0]) for rank, call in made):
        module_us[module, clock[rank]] += cost.trip_us[module, site[rank]]
    time_us = module_us.sum(axis=0)[clock] * np.isin(np.arange(count), ranks)
    gather_us += _waits_us(module_us, cost.awaited)
    weight_bytes, buffer_bytes = np.zeros(count, dtype=np.int64), cost.fixed_bytes.copy()
    np.add.at(weight_bytes, ranks, costs.weight_bytes)
    np.add.at(buffer_bytes, ranks, costs.buffer_bytes)
    return Totals(time_us, weight_bytes, buffer_bytes, gather_us, costs.weight_bytes)


def _waits_us(module_us: Floats, awaited: Bools) -> float:
    """What the modules' slowest awaited ranks take in turn, beyond the makespan."""
    return max(float((module_us * awaited).max(axis=1).sum() - module_us.sum(axis=0).max()), 0.0)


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


class RunningCost:
    """The running cost of a set of options, as they are added and removed."""

    def __init__(self, cost: CostModel) -> None:
        #: [rank]: its time, and its bytes that are still free.
        self.time_us, self.free = np.zeros(cost.ranks.count), cost.room.copy()
        self.gather_us = cost.fixed_us
        self._launch_us, self._trip_us, self._start_us = (
            prices[:, cost.ranks.site] for prices in (cost.launch_us, cost.trip_us, cost.start_us)
        )
        self._clock: list[int] = cost.ranks.clock.tolist()
        shared = np.flatnonzero(cost.ranks.in_launcher)
        self._sharers = [
            shared if own else r for r, own in enumerate(cost.ranks.in_launcher.tolist())
        ]
        self._awaited = cost.awaited
        #: [module, rank], kept only where there can be waits.
        waits = len(cost.awaited) > 1 and (cost.awaited & ~cost.ranks.in_launcher).any()
        self._module_us = np.zeros(cost.awaited.shape) if waits else None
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
        return self.makespan_us + self.gather_us + self.waits_us

    @property
    def waits_us(self) -> float:
        return 0.0 if self._module_us is None else _waits_us(self._module_us, self._awaited)

    @property
    def idle(self) -> Bools:
        """[rank]: whether it holds nothing."""
        return np.asarray(~self._trip_users.any(axis=0))

    @property
    def overfull(self) -> bool:
        """Whether a rank has too many bytes, or a kernel call too large an output."""
        return any(left.min() < 0 for left in (self.free, *self._elements_left.values()))

    def copy(self) -> Self:
        other = copy(self)
        other.time_us, other.free = self.time_us.copy(), self.free.copy()
        other._users = {call: users.copy() for call, users in self._users.items()}
        other._trip_users, other._opening_us = self._trip_users.copy(), {}
        other._module_us = copy(self._module_us)
        other._elements_left = {call: left.copy() for call, left in self._elements_left.items()}
        return other

    def count(self, option: Option, sign: int) -> None:
        """Add an option, with a `sign` of 1, or remove it, with -1."""
        self.gather_us += sign * option.gather_us
        for rank, call, elements in option.outputs:
            self._elements_left.setdefault(call, self._max_count.copy())[rank] -= sign * elements
        # The count just after the first user came, or the last one left.
        edge = 1 if sign > 0 else 0
        for (rank, time_us, size), (_, call) in zip(option.loads, option.calls, strict=True):
            module, users = call[0], self._users_of(call)
            users[rank] += sign
            if users[rank] == edge:
                self.gather_us += sign * self._start_us.item(module, rank)
                time_us += self._launch_us.item(module, rank)
                self._trip_users[module, rank] += sign
                if self._trip_users[module, rank] == edge:
                    time_us += self._trip_us.item(module, rank)
                self._opening_us.clear()
            self.time_us[self._sharers[rank]] += sign * time_us
            self.free[rank] -= sign * size
            if self._module_us is not None:
                self._module_us[module, self._clock[rank]] += sign * time_us

    def elements_left(self, call: Call) -> Ints:
        """[rank]: how much larger this call's output may grow."""
        return self._elements_left.get(call, self._max_count)

    def new_call_us(self, module: int) -> Floats:
        """[rank]: what one more kernel call of this module would add to its time."""
        trip_us = np.where(self._trip_users[module] == 0, self._trip_us[module], 0)
        return np.asarray(self._launch_us[module] + trip_us)

    def opening_us(self, call: Call) -> Floats:
        """[rank]: what a shard of this call would add to the rank's fixed costs."""
        if call not in self._opening_us:
            self._opening_us[call] = np.where(self._users_of(call), 0, self.new_call_us(call[0]))
        return self._opening_us[call]

    def closing_us(self, call: Call) -> Floats:
        """[rank]: what removing a shard of this call would save in fixed costs."""
        trip_us = np.where(self._trip_users[call[0]] == 1, self._trip_us[call[0]], 0)
        return np.where(self._users_of(call) == 1, self._launch_us[call[0]] + trip_us, 0)

    def starting_us(self, call: Call, users: int = 0) -> Floats:
        """[rank]: what a shard of this call would add to the gather's fixed costs; or with `users`
        of 1, what removing one would save."""
        return np.where(self._users_of(call) == users, self._start_us[call[0]], 0)

    def copy_sets(self, call: Call) -> list[tuple[int, ...]]:
        """The sets of ranks that already make a call like this one for copies."""
        return [
            ranks
            for (module, width, ranks), users in self._users.items()
            if ranks and (module, width) == call[:2] and users[ranks[0]]
        ]

    def times_with(self, option: Option) -> dict[int, float] | None:
        """The times on the clocks of an option's ranks, were it added. None if it overfills one."""
        times: dict[int, float] = {}
        free: dict[int, int] = {}
        for rank, time_us, size in option.loads:
            clock = self._clock[rank]
            times[clock] = times.get(clock, self.time_us.item(rank)) + time_us
            free[rank] = free.get(rank, self.free.item(rank)) - size
        trips = set()
        for rank, call in dict.fromkeys(option.calls):
            if call not in self._users or not self._users[call][rank]:
                times[self._clock[rank]] += self._launch_us.item(call[0], rank)
                if not self._trip_users[call[0], rank] and (rank, call[0]) not in trips:
                    trips.add((rank, call[0]))
                    times[self._clock[rank]] += self._trip_us.item(call[0], rank)
        left: dict[tuple[int, Call], int] = {}
        for rank, call, elements in option.outputs:
            left[rank, call] = left.get((rank, call), self.elements_left(call)[rank]) - elements
        return times if min(*free.values(), *left.values(), 0) == 0 else None

    def latency_with(self, option: Option) -> float:
        """The latency, were the option added. Infinite if it does not fit."""
        if not self.times_with(option):
            return np.inf
        self.count(option, 1)
        latency_us = self.latency_us
        self.count(option, -1)
        return latency_us

    def _users_of(self, call: Call) -> Ints:
        """[rank]: how many shards share this kernel call."""
        if call not in self._users:
            self._users[call] = np.zeros(len(self.free), dtype=np.int64)
        return self._users[call]
