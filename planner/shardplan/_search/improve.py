"""Local search: vacate ranks, exchange units, move row cuts, and place busy units anew."""

from functools import partial

import numpy as np

from shardplan._cost import Floats
from shardplan._search.exchange import Exchanger, Exchanges
from shardplan._search.packing import Packing
from shardplan._search.place import best_option, cut_options, whole_option
from shardplan._search.recut import recut
from shardplan._space.space import Prices

#: The `squarings` of a `SmoothedLatency` that many slow ranks move, and of one near the latency.
SMOOTH, _SHARP = 6, 9
#: Exchanges are sought around this many of the slowest ranks, and of the output ranks.
SLOWEST_RANKS, OUTPUT_RANKS = 3, 2
# A larger model gets one more exchange for every two units, up to this many.
_MOST_EXTRA_EXCHANGES = 100
# Placing anew ends when one in this many of its steps, and at least so many, have failed in a row.
_STEPS_PER_FAILURE, _FEWEST_FAILURES = 6, 3
# It takes the slowest rank's busiest units from among this many.
_HEAVIEST = 3
# A unit is cut for targets these parts of the way from the makespan down to that of the others,
# which is taken to be between these parts of the makespan.
_TARGET_STEPS, _LOWEST_TARGET, _HIGHEST_TARGET = (0.0, 0.3, 1.0), 0.7, 0.97
#: A step counts only if it gains this part of the value that it lowers.
LEAST_GAIN = 1e-6


class SmoothedLatency:
    """The latency with its makespan smoothed to a p-norm, p = 2 ** `squarings`.

    The maximum does not move when one of several slowest ranks is relieved; this does. Squares
    and square roots, unlike exponentials, round alike on every processor.
    """

    def __init__(self, packing: Packing, squarings: int) -> None:
        self._packing, self._squarings = packing, squarings
        self._clock = packing.space.cost.ranks.clock
        self._clocks = np.unique(self._clock)

    def value(self) -> float:
        packing = self._packing
        scale = packing.makespan_us or 1.0
        norm = self._root(self._power(packing.time_us[self._clocks] / scale).sum())
        return float(norm) * scale + packing.gather_us + packing.waits_us

    def changes(self, exchanges: Exchanges) -> Floats:
        """What each exchange would add. Infinite where it cannot be made."""
        scale = self._packing.makespan_us or 1.0
        powers = self._power(self._packing.time_us / scale)
        total = powers[self._clocks].sum()
        apart = self._clock[exchanges.other_rank] != self._clock[exchanges.rank]
        rest = np.maximum(total - powers[exchanges.rank] - powers[exchanges.other_rank] * apart, 0)
        after = self._power(exchanges.time_us / scale)
        after += self._power(exchanges.other_time_us / scale) * apart
        change = (self._root(rest + after) - self._root(total)) * scale + exchanges.gather_us
        return np.where(exchanges.fit, change, np.inf)

    def _power(self, ratio: Floats) -> Floats:
        # Clipped where the power would overflow, or slow down as a subnormal.
        reach = 1 + 200 / 2**self._squarings
        ratio = np.clip(ratio, 1 / reach, reach)
        for _ in range(self._squarings):
            ratio *= ratio
        return ratio

    def _root(self, total: Floats) -> Floats:
        for _ in range(self._squarings):
            total = np.sqrt(total)
        return total


def improve(packing: Packing, prices: Prices, enough_us: float, effort: int) -> Packing:
    """The best placement met. `effort` is about the number of steps of each kind."""
    recut(packing)
    best = packing.copy()
    exchanger = Exchanger(packing)
    smooth, sharp = SmoothedLatency(packing, SMOOTH), SmoothedLatency(packing, _SHARP)
    for step in (
        partial(_vacate, packing, prices),
        partial(_exchange, packing, smooth, exchanger),
        partial(_place_anew, packing, smooth, prices),
        partial(_exchange, packing, sharp, exchanger),
    ):
        if best.latency_us <= enough_us:
            break
        if step(effort):
            recut(packing)
            if packing.latency_us < best.latency_us:
                best = packing.copy()
    return best


def _vacate(packing: Packing, prices: Prices, effort: int) -> bool:
    """Empty the ranks that hold least, to save their starts. Returns whether any was emptied.

    No exchange does that, since it would gain only by moving a rank's last unit.
    """
    space, changed, failures = packing.space, False, 0
    costly = np.flatnonzero(~packing.idle & (space.start_us[space.rank_class] > 0))
    held = (space.room - packing.free)[costly]
    for rank in costly[held.argsort(kind="stable")].tolist():
        units = packing.units_on(rank)
        if failures >= _FEWEST_FAILURES or len(units) > effort or (~packing.idle).sum() == 1:
            break
        before_us, target_us = packing.latency_us, packing.makespan_us
        old = [(unit, packing.take(unit)) for unit in units]
        for unit in sorted(units, key=lambda unit: -packing.shardings.whole.least_bytes[unit]):
            if option := best_option(packing, unit, target_us, prices).option:
                packing.put(unit, option)
        if packing.fits and packing.latency_us < before_us * (1 - LEAST_GAIN):
            changed = True
            continue
        failures += 1
        for unit, option in old:
            if packing.options[unit]:
                packing.take(unit)
            packing.put(unit, option)
    return changed


def _exchange(
    packing: Packing, smoothed: SmoothedLatency, exchanger: Exchanger, effort: int
) -> bool:
    """Make the best exchange around one rank after another. Returns whether any was made."""
    output_ranks = list(dict.fromkeys(packing.space.cost.ranks.output_ranks))[:OUTPUT_RANKS]
    stuck: set[int] = set()
    value, changed = smoothed.value(), False
    for _ in range(2 * effort + min(len(packing.options) // 2, _MOST_EXTRA_EXCHANGES)):
        ranks = packing.slowest_ranks(SLOWEST_RANKS) + output_ranks
        rank = next((rank for rank in ranks if rank not in stuck), None)
        if rank is None or len(packing.free) == 1:
            break
        exchanges = exchanger.around(rank)
        changes = smoothed.changes(exchanges)
        best = int(changes.argmin())
        stuck.add(rank)
        if changes.item(best) < -LEAST_GAIN * value:
            undo = packing.replace(exchanges.changes(packing, best))
            if (after := smoothed.value()) < value and not packing.overfull:
                value, changed = after, True
                stuck -= {rank, exchanges.other_rank.item(best % len(exchanges.other))}
            else:
                packing.replace(undo)
    return changed


def _place_anew(packing: Packing, smoothed: SmoothedLatency, prices: Prices, effort: int) -> bool:
    """Try the slowest rank's heaviest and smallest units, and those that are cut the most."""
    tried: set[int] = set()
    changed, failures = False, 0
    for step in range(effort):
        unit = (_heaviest, _smallest, _heaviest, _most_cut)[step % 4](packing, tried)
        unit = _most_cut(packing, tried) if unit is None else unit
        if unit is None:
            continue
        tried.add(unit)
        better = _place_better(packing, smoothed, unit, prices)
        changed, failures = changed or better, 0 if better else failures + 1
        if failures > max(effort // _STEPS_PER_FAILURE, _FEWEST_FAILURES):
            break
    return changed


def _heaviest(packing: Packing, tried: set[int]) -> int | None:
    heaviest = packing.heaviest_on(int(packing.time_us.argmax()), _HEAVIEST)
    return next((u for u in heaviest if u not in tried and packing.shardings.cuttable[u]), None)


def _smallest(packing: Packing, tried: set[int]) -> int | None:
    """The slowest rank's smallest unit, which if cut is likeliest to fit in other ranks' gaps."""
    whole, units = packing.shardings.whole, np.flatnonzero(packing.rank == packing.time_us.argmax())
    units = units[packing.shardings.cuttable[units] & ~np.isin(units, list(tried))]
    return int(units[whole.bytes[units, 0].argmin()]) if len(units) else None


def _most_cut(packing: Packing, tried: set[int]) -> int | None:
    """The unit whose shards add most to the gather."""
    least = packing.shardings.whole.gather_us.min(axis=1)
    waste = {
        unit: option.gather_us - least[unit]
        for unit in np.flatnonzero(packing.rank < 0).tolist()
        if unit not in tried and (option := packing.options[unit])
    }
    return max(waste, key=lambda unit: waste[unit], default=None)


def _place_better(packing: Packing, smoothed: SmoothedLatency, unit: int, prices: Prices) -> bool:
    value, makespan_us = smoothed.value(), packing.makespan_us
    best = old = packing.take(unit)
    others_us = packing.makespan_us
    whole = whole_option(packing, unit, others_us, prices)
    options = [whole] if whole else []
    floor_us = min(max(others_us, _LOWEST_TARGET * makespan_us), _HIGHEST_TARGET * makespan_us)
    for part in _TARGET_STEPS:
        found = cut_options(packing, unit, makespan_us + part * (floor_us - makespan_us), prices)
        options += found
        if not found:
            break
    for option in options:
        packing.put(unit, option)
        if not packing.overfull and (after := smoothed.value()) < value * (1 - LEAST_GAIN):
            best, value = option, after
        packing.take(unit)
    packing.put(unit, best)
    return best is not old
