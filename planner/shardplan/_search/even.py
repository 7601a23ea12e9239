"""Evens out the cuts that a request asked for, by a constraint or a preference.

Where a table would be fastest whole, its fastest cut is a token: all rows but one, or two ranges of
columns on one rank. That is not what was asked for, so such cuts are made even at some latency.
"""

import numpy as np

from shardplan._cost import Option, Split
from shardplan._schema import ShardingType
from shardplan._search.improve import SMOOTH, SmoothedLatency
from shardplan._search.packing import Packing
from shardplan._sharding.base import Cutting

# Evening one cut unbalances the ranks, and a second pass lets the earlier ones answer that.
_PASSES = 2


def even_out(packing: Packing) -> None:
    space, shardings = packing.space, packing.shardings
    cuttings = {c.sharding_type: c for c in shardings.cuttings if not c.replicates}
    may_be_whole = shardings.permits[ShardingType.TABLE_WISE][space.table][:, space.class_group]
    asked = [
        (unit, cutting)
        for unit in np.flatnonzero(packing.rank < 0).tolist()
        if (option := packing.options[unit])
        and (cutting := cuttings.get(option.splits[0].sharding_type))
        and not may_be_whole[unit, space.rank_class[[load[0] for load in option.loads]]].any()
    ]
    asked.sort(key=lambda pair: -shardings.whole.time_us[pair[0]].min())
    for unit, cutting in asked * _PASSES:
        old = packing.take(unit)
        packing.put(unit, _evened(packing, cutting, unit, old) or old)


def _evened(packing: Packing, cutting: Cutting, unit: int, old: Option) -> Option | None:
    """The fastest even cut, or else one that is as even as memory allows."""
    space, (split,) = packing.space, old.splits
    if _spills(packing, unit, split):
        return None
    choices = _rank_choices(packing, cutting, unit, split)
    for free in (np.full_like(packing.free, space.room.max()), packing.free):
        splits = filter(None, (cutting.even(unit, ranks, free) for ranks in choices))
        allowed = [s for s in splits if not (space.stock and cutting.stock_shards_fault(s.shards))]
        if options := list(filter(packing.times_with, space.options(unit, allowed))):
            return min(options, key=lambda option: _merit(packing, unit, option))
    return None


def _spills(packing: Packing, unit: int, split: Split) -> bool:
    """Whether a split spans device groups for lack of memory, or to part hot rows from cold
    ones."""
    space, largest = packing.space, max(split.shards, key=lambda shard: shard.rows).rank
    if len({space.cost.ranks.group[shard.rank] for shard in split.shards}) == 1:
        return False
    size = packing.shardings.whole.bytes[unit, space.rank_class[largest]]
    return bool(space.cost.tables[space.table[unit]][1].access_cdf or size > packing.free[largest])


def _rank_choices(packing: Packing, cutting: Cutting, unit: int, split: Split) -> list[list[int]]:
    """Lists of ranks, one for each shard: those in use, and the best that are no further away."""
    space, whole = packing.space, packing.shardings.whole
    used, classes = [shard.rank for shard in split.shards], space.rank_class
    group, count = space.cost.ranks.group, len(used)
    usable = cutting.allowed[unit, classes] & space.eligible(unit) & np.isin(group, group[used])
    usable &= packing.free > 0
    call_us = space.call_us[unit, classes]
    second_nearest_us = np.sort(call_us[usable])[:2].max()
    near = np.flatnonzero(usable & (call_us <= max(call_us[used].max(), second_nearest_us)))
    share_us = (whole.time_us[unit] + whole.gather_us[unit])[classes] / count
    choices = [used] if len(set(used)) == count else []
    for key in (packing.start_us(unit) + share_us, -packing.free):
        ranks = near[np.argsort(key[near], kind="stable")].tolist()
        choices += [ranks[:most] for most in (count, count - 1) if len(ranks[:most]) > 1]
    if len(near) < count:  # Too wide for one shard a rank, or there is only one rank.
        choices.append(np.resize(near, count).tolist())
    return [list(ranks) for ranks in dict.fromkeys(tuple(sorted(ranks)) for ranks in choices)]


def _merit(packing: Packing, unit: int, option: Option) -> tuple[int, float]:
    """How many shards share a rank, and then the latency. Less is better."""
    packing.put(unit, option)
    latency_us = SmoothedLatency(packing, SMOOTH).value()
    packing.take(unit)
    return len(option.loads) - len({load[0] for load in option.loads}), latency_us
