"""How many launchers and replicas a planned design needs."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache
from math import ceil, floor, inf, log10
from typing import NamedTuple

from shardplan._fleet.designs import Design
from shardplan._fleet.queues import MOST_LOAD, Process, Resource, Serving
from shardplan._schema import MOST_LAUNCHERS

#: The most launchers of a fleet without workers, and the most replicas of a rank.
MOST_MACHINES = 100_000


class Counts(NamedTuple):
    """With the spare machines. A fleet without workers has as many replicas as it may lose, and
    one more."""

    launchers: int
    replicas: int


class Target(NamedTuple):
    per_s: float
    p99_ms: float


class Scaling:
    """One design at any counts. Requests go to launchers, and to replicas, at random."""

    def __init__(self, design: Design, serving: Serving, spare: int) -> None:
        self.design, self.serving, self._spare = design, serving, spare
        self.most = (
            Counts(MOST_LAUNCHERS, MOST_MACHINES)
            if serving.worker
            else Counts(MOST_MACHINES, spare + 1)
        )

    def time_ms(self, counts: Counts, per_s: float, share: float = 0.99) -> float:
        """The p99, or another percentile, after the worst loss."""
        return max(self.serving.time_ms(*each, share) for each in self._rates(counts, per_s))

    def meets(self, counts: Counts, target: Target) -> bool:
        rates = self._rates(counts, target.per_s)
        return all(self.serving.time_ms(*each) <= target.p99_ms for each in rates)

    def _rates(self, counts: Counts, per_s: float) -> Iterator[tuple[float, float]]:
        """Of a launcher and of a worker, after each loss of launchers and replicas of one rank."""
        spare = self._spare
        for lost in range(spare + 1) if self.serving.worker else [spare]:
            yield per_s / (counts.launchers - lost), per_s / (counts.replicas - spare + lost)

    def busiest(self, counts: Counts) -> tuple[Resource, float]:
        """The resource that fills first after a loss, and the fleet's rate at which it does."""
        processes = zip((self.serving.launcher, self.serving.worker), counts, strict=True)
        limits = ((p.busiest, p.busiest.most_per_s * (n - self._spare)) for p, n in processes if p)
        return min(limits, key=lambda limit: limit[1])

    def most_per_s_at_all(self) -> float:
        """With the most machines that are allowed, whatever the p99."""
        return MOST_LOAD * self.busiest(self.most)[1] * (1 - 1e-9)

    def lowest_p99_ms(self, per_s: float) -> float:
        """With the most machines that are allowed."""
        return self.time_ms(self.most, per_s)

    def fewest(self, per_s: float) -> Counts:
        """Those that are not overloaded, whatever their p99."""

        def needed(process: Process | None) -> int:
            most_per_s = MOST_LOAD * process.busiest.most_per_s if process else inf
            return max(ceil(per_s / most_per_s * (1 - 1e-12)), 1) + self._spare

        return Counts(needed(self.serving.launcher), needed(self.serving.worker))

    def cheapest(self, target: Target, below: float) -> Counts | None:
        """The cheapest counts that meet the target, if their price is below this one."""
        price, best = self.design.price, None

        @cache
        def meets(launchers: int, replicas: int) -> bool:
            return self.meets(Counts(launchers, replicas), target)

        def search(launchers: int, low: int, high: int) -> None:
            """Of the counts with at least so many launchers, and from `low` to `high` replicas.
            More replicas never need more launchers, so one half's answer bounds the other's."""
            nonlocal best, below
            high = _last(low, high, lambda n: price(launchers, n) < below)
            most = _last(launchers, self.most.launchers, lambda n: price(n, low) < below)
            if high < low or most < launchers:
                return
            if not meets(launchers, low):
                if not meets(most, high):
                    return
                launchers = _first(launchers, most, lambda n: meets(n, high))
            high = _first(low, high, lambda n: meets(launchers, n))
            if price(launchers, high) < below:
                best, below = Counts(launchers, high), price(launchers, high)
            search(launchers + 1, middle := (low + high) // 2, high - 1)
            search(launchers + 1, low, middle - 1)

        search(*self.fewest(target.per_s), self.most.replicas)
        return best

    def most_per_s(self, counts: Counts, target: Target) -> float:
        """The highest rate at which counts that meet the target still meet its p99."""
        low, high = target.per_s, MOST_LOAD * self.busiest(counts)[1]
        while high > 1.005 * low:
            middle = (low * high) ** 0.5
            if self.meets(counts, target._replace(per_s=middle)):
                low = middle
            else:
                high = middle
        return max(to_digits(low, 3, floor), target.per_s)


def to_digits(value: float, digits: int, rounding: Callable[[float], int]) -> float:
    unit = 10.0 ** (floor(log10(value)) + 1 - digits)
    return float(f"{rounding(value / unit) * unit:.12g}")


def _first(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The least number for which it holds, as it does for `high`. That is mostly near `low`."""
    step = 1
    while low + step - 1 < high and not holds(low + step - 1):
        low, step = low + step, 2 * step
    return low + bisect_left(range(low, min(low + step - 1, high)), True, key=holds)


def _last(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The greatest number for which it holds, or one less than `low`."""
    return low - 1 + bisect_left(range(low, high + 1), True, key=lambda n: not holds(n))
