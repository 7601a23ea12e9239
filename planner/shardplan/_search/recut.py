"""Move the cuts of all row-wise tables at once, by an LP, with each shard kept on its rank."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from shardplan._cost import Split
from shardplan._schema import SHARD_ALIGNMENT, ShardingType
from shardplan._search.packing import Packing
from shardplan._sharding.row_wise import Ends
from shardplan._space.highs import Program
from shardplan._space.space import Option

_MOST_PASSES = 8
_MOST_CUTS = 2000


def recut(packing: Packing) -> None:
    """Lower the latency, or mend ranks that are a few rows too full."""
    failures = 0
    for attempt in range(_MOST_PASSES):
        cuts = _row_wise(packing)
        if not cuts:
            return
        before, fitted = packing.latency_us, packing.fits
        ends = _solve(packing, cuts, forward=attempt % 2 == 0)
        changes = _options(packing, ends)
        undo = packing.replace(changes)
        if packing.fits and (packing.latency_us < before * (1 - 1e-9) or not fitted):
            failures = 0
            dropped = any(len(option.loads) < len(cuts[unit]) for unit, option in changes)
        else:
            packing.replace(undo)
            failures, dropped = failures + 1, False
        # In a pass a cut stays within one segment: that on one side of it, then that on the other.
        curved = any(len(packing.shardings.rows.curve(unit).counts) > 1 for unit in cuts)
        if failures > 1 or not (curved or dropped):
            return


def _row_wise(packing: Packing) -> dict[int, Ends]:
    cuts, count = {}, 0
    for unit in np.flatnonzero(packing.rank < 0).tolist():
        option = packing.options[unit]
        if option and option.splits[0].kind is ShardingType.ROW_WISE and count < _MOST_CUTS:
            cuts[unit] = [(p.rank, p.row + p.rows) for p in option.splits[0].shards]
            count += len(option.loads)
    return cuts


def _solve(packing: Packing, cuts: dict[int, Ends], *, forward: bool) -> dict[int, Ends]:
    """Each variable is how far a cut moves, as a part of its segment."""
    rows, pool, unit_us = packing.shardings.rows, packing.space.pool, packing.level_us or 1.0
    program = Program()
    level = program.variable(0, np.inf)
    program.costs[level] = 1
    time: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float, {level: -1.0}))
    size: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    margin: dict[int, int] = defaultdict(int)
    moves: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for unit, ends in cuts.items():
        curve, start = rows.curve(unit), 0
        grows: dict[int, float] = {}
        for (left, end), (right, _) in pairwise(ends):
            at = curve.segment(end if forward else end - 1)
            count, first = int(curve.counts[at]), curve.edges[at]
            move = program.variable((first - end) / count, (first + count - end) / count)
            moves[unit].append((move, count))
            for rank, sign in ((left, 1), (right, -1)):
                time_us, gather_us = curve.work[:, at, pool[rank]] * (sign / unit_us)
                program.costs[move] += gather_us
                time[rank][move] += time_us
                size[rank][move] += sign * count * rows.row_bytes(unit, rank)
                margin[rank] += rows.row_bytes(unit, rank) + SHARD_ALIGNMENT
            if grows:
                program.row({move: count / curve.rows, **grows}, low=(start - end) / curve.rows)
            grows, start = {move: -count / curve.rows}, end
    idle = np.delete(packing.time_us, list(time))
    program.row({level: 1}, low=idle.max(initial=0) / unit_us)
    can_shed = _can_shed(packing, cuts)
    for rank, terms in time.items():
        program.row(terms, high=-packing.time_us[rank] / unit_us)
        room = packing.space.room[rank] / 1e3 + 1
        free = packing.free[rank] - margin[rank] - room * 1e-6
        # A rank that is full to the brim may stay as it is.
        free = max(free, 0) if packing.free[rank] >= 0 and not can_shed else free
        program.row({move: amount / room for move, amount in size[rank].items()}, high=free / room)
    values = program.solve(presolve="off").values
    if values is None:
        return {}
    return {
        unit: _moved(cuts[unit], [round(values[v] * n) for v, n in moves[unit]]) for unit in cuts
    }


def _can_shed(packing: Packing, cuts: dict[int, Ends]) -> bool:
    """Whether every table has a rank with memory to spare, to take what rounding needs."""
    spare = packing.free > packing.space.room // 1000 + 64 * SHARD_ALIGNMENT
    return all(any(spare[rank] for rank, _ in ends) for ends in cuts.values())


def _moved(ends: Ends, shifts: list[int]) -> Ends:
    moved, floor = [], 0
    for (rank, end), shift in zip(ends, [*shifts, 0], strict=True):
        floor = min(max(floor, end + shift), ends[-1][1])
        moved.append((rank, floor))
    return moved


def _options(packing: Packing, cuts: dict[int, Ends]) -> list[tuple[int, Option]]:
    shardings, changes = packing.shardings, []
    splits: list[tuple[int, tuple[Split]]] = []
    for unit, ends in cuts.items():
        split = shardings.rows.split(unit, ends)
        rank, last = split.shards[0].rank, ends[-1][1]
        if len(split.shards) > 1:
            splits.append((unit, (split,)))
        elif shardings.whole.allowed[unit, packing.space.pool[rank]]:
            changes.append((unit, shardings.whole.option(unit, rank)))
        else:  # It must keep a second shard.
            kept = [(ends[0][0], 1), (rank, last)]
            kept = [(rank, last - 1), ends[-1]] if rank == ends[0][0] else kept
            splits.append((unit, (shardings.rows.split(unit, kept),)))
    priced = packing.space.options_of(splits)
    return changes + [(unit, option) for (unit, _), option in zip(splits, priced, strict=True)]
