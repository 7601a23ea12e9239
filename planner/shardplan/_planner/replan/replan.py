"""The placement within a latency limit that copies the fewest bytes from an earlier one.

Two candidates are made: the earlier placement, mended by the moves that gain most for each byte;
and the best placement, with ranks renamed and tables sent back. Small requests then get the
integer program, over whole placements, small changes to the earlier splits, and both candidates.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from shardplan._cost import GONE, Floats, Ints, Option, Split, distinct
from shardplan._planner.replan.previous import PreviousPlacement
from shardplan._planner.replan.shift import allows, replace_lost_ranks, shifts
from shardplan._search import exact
from shardplan._search.exchange import Exchanger, Exchanges
from shardplan._search.improve import (
    LEAST_GAIN,
    OUTPUT_RANKS,
    SLOWEST_RANKS,
    SMOOTH,
    SmoothedLatency,
)
from shardplan._search.packing import Packing
from shardplan._search.place import best_option
from shardplan._search.solve import Found
from shardplan._sharding.base import by_offset
from shardplan._space.milp import SCALE, Formulation

#: New options for one unit or two.
Move = list[tuple[int, Option]]
# Mending gets one move for each unit and this many more, up to a limit.
_EXTRA_MOVES, _MOST_MOVES = 100, 3000
# A move considers shifts of this many of a rank's units.
_UNITS_SHIFTED = 3
# Sending one unit back may make room for another, so this is done in several passes.
_RETURN_PASSES = 4
# The integer program is tried up to this many (unit, rank) pairs, and searches this many nodes.
_MOST_PAIRS, _MOST_NODES = 400, 300


def replan(best: Found, previous: PreviousPlacement, limit_us: float) -> Packing:
    return _Replanner(best, previous, limit_us * (1 + 1e-12)).run()


class _Replanner:
    """One replan: the best placement, the earlier one, and the limit on the latency."""

    def __init__(self, best: Found, previous: PreviousPlacement, limit_us: float) -> None:
        self._best, self._previous, self._limit_us = best, previous, limit_us
        self._shardings, self._space = best.packing.shardings, best.packing.space
        self._before = [previous.split(members[0]) for members in self._space.members]
        self._kept = self._keep()
        self._size = self._shardings.whole.least_bytes
        self._old_rank = np.array(
            [s.shards[0].rank if s and len(s.shards) == 1 else GONE for s in self._before] + [GONE]
        )

    def run(self) -> Packing:
        mended = self._mended()
        candidates = [mended] if mended else []
        if not mended or mended.options != self._kept:
            candidates.append(self._renamed())
            for packing in candidates:
                self._send_back(packing)
            candidates += self._solved(candidates)
        return min(candidates, key=lambda packing: (self._total(packing), packing.latency_us))

    def _moved(self, unit: int, option: Option) -> int:
        pairs = zip(self._space.members[unit], option.splits, strict=True)
        return sum(self._previous.moved(table, split) for table, split in pairs)

    def _total(self, packing: Packing) -> int:
        return self._previous.total_moved(packing.splits())

    def _keep(self) -> list[Option | None]:
        """Each unit where it was, if that is still allowed."""
        space, whole = self._space, self._shardings.whole
        kept: list[Option | None] = [None] * len(self._before)
        cut = []
        for unit, split in enumerate(self._before):
            if split is None or any(shard.rank == GONE for shard in split.shards):
                continue
            rank = split.shards[0].rank
            if len(split.shards) > 1 and not space.colocated[unit]:
                if allows(self._shardings, unit, split):
                    cut.append((unit, [split]))
            elif whole.ranks(unit)[rank]:
                kept[unit] = whole.option(unit, rank)
        for (unit, _), option in zip(cut, space.options_of(cut), strict=True):
            kept[unit] = option
        return kept

    def _mended(self) -> Packing | None:
        """The earlier placement, changed until it fits and is within the limit, if it can be."""
        packing = Packing(self._shardings, self._kept)
        target_us = self._best.packing.makespan_us
        for unit in np.argsort(-self._size, kind="stable").tolist():
            if packing.options[unit] is None:
                split = None if self._space.colocated[unit] else self._before[unit]
                option = replace_lost_ranks(packing, unit, split) if split else None
                # With no room anywhere it goes where the best plan has it, and others make way.
                option = option or best_option(packing, unit, target_us, self._best.prices).option
                option = option or self._best.packing.options[unit]
                assert option is not None
                packing.put(unit, option)
        exchanger, smoothed = Exchanger(packing), SmoothedLatency(packing, SMOOTH)
        for _ in range(min(_EXTRA_MOVES + len(self._kept), _MOST_MOVES)):
            if packing.free.min() < 0:
                moved = self._relieve(packing, exchanger)
            elif packing.latency_us > self._limit_us:
                moved = self._speed_up(packing, exchanger, smoothed)
            else:
                return packing if packing.fits else None
            if not moved:
                break
        return None

    def _relieve(self, packing: Packing, exchanger: Exchanger) -> bool:
        """One move that takes bytes off the fullest rank."""
        rank = int(packing.free.argmin())
        exchanges = exchanger.around(rank)
        moves = [*self._best_exchange(packing, exchanges, exchanges.relief(packing))]
        # A table that grew comes first: its new rows must be loaded wherever they go.
        units = packing.units_on(rank)
        units.sort(key=lambda unit: (-self._moved_now(packing, unit), -self._size[unit]))
        moves += [[(u, o)] for u in units[:_UNITS_SHIFTED] for o in shifts(packing, u, rank, 0)]
        return self._take_best(
            packing, moves, lambda: -float(packing.free.clip(max=0).sum()), np.inf
        )

    def _speed_up(self, packing: Packing, exchanger: Exchanger, smoothed: SmoothedLatency) -> bool:
        """One move that lowers the latency, around the slowest rank that has any."""
        excess_us = packing.latency_us - self._limit_us
        output_ranks = self._space.cost.ranks.output_ranks[:OUTPUT_RANKS]
        for rank in dict.fromkeys(packing.slowest_ranks(SLOWEST_RANKS) + output_ranks):
            exchanges = exchanger.around(rank)
            gain = np.minimum(-smoothed.changes(exchanges), excess_us)
            moves = [*self._best_exchange(packing, exchanges, gain)]
            moves += [[(u, o)] for u, o in self._recuts(packing, rank, excess_us)]

            def value() -> float:
                return smoothed.value() if not packing.overfull else np.inf

            if self._take_best(packing, moves, value, excess_us):
                return True
        return False

    def _recuts(
        self, packing: Packing, rank: int, excess_us: float
    ) -> Iterator[tuple[int, Option]]:
        """Other options for the rank's heaviest units."""
        for unit in packing.heaviest_on(rank, _UNITS_SHIFTED):
            options = shifts(packing, unit, rank, excess_us)
            old = packing.take(unit)
            anew = best_option(
                packing, unit, self._best.packing.makespan_us, self._best.prices
            ).option
            packing.put(unit, old)
            yield from ((unit, o) for o in (*options, anew, self._best.packing.options[unit]) if o)

    def _best_exchange(
        self, packing: Packing, exchanges: Exchanges, gain: Floats | Ints
    ) -> Iterator[Move]:
        """The exchange that gains most for each byte that it adds to the copying, if any gains."""
        sizes, old = np.append(self._size, 0), self._old_rank

        def added_bytes(units: Ints, source: Ints | int, target: Ints | int) -> Ints:
            leaving = np.where(old[units] == source, sizes[units], 0)
            return np.asarray(leaving - np.where(old[units] == target, sizes[units], 0))

        here, there = exchanges.rank, exchanges.other_rank
        added = added_bytes(exchanges.own[:, None], here, there)
        worth = gain / np.maximum(added + added_bytes(exchanges.other, there, here), 1)
        if worth.size and worth.max() > 0:
            yield exchanges.changes(packing, int(worth.argmax()))

    def _moved_now(self, packing: Packing, unit: int) -> int:
        option = packing.options[unit]
        return self._moved(unit, option) if option else 0

    def _take_best(
        self, packing: Packing, moves: list[Move], value: Callable[[], float], enough: float
    ) -> bool:
        """Make the move that lowers `value` most for each byte, counting no gain over `enough`."""
        before, best, best_worth = value(), None, (0.0, 0.0)
        for move in moves:
            undo = packing.replace(move)
            gain, latency_us = min(before - value(), enough), packing.latency_us
            packing.replace(undo)
            more = sum(self._moved(*new) for new in move) - sum(self._moved(*old) for old in undo)
            worth = gain / max(more, 1), -latency_us
            if gain > LEAST_GAIN * before and worth > best_worth:
                best, best_worth = move, worth
        packing.replace(best or ())
        return best is not None

    def _renamed(self) -> Packing:
        """The best placement, with like ranks exchanged so that each keeps most of its bytes."""
        space, packing = self._space, self._best.packing
        if space.stock:  # Its row-wise shards must stay on rising ranks.
            return packing.copy()
        users = [column.tobytes() for column in space.patterns.T]
        _, like = distinct(zip(space.cost.ranks.site, space.room, users, strict=True))
        shared: Counter[tuple[int, int]] = Counter()
        for split, option in zip(self._before, packing.options, strict=True):
            if split and option:
                for old, (rank, _, size) in zip(split.shards, option.loads, strict=False):
                    if old.rank != GONE and like[old.rank] == like[rank]:
                        shared[rank, old.rank] += size
        names: dict[int, int] = {}
        unused = dict.fromkeys(range(len(like)))
        for (rank, name), _ in shared.most_common():
            if rank not in names and name in unused:
                names[rank] = name
                del unused[name]
        for rank in range(len(like)):
            if rank not in names:
                names[rank] = next(name for name in unused if like[name] == like[rank])
                del unused[names[rank]]
        splits = {table: _renamed(split, names) for table, split in packing.splits().items()}
        return Packing.of(self._shardings, splits)

    def _send_back(self, packing: Packing) -> None:
        """Return units to where they were, the largest saving first, while the limit holds."""
        for _ in range(_RETURN_PASSES):
            saving = {
                unit: self._moved_now(packing, unit) - self._moved(unit, kept)
                for unit, kept in enumerate(self._kept)
                if kept and kept != packing.options[unit]
            }
            returned = False
            for unit in sorted((u for u in saving if saving[u] > 0), key=lambda u: -saving[u]):
                kept, away = self._kept[unit], packing.take(unit)
                back = kept is not None and packing.latency_with(kept) <= self._limit_us
                packing.put(unit, kept if kept and back else away)
                returned |= back
            if not returned:
                return

    def _solved(self, candidates: list[Packing]) -> list[Packing]:
        """The integer program's placement, if the request is small and one is found."""
        space, whole = self._space, self._shardings.whole
        if space.group_reach.sum() > _MOST_PAIRS:
            return []
        unit_bytes = max(min(map(self._total, candidates)), 1) / SCALE
        program, before = Formulation(space, self._limit_us), Packing(self._shardings, self._kept)
        for unit, kept in enumerate(self._kept):
            options = [kept, *(packing.options[unit] for packing in candidates)]
            options += [whole.option(unit, r) for r in np.flatnonzero(whole.ranks(unit)).tolist()]
            for rank in dict.fromkeys(load[0] for load in kept.loads) if kept else ():
                options += shifts(before, unit, rank, 0)
            for option in {option.splits: option for option in options if option}.values():
                cost = self._moved(unit, option) / unit_bytes
                if cost <= SCALE and (variable := program.offer(unit, option)) is not None:
                    program.costs[variable] = cost
        program.row(program.close(self._limit_us / SCALE), high=SCALE)
        values = program.solve(mip_max_nodes=_MOST_NODES, **exact.OPTIONS).values
        chosen = None if values is None else program.read(values)
        packing = Packing(self._shardings, chosen or ())
        return [packing] if packing.fits and packing.latency_us <= self._limit_us else []


def _renamed(split: Split, names: dict[int, int]) -> Split:
    shards = (shard._replace(rank=names[shard.rank]) for shard in split.shards)
    return Split(split.sharding_type, by_offset(shards))
