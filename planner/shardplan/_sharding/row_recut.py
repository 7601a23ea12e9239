"""The LP that moves the boundaries of all row-wise tables at once. Shards keep their ranks."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardplan._cost import RunningCost
from shardplan._schema import SHARD_ALIGNMENT
from shardplan._sharding.row_curve import Ends, RowCurve
from shardplan._space.highs import Program
from shardplan._space.milp import SCALE
from shardplan._space.space import Space

# A rank has memory to spare if one part in this many of its room is free, and these bytes more.
_SPARE_PARTS, _SPARE_BYTES = 1000, 64 * SHARD_ALIGNMENT
# The part of a rank's limits that is kept clear, for the solver's tolerances.
_ROUNDING = 1e-6


class CutTable(NamedTuple):
    """A row-wise table as it is cut now."""

    ends: Ends
    curve: RowCurve
    #: [class]
    row_bytes: list[int]


def move_boundaries(
    space: Space, tally: RunningCost, tables: dict[int, CutTable], forward: bool
) -> dict[int, Ends]:
    """Each unit's new ends, or nothing if the LP has no solution.

    A variable is how far one boundary moves, as a part of its segment.
    """
    rank_class, unit_us = space.rank_class, tally.makespan_us or 1.0
    program, clock = Program(), space.cost.ranks.clock
    makespan = program.variable(0, np.inf)
    program.costs[makespan] = 1
    time: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float, {makespan: -1.0}))
    size: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    margin: dict[int, int] = defaultdict(int)
    moves: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def keep_size(curve: RowCurve, rank: int, rows: int, growth: dict[int, float]) -> None:
        """Keeps a shard between no rows and as many as its kernel takes. One end alone has its
        range."""
        most = space.cost.ranks.max_count.item(rank)
        if len(growth) > 1 or most < curve.rows:
            spare = max(most * (1 - _ROUNDING) - rows, 0)
            program.row(
                growth, -rows / curve.rows, spare / curve.rows if most < curve.rows else np.inf
            )

    for unit, (ends, curve, row_bytes) in tables.items():
        start = 0
        grows: dict[int, float] = {}
        for (left, end), (right, _) in pairwise(ends):
            at = curve.segment(end if forward else end - 1)
            count, first = int(curve.counts[at]), curve.edges[at]
            move = program.variable((first - end) / count, (first + count - end) / count)
            moves[unit].append((move, count))
            for rank, sign in ((left, 1), (right, -1)):
                time_us, gather_us = curve.work[:, at, rank_class[rank]] * (sign / unit_us)
                program.costs[move] += gather_us
                time[clock.item(rank)][move] += time_us
                size[rank][move] += sign * count * row_bytes[rank_class[rank]]
                margin[rank] += row_bytes[rank_class[rank]] + SHARD_ALIGNMENT
            keep_size(curve, left, end - start, {move: count / curve.rows, **grows})
            grows, start = {move: -count / curve.rows}, end
        keep_size(curve, ends[-1][0], curve.rows - start, grows)
    idle = tally.time_us[~np.isin(clock, list(time))]
    program.row({makespan: 1}, low=idle.max(initial=0) / unit_us)
    # Rounding to whole rows needs a margin. A full rank can make one only by shedding rows.
    spare = tally.free > space.room // _SPARE_PARTS + _SPARE_BYTES
    can_shed = all(any(spare[rank] for rank, _ in table.ends) for table in tables.values())
    for rank, terms in time.items():
        program.row(terms, high=-tally.time_us[rank] / unit_us)
    for rank in size:
        room = space.room[rank] / SCALE + 1
        free = tally.free[rank] - margin[rank] - room * _ROUNDING
        free = max(free, 0) if tally.free[rank] >= 0 and not can_shed else free
        program.row({move: amount / room for move, amount in size[rank].items()}, high=free / room)
    values = program.solve(presolve="off").values
    if values is None:
        return {}
    return {
        unit: _moved(table.ends, [round(values[move] * count) for move, count in moves[unit]])
        for unit, table in tables.items()
    }


def _moved(ends: Ends, shifts: list[int]) -> Ends:
    moved, floor = [], 0
    for (rank, end), shift in zip(ends, [*shifts, 0], strict=True):
        floor = min(max(floor, end + shift), ends[-1][1])
        moved.append((rank, floor))
    return moved
