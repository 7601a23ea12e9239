"""What else one table could be, with all other tables left where they are."""

from collections.abc import Mapping

import numpy as np

from shardplan._cost import Bools, CostModel, Split
from shardplan._schema import ShardingType, format_bytes
from shardplan._search.packing import Packing
from shardplan._search.place import UNLIMITED_US
from shardplan._sharding import Shardings
from shardplan._sharding.obstacles import obstacle
from shardplan._space.space import KINDS, Option, Prices, Space

_HALVINGS = 12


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
        for kind in KINDS:
            if reason := obstacle(space, table, kind, index):
                found[kind, group.name] = reason
                continue
            position = space.members[unit].index(table)
            priced = [
                (option.splits[position], latency_us)
                for option in _options(packing, unit, kind, ranks)
                if option.splits[position].kind is kind
                and (latency_us := packing.latency_with(option)) < np.inf
            ]
            best = min(priced, key=lambda pair: pair[1], default=None)
            found[kind, group.name] = best or _why_not(packing, unit, kind, ranks)
    return found


def _options(packing: Packing, unit: int, kind: ShardingType, ranks: Bools) -> list[Option]:
    space, shardings = packing.space, packing.shardings
    whole = np.flatnonzero(ranks & shardings.whole.allowed[unit, space.pool]).tolist()
    options = [shardings.whole.option(unit, rank) for rank in whole]
    prices = Prices(
        np.full(len(space.pool_size), 1 / len(space.room)), np.zeros(len(space.pool_size))
    )
    for cutting in (cutting for cutting in shardings.cuttings if cutting.kind is kind):
        # Halve towards the lowest level that the type can keep to.
        low, high, level_us = packing.level_us, UNLIMITED_US, UNLIMITED_US
        for _ in range(_HALVINGS):
            room = packing.room(unit, level_us, prices)
            room = room._replace(bytes=room.bytes * ranks, insist=True)
            proposed = space.options(unit, cutting.propose(unit, room))
            options += proposed
            peaks = [max(times.values()) for o in proposed if (times := packing.times_with(o))]
            if peaks and min(peaks) <= level_us:
                high = min(peaks)
            else:
                low = level_us
            if high <= low * 1.001:
                break
            level_us = (low + high) / 2
    return options


def _why_not(packing: Packing, unit: int, kind: ShardingType, ranks: Bools) -> str:
    space, whole = packing.space, packing.shardings.whole
    if space.colocated[unit] and kind is not ShardingType.TABLE_WISE:
        return "a colocated table is cut only where it cannot be whole"
    if kind is ShardingType.ROW_WISE and ranks.sum() == 1:
        return "the group has one rank for it, so its rows would have to span groups"
    needed = format_bytes(int(whole.bytes[unit, space.pool[ranks.argmax()]]))
    free = packing.free[ranks].clip(min=0)
    if kind is ShardingType.TABLE_WISE:
        return f"it needs {needed}, and the emptiest rank has {format_bytes(int(free.max()))} free"
    if kind is ShardingType.DATA_PARALLEL:
        return f"a copy needs {needed}, and no two ranks have that free"
    left = format_bytes(int(free.sum()))
    if free.sum() < whole.bytes[unit, space.pool[ranks.argmax()]]:
        return f"it needs {needed} and more when cut, and the ranks have {left} free"
    return f"no shards were found that fit the gaps in the {left} that the ranks have free"
