"""All moves and swaps of whole units between one rank and the others, priced at once."""

from typing import NamedTuple

import numpy as np

from shardplan._cost import Bools, Floats, Ints, Option, distinct
from shardplan._search.packing import Packing

# One call looks at this many units of the rank, and of the others. The next call takes other ones.
_MOST_OWN, _MOST_OTHERS = 24, 192


class Exchanges(NamedTuple):
    """Candidate swaps, [own, other]: a unit of one rank, or none, for one elsewhere, or none."""

    rank: int
    #: Units; -1 is none.
    own: Ints
    other: Ints
    other_rank: Ints
    allowed: Bools
    #: The two ranks, and the gather's change, after the exchange.
    time_us: Floats
    other_time_us: Floats
    free: Ints
    other_free: Ints
    gather_us: Floats

    @property
    def fit(self) -> Bools:
        return self.allowed & (self.free >= 0) & (self.other_free >= 0)

    def relief(self, packing: Packing) -> Ints:
        """The bytes of overflow that each would remove, where the rank is overfull."""
        before = packing.free[self.rank] + packing.free[self.other_rank].clip(max=0)
        after = self.free.clip(max=0) + self.other_free.clip(max=0)
        return np.where(self.allowed, after - before, 0)

    def changes(self, packing: Packing, flat_index: int) -> list[tuple[int, Option]]:
        i, j = divmod(flat_index, len(self.other))
        moves = (self.own.item(i), self.other_rank.item(j)), (self.other.item(j), self.rank)
        return [(u, packing.shardings.whole.option(u, rank)) for u, rank in moves if u >= 0]


class Exchanger:
    """Lists and prices the exchanges around any rank of one packing."""

    def __init__(self, packing: Packing) -> None:
        self._packing, self._looks = packing, 0
        space, whole = packing.space, packing.shardings.whole
        # A last row of zeros stands for no unit.
        self._time, self._bytes, self._gather = (
            np.vstack([values, 0 * values[:1]])
            for values in (whole.time_us, whole.bytes, whole.gather_us)
        )
        self._allowed = np.vstack([whole.allowed, np.ones_like(whole.allowed[:1])])
        self._patterns = np.vstack([space.patterns, np.ones_like(space.patterns[:1])])
        self._pattern = np.append(space.pattern, -1)
        firsts, call = distinct(space.calls)
        self._calls, self._call = [space.calls[unit] for unit in firsts], np.append(call, -1)

    def around(self, rank: int) -> Exchanges:
        packing, rank_class = self._packing, self._packing.space.rank_class
        self._looks += 1
        own = np.append(self._some(packing.rank == rank, _MOST_OWN), -1)[:, None]
        units = self._some((packing.rank != rank) & (packing.rank >= 0), _MOST_OTHERS)
        ranks = np.delete(np.arange(len(rank_class)), rank)
        other = np.concatenate([units, np.full(len(ranks), -1)])
        there = np.concatenate([packing.rank[units], ranks])
        here_class, there_class = rank_class[rank], rank_class[there]

        def change_here(values: Floats) -> Floats:
            return np.asarray(values[other, here_class] - values[own, here_class])

        def change_there(values: Floats) -> Floats:
            return np.asarray(values[own, there_class] - values[other, there_class])

        allowed = self._allowed[own, there_class] & self._patterns[self._pattern[own], there]
        allowed &= self._allowed[other, here_class] & self._patterns[self._pattern[other], rank]
        opens, closes = (
            np.array([*map(change, self._calls), np.zeros(len(rank_class))])
            for change in (packing.opening_us, packing.closing_us)
        )
        own_call, other_call = self._call[own], self._call[other]
        differ = own_call != other_call
        calls_here = np.where(differ, opens[other_call, rank] - closes[own_call, rank], 0)
        calls_there = np.where(differ, opens[own_call, there] - closes[other_call, there], 0)
        starts, stops = (
            np.array([*(packing.starting_us(call, n) for call in self._calls), 0 * opens[0]])
            for n in (0, 1)
        )
        started = starts[other_call, rank] - stops[own_call, rank]
        started = np.where(differ, started + starts[own_call, there] - stops[other_call, there], 0)
        here_us = change_here(self._time) + calls_here
        there_us = change_there(self._time) + calls_there
        shared = packing.space.cost.ranks.clock[there] == packing.space.cost.ranks.clock[rank]
        return Exchanges(
            rank,
            own[:, 0],
            other,
            there,
            allowed,
            packing.time_us[rank] + here_us + there_us * shared,
            packing.time_us[there] + there_us + here_us * shared,
            packing.free[rank] - change_here(self._bytes),
            packing.free[there] - change_there(self._bytes),
            change_here(self._gather) + change_there(self._gather) + started,
        )

    def _some(self, chosen: Bools, most: int) -> Ints:
        units = np.flatnonzero(chosen)
        stride = -(-len(units) // most) or 1
        return units[self._looks % stride :: stride]
