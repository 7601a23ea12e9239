"""The integer program of a whole placement, to which each sharding type adds its variables."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from shardplan._cost import Call, Floats, Option
from shardplan._space.highs import Program
from shardplan._space.space import Space

# Rows are scaled to about this, which puts the solver's absolute tolerances near 1e-10 of them.
SCALE = 1e3
# A kernel call's output is counted in this many parts of its limit.
_OUTPUT_PARTS = 2**16
# Stands for a call that no variable asks for by name.
_OTHER_WIDTH = -1


class Selector(NamedTuple):
    """One way to place a unit in the program. A solution selects exactly one for each unit."""

    #: The binary variable that is 1 when the unit is placed this way.
    variable: int
    #: The placement in a solution, if it stands for one.
    read: Callable[[Floats], Option | None]


class Formulation(Program):
    """The integer program of a placement. Sharding types add to it, and `close` ends it."""

    def __init__(self, space: Space, max_makespan_us: float) -> None:
        super().__init__()
        self.space = space
        #: No rank of a solution that is worth having is slower than this.
        self.max_makespan_us = max_makespan_us
        self.selectors: dict[int, list[Selector]] = defaultdict(list)
        self._time: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._bytes: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._gather: dict[int, float] = defaultdict(float)
        self._elements: dict[tuple[int, Call], dict[int, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._calls: dict[tuple[int, Call], int] = {}
        self._trips: dict[tuple[int, int], int] = {}

    def use(self, variable: int, rank: int, time_us: float, size: float, gather_us: float) -> None:
        """Charge a rank's time and bytes, and the gather, this much times the variable."""
        self._time[self.space.cost.ranks.clock.item(rank)][variable] += time_us
        self._bytes[rank][variable] += size
        self._gather[variable] += gather_us

    def needs_call(self, variable: int, rank: int, call: Call, most: float = 1) -> None:
        """The variable, which is at most `most`, is 0 unless the rank pays for this call."""
        if (rank, call) not in self._calls:
            made = self._calls[rank, call] = self.variable(integer=True)
            cost = self.space.cost
            at = call[0], cost.ranks.site[rank]
            self.use(made, rank, cost.launch_us[at], 0, cost.start_us[at])
            self.needs_any_call(made, rank, call[0])
        self.row({variable: 1, self._calls[rank, call]: -most}, high=0)

    def fills_call(self, variable: int, rank: int, call: Call, elements: float) -> None:
        """Add this much times the variable to the call's output on the rank."""
        if self.space.large_outputs:
            self._elements[rank, call][variable] += elements

    def needs_any_call(self, variable: int, rank: int, module: int) -> None:
        """Keeps the variable at 0 unless the rank pays for the module's round trip and some
        call."""
        if (rank, module) not in self._trips:
            cost, trip = self.space.cost, self.variable(integer=True)
            self._trips[rank, module] = trip
            self.use(trip, rank, cost.trip_us[module, cost.ranks.site[rank]], 0, 0)
            self.needs_call(self.variable(), rank, (module, _OTHER_WIDTH, ()))
        self.row({variable: 1, self._trips[rank, module]: -1}, high=0)

    def offer(self, unit: int, option: Option) -> int | None:
        """Add an option for a unit, and give its variable. None if it is too slow or too large."""
        space = self.space
        for rank, time_us, size in option.loads:
            call_us = space.first_call_us[space.rank_class[rank]]
            if size > space.room[rank] or time_us + call_us > self.max_makespan_us:
                return None
        variable = self.variable(integer=True)
        self._gather[variable] += option.gather_us
        for rank, time_us, size in option.loads:
            self.use(variable, rank, time_us, size, 0)
        for rank, call in dict.fromkeys(option.calls):
            self.needs_call(variable, rank, call)
        for output in option.outputs:
            self.fills_call(variable, *output)
        self.selectors[unit].append(Selector(variable, lambda _: option))
        return variable

    def close(self, unit_us: float | None) -> Mapping[int, float]:
        """Add the shared rows. Given `unit_us`, returns the latency's terms in that unit."""
        for unit in range(len(self.space.members)):
            self.row({selector.variable: 1 for selector in self.selectors[unit]}, 1, 1)
        for (rank, module), trip in self._trips.items():
            calls = [v for (r, call), v in self._calls.items() if (r, call[0]) == (rank, module)]
            self.row({trip: -1, **dict.fromkeys(calls, 1)}, low=0)
        for rank, terms in self._bytes.items():
            # Half a byte over: sizes are whole, and a rank that is exactly full must pass.
            scale = SCALE / (self.space.room[rank] + 0.5)
            self.row({variable: size * scale for variable, size in terms.items()}, high=SCALE)
        for (rank, _), terms in self._elements.items():
            self._limit_output(terms, self.space.cost.ranks.max_count.item(rank))
        if unit_us is None:
            return {}
        makespan = self.variable(0, np.inf)
        self._gather[self.variable(1, 1)] = self.space.cost.fixed_us
        for terms in self._time.values():
            self.row({makespan: -1, **{v: time / unit_us for v, time in terms.items()}}, high=0)
        return {makespan: 1, **{v: gather / unit_us for v, gather in self._gather.items()}}

    def _limit_output(self, elements: Mapping[int, float], most: int) -> None:
        """Limits a kernel call's output, by a row scaled to whole numbers. Outputs are often powers
        of two, and so miss the limit by less than any tolerance.

        Counted in whole parts of the limit, rounded down, they miss it by a whole part.
        """
        part = (most + 1) // _OUTPUT_PARTS
        self.row({v: count // part for v, count in elements.items()}, high=_OUTPUT_PARTS - 1)

    def read(self, values: Floats) -> list[Option] | None:
        options = []
        for unit in range(len(self.space.members)):
            option = max(self.selectors[unit], key=lambda c: values[c.variable]).read(values)
            if option is None:
                return None
            options.append(option)
        return options
