"""What a request allows, as arrays over units and pools.

A unit is what is placed in one step: a table, or all the tables of a `colocate` label. A pool is
a set of ranks that the bound treats as interchangeable.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardplan._cost import Bools, Call, CostModel, Floats, Ints, Split, price_splits
from shardplan._schema import Rule, ShardingType, column_step, max_columns, width_fault
from shardplan._space import torchrec_target

KINDS = tuple(ShardingType)
# Beyond this many, pools no longer tell ranks apart by their memory or by who may use them.
_MOST_POOLS = 16


class Option(NamedTuple):
    """One way to place a unit, priced."""

    #: One for each of the unit's tables.
    splits: tuple[Split, ...]
    #: (rank, time, bytes) of each piece
    loads: tuple[tuple[int, float, int], ...]
    #: (rank, call) of each piece
    calls: tuple[tuple[int, Call], ...]
    gather_us: float


class Prices(NamedTuple):
    """[pool]: microseconds of latency for a microsecond of a rank's time, and for a byte."""

    time: Floats
    bytes: Floats


class Room(NamedTuple):
    """What is left for one unit, and what using it costs."""

    #: [rank]: time until the level, less any kernel call still to pay. Negative where barred.
    time_us: Floats
    #: [rank]: the same for a piece that needs a kernel call of its own.
    time_after_call_us: Floats
    #: [rank]
    bytes: Ints
    #: [pool]
    time_price: Floats
    #: [pool]
    byte_price: Floats
    #: The sets of ranks that already have a call for copies which this unit could join.
    copy_sets: Sequence[tuple[int, ...]]
    #: Whether to propose a cut even where the whole table would do.
    insist: bool = False


class Part(NamedTuple):
    """An amount of work of some units that the relaxation may put in any one pool."""

    unit: Ints
    #: [entry, pool]
    time_us: Floats
    bytes: Floats
    gather_us: Floats
    possible: Bools
    #: The memory that it keeps from others, if that is not just its bytes.
    claim: Floats | None = None
    #: The size and the number of the lumps that it comes in, each of which stays on one rank.
    lumps: tuple[Floats | Ints, Floats | int] | None = None


#: A relaxed way to place units: each pays for all its entries in all the parts. The first part
#: holds the weights, and so says where the unit lives.
Way = list[Part]


class Space:
    def __init__(self, cost: CostModel, permits: Bools | None = None) -> None:
        self.cost = cost
        self.stock = cost.request.target == "torchrec"
        self.rules = cost.request.rules()
        #: [table, group, kind]: what the constraints and the target allow.
        self.permits = self._permits() if permits is None else permits
        #: [rank]: the bytes that are left for shards.
        self.room = cost.ranks.capacity - cost.home_bytes
        self._read_widths()
        self._form_units()
        self._form_pools()
        #: [unit]: the kernel call of its first table, at full width.
        self.calls = cost.calls(self.table, cost.dim[self.table])
        #: [unit, pool]
        self.call_us = cost.call_us[cost.module[self.table]][:, self.pool_site]
        #: [pool]: the least that a rank pays for being used at all.
        self.first_call_us = self.call_us.min(axis=0)

    def eligible(self, unit: int) -> Bools:
        """[rank]: where the unit's constraints let it be."""
        return np.asarray(self.patterns[self.pattern[unit]])

    def may_cut(self, kind: ShardingType) -> Bools:
        """[unit, group]: where a unit that is free to spread may be of this type."""
        permitted = self.permits[self.table, :, KINDS.index(kind)]
        return np.asarray(permitted & ~self.colocated[:, None] & (self.group_reach > 0))

    def options(self, unit: int, splits: Sequence[Split]) -> list[Option]:
        """Price some splits of a unit of one table."""
        return self.options_of([(unit, (split,)) for split in splits])

    def options_of(self, placed: Sequence[tuple[int, Sequence[Split]]]) -> list[Option]:
        """Price `(unit, a split for each of its tables)`, all in one pass."""
        if not placed:
            return []
        pairs = [pair for u, splits in placed for pair in zip(self.members[u], splits, strict=True)]
        rank, prices, kernels = price_splits(self.cost, pairs)
        ranks, gathers = rank.tolist(), prices.gather_us.tolist()
        sizes = (prices.weight_bytes + prices.buffer_bytes).tolist()
        loads = list(zip(ranks, prices.time_us.tolist(), sizes, strict=True))
        calls = list(zip(ranks, kernels, strict=True))
        options, start = [], 0
        for _, splits in placed:
            span = slice(start, start + sum(len(split.shards) for split in splits))
            gather_us = sum(gathers[span])
            options.append(Option(tuple(splits), tuple(loads[span]), tuple(calls[span]), gather_us))
            start = span.stop
        return options

    def _permits(self) -> Bools:
        groups = self.cost.ranks.groups
        known: dict[Rule, list[list[bool]]] = {}
        for rule in self.rules:
            if rule not in known:
                names, kinds = rule.device_group, rule.sharding_types or KINDS
                known[rule] = [
                    [kind in kinds and (names is None or group.name in names) for kind in KINDS]
                    for group in groups
                ]
        index = {rule: i for i, rule in enumerate(known)}
        permits = np.array(list(known.values()))[[index[rule] for rule in self.rules]]
        if self.stock:
            for t, g, k in np.argwhere(permits).tolist():
                fault = torchrec_target.type_fault(*self.cost.tables[t], KINDS[k], groups[g])
                permits[t, g, k] = fault is None
        return permits

    def _read_widths(self) -> None:
        devices = [group.compute_device for group in self.cost.ranks.groups]
        shapes: dict[tuple[object, int], int] = {}
        steps: list[int] = []
        index, whole, widest = [], [], []
        for _, table in self.cost.tables:
            kind, dim = table.data_type, table.embedding_dim
            index.append(shapes.setdefault((kind, dim), len(shapes)))
            if len(shapes) > len(steps):
                steps.append(column_step(kind))
                whole.append([not width_fault(kind, dim, dim, device) for device in devices])
                widest.append([min(dim, max_columns(kind, device) or dim) for device in devices])
        #: [table]: shards' widths are multiples of this.
        self.step = np.array(steps)[index]
        #: [table, group]: whether the kernel takes the table's full width.
        self.full_width = np.array(whole)[index]
        #: [table, group]: the widest column-wise shard, in steps. Under 1 where there is none.
        self.most_steps = np.where(
            (self.cost.dim % self.step == 0)[:, None],
            np.minimum(np.array(widest)[index], (self.cost.dim - 1)[:, None]) // self.step[:, None],
            0,
        )

    def _form_units(self) -> None:
        units: dict[object, list[int]] = {}
        for table, rule in enumerate(self.rules):
            units.setdefault(table if rule.colocate is None else rule.colocate, []).append(table)
        self.members = list(units.values())
        #: [unit]: its first table.
        self.table = np.array([members[0] for members in self.members])
        self.colocated = np.array([isinstance(key, str) for key in units])
        #: [table]
        self.unit = np.zeros(len(self.rules), dtype=np.int64)
        known: dict[object, int] = {}
        patterns: list[Bools] = []
        pattern = []
        for unit, members in enumerate(self.members):
            self.unit[members[0] if len(members) == 1 else members] = unit
            key = tuple([(self.rules[t].device_group, self.rules[t].ranks) for t in members])
            pattern.append(known.setdefault(key, len(known)))
            if len(known) > len(patterns):
                patterns.append(self._eligible(members))
        self.pattern, self.patterns = np.array(pattern), np.array(patterns)

    def _eligible(self, members: Sequence[int]) -> Bools:
        ranks = self.cost.ranks
        eligible = np.ones(ranks.count, dtype=np.bool_)
        for rule in {self.rules[table] for table in members}:
            if rule.device_group is not None:
                eligible &= np.array([g.name in rule.device_group for g in ranks.groups])[
                    ranks.group
                ]
            if rule.ranks is not None:
                eligible &= np.isin(ranks.local, rule.ranks)
        return eligible

    def _form_pools(self) -> None:
        ranks = self.cost.ranks
        sites, users = ranks.site.tolist(), [column.tobytes() for column in self.patterns.T]
        for traits in ((sites, users, self.room.tolist()), (sites, users), (sites,)):
            known: dict[object, int] = {}
            pool = [known.setdefault(key, len(known)) for key in zip(*traits, strict=True)]
            if len(known) <= _MOST_POOLS:
                break
        #: [rank]
        self.pool = np.array(pool)
        self.pool_ranks = [np.flatnonzero(self.pool == index) for index in range(len(known))]
        self.pool_first = np.array([members[0] for members in self.pool_ranks])
        self.pool_site, self.pool_group = ranks.site[self.pool_first], ranks.group[self.pool_first]
        self.pool_size = np.bincount(self.pool)
        self.pool_room = np.bincount(self.pool, self.room)
        self.pool_most_room = np.array([self.room[members].max() for members in self.pool_ranks])
        reach = np.stack([self.patterns[:, r].sum(axis=1) for r in self.pool_ranks], axis=1)
        #: [unit, pool]: whether any of the pool's ranks is eligible.
        self.reaches = (reach > 0)[self.pattern]
        by_group = [reach[:, self.pool_group == g].sum(axis=1) for g in range(len(ranks.groups))]
        #: [unit, group]: how many of the group's ranks are eligible.
        self.group_reach = np.stack(by_group, axis=1)[self.pattern]
