"""What else one table could be, with all other tables left where they are."""

from collections.abc import Mapping

import numpy as np

from shardplan._cost import Bools, CostModel, Option, Split
from shardplan._schema import ShardingType
from shardplan._search.packing import Packing
from shardplan._search.place import UNLIMITED_US
from shardplan._sharding import SHARDINGS, Shardings
from shardplan._space.space import Space

# The bisection on a target makespan ends after this many steps, or within this factor.
_HALVINGS, _CLOSE = 12, 1.001


def alternatives(
    cost: CostModel, splits: Mapping[int, Split], table: int
) -> dict[tuple[ShardingType, str], tuple[Split, float] | str]:
    """For each type and group, the best split and the latency with it, or why there is none."""
    space = Space(cost)
    packing = Packing.of(Shardings(space), splits)
    unit = int(space.unit[table])
    packing.take(unit)
    found: dict[tuple[ShardingType, str], tuple[Split, float] | str] = {}
    for index, group in enumerate(cost.ranks.groups):
        ranks = (cost.ranks.group == index) & space.eligible(unit)
        for sharding_type in SHARDINGS:
            if reason := packing.shardings.obstacle(table, sharding_type, index):
                found[sharding_type, group.name] = reason
                continue
            position = space.members[unit].index(table)
            priced = [
                (option.splits[position], latency_us)
                for option in _options(packing, unit, sharding_type, ranks)
                if option.splits[position].sharding_type is sharding_type
                and (latency_us := packing.latency_with(option)) < np.inf
            ]
            best = min(priced, key=lambda pair: pair[1], default=None)
            found[sharding_type, group.name] = best or _why_not(packing, unit, sharding_type, ranks)
    return found


def _options(
    packing: Packing, unit: int, sharding_type: ShardingType, ranks: Bools
) -> list[Option]:
    space, shardings = packing.space, packing.shardings
    whole = np.flatnonzero(ranks & shardings.whole.ranks(unit)).tolist()
    options = [shardings.whole.option(unit, rank) for rank in whole]
    prices = space.uniform_prices(1 / len(space.room), 0.0)
    for cutting in (
        cutting for cutting in shardings.cuttings if cutting.sharding_type is sharding_type
    ):
        # Halve towards the lowest makespan that the type can keep to.
        low, high, target_us = packing.makespan_us, UNLIMITED_US, UNLIMITED_US
        for _ in range(_HALVINGS):
            room = packing.room(unit, target_us, prices)
            room = room._replace(bytes=np.where(ranks, room.bytes, 0), insist=True)
            proposed = space.options(unit, cutting.propose(unit, room))
            options += proposed
            peaks = [max(times.values()) for o in proposed if (times := packing.times_with(o))]
            if peaks and min(peaks) <= target_us:
                high = min(peaks)
            else:
                low = target_us
            if high <= low * _CLOSE:
                break
            target_us = (low + high) / 2
    return options


def _why_not(packing: Packing, unit: int, sharding_type: ShardingType, ranks: Bools) -> str:
    shardings = packing.shardings
    needed = shardings.whole.bytes.item(unit, packing.space.rank_class[ranks.argmax()])
    return shardings.by_type[sharding_type].no_room_reason(
        unit, needed, packing.free[ranks].clip(min=0)
    )
