"""Small changes to a table's split, which relieve a rank or replace one that is gone."""

import numpy as np

from shardplan._cost import GONE, Option, Split
from shardplan._search.packing import Packing
from shardplan._sharding import SHARDINGS, Shardings
from shardplan._sharding.base import Overload
from shardplan._sharding.check import split_fault

# A shard is offered this many ranks in each group.
_TARGETS = 2
# Halving the shards of a lost rank may add this many shards for each rank.
_MOST_ADDED = 4


def allows(shardings: Shardings, unit: int, split: Split) -> bool:
    """Whether a unit of one table may have this split, memory aside."""
    space, table = shardings.space, shardings.space.members[unit][0]
    groups = space.cost.ranks.group[[shard.rank for shard in split.shards]]
    permitted = shardings.permits[split.sharding_type][table, groups].all()
    return bool(permitted) and not split_fault(space.cost, table, space.rules[table], split)


def shifts(packing: Packing, unit: int, rank: int, excess_us: float) -> list[Option]:
    """Ways to relieve a rank of a unit's busiest shard there: move it, or as each type proposes."""
    shardings, option = packing.shardings, packing.options[unit]
    if option is None or packing.space.colocated[unit]:
        return []
    (split,), loads = option.splits, option.loads
    at = max(range(len(loads)), key=lambda i: (loads[i][0] == rank, loads[i]))
    shard, (_, time_us, size) = split.shards[at], loads[at]

    def targets(rows: int) -> list[int]:
        return _targets(packing, unit, rank, size * rows // shard.rows)

    own, others = shardings.by_type[split.sharding_type], split.shards[:at] + split.shards[at + 1 :]
    splits = [own.joined([*others, shard._replace(rank=r)]) for r in targets(shard.rows)]
    overload = Overload(unit, split, at, time_us, excess_us, -packing.free.item(rank), targets)
    for sharding_type in SHARDINGS:
        splits += shardings.by_type[sharding_type].shifts(overload)
    return packing.space.options(unit, [s for s in splits if allows(shardings, unit, s)])


def replace_lost_ranks(packing: Packing, unit: int, split: Split) -> Option | None:
    """Find new ranks for the shards whose rank is gone, and leave the others where they are."""
    shardings, space = packing.shardings, packing.space
    sharding, group = shardings.by_type[split.sharding_type], space.cost.ranks.group
    free, time_us = packing.free.copy(), packing.time_us.copy()
    kept = [shard for shard in split.shards if shard.rank != GONE]
    if not kept:
        return None
    usable = space.eligible(unit) & shardings.permits[split.sharding_type][space.table[unit], group]
    if not sharding.spans_groups:
        usable &= group == group[kept[0].rank]
    for rank, load_us, size in space.options(unit, [Split(split.sharding_type, tuple(kept))])[
        0
    ].loads:
        free[rank] -= size
        time_us[rank] += load_us
    lost = [shard for shard in split.shards if shard.rank == GONE]
    while lost and len(kept) + len(lost) <= len(split.shards) + _MOST_ADDED * len(free):
        shard = lost.pop()
        on_each = [
            Split(split.sharding_type, (shard._replace(rank=r),))
            for r in space.class_first.tolist()
        ]
        loads = [option.loads[0] for option in space.options(unit, on_each)]
        _, load_us, size = np.array(loads)[space.rank_class].T
        after = np.where(usable & (size <= free), time_us + load_us, np.inf)
        if after[best := int(after.argmin())] < np.inf:
            kept.append(shard._replace(rank=best))
            free[best] -= int(size[best])
            time_us[best] = after[best]
        elif halves := sharding.halves(shard):
            lost += halves
        else:
            return None
    new = sharding.joined(kept)
    return space.options(unit, [new])[0] if not lost and allows(shardings, unit, new) else None


def _targets(packing: Packing, unit: int, rank: int, size: int) -> list[int]:
    """The least loaded ranks that have room, in each group."""
    space = packing.space
    usable = space.eligible(unit) & (packing.free >= size)
    usable[rank] = False
    targets = []
    for group in np.unique(space.cost.ranks.group[usable]):
        ranks = np.flatnonzero(usable & (space.cost.ranks.group == group))
        targets += ranks[np.argsort(packing.time_us[ranks], kind="stable")[:_TARGETS]].tolist()
    return targets
