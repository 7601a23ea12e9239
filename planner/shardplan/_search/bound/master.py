"""The master problem of column generation: an LP that mixes the responses, and gives new prices."""

import numpy as np

from shardplan._cost import Floats, Ints
from shardplan._search.bound.pricing import HELD, TIME, Duals, PricingProblem, PricingResponse
from shardplan._space.highs import is_optimal, new_solver
from shardplan._space.space import Space

# Overfilling memory costs this many times all the work, up to what HiGHS still takes as finite.
_PENALTY, _MOST_PENALTY = 100, 1e14
_PRIMAL_SIMPLEX = 4


def clocks(space: Space, counts: Ints) -> Ints:
    """[class]: how many clocks its time may run on. The launcher's classes have one together."""
    shared = space.cost.ranks.in_launcher[space.class_first]
    leads = space.class_clock == np.arange(len(shared))
    return np.asarray(np.where(shared, leads * counts[1, shared].any(), counts[1]))


class MasterProblem:
    """The master problem of one branch.

    It has a row for each resource of each rank class, one for each bucket of units, and one that
    asks for a start for each module. The first columns are the makespan and each class's ranks in
    use. Most others are one bucket's response to some prices.
    """

    def __init__(
        self, space: Space, pricing: PricingProblem, bucket: Ints, counts: Ints, low_us: float
    ) -> None:
        """Sets up the LP. `counts` has the fewest and the most ranks in use. The makespan is at
        least `low_us`."""
        ranks, self._space = clocks(space, counts), space
        self._pricing, self._bucket = pricing, bucket
        classes, buckets = self._classes, self._buckets = len(ranks), int(bucket.max()) + 1
        self._unit_us = max(low_us, 1e-3)
        #: [resource, class]: what counts as 1 in each row.
        self._units = pricing.capacity + 1
        self._units[HELD:] *= space.class_size
        self._units[TIME] = self._unit_us
        self._responses: list[PricingResponse] = []
        self._columns: list[tuple[int, int]] = []
        self._known: set[bytes] = set()
        self._values: Floats = np.zeros(0)
        self._grown = False
        self.value_us, self.makespan_us = np.inf, low_us
        #: [class]: the ranks whose starts the solution pays for, and the work that it has there.
        self.started, self.work_us = counts[0].astype(np.float64), np.zeros(classes)
        self._ranks = ranks
        self._solver = new_solver(presolve="off", simplex_strategy=_PRIMAL_SIMPLEX)
        limits = pricing.capacity / self._units
        limits[TIME] = -ranks * space.first_call_us / self._unit_us
        brought, limits[HELD:] = limits[HELD:].copy(), 0
        high = np.concatenate([limits.ravel(), np.ones(buckets), [np.inf]])
        low = np.concatenate(
            [np.full(limits.size, -np.inf), np.ones(buckets), [len(space.cost.call_us)]]
        )
        empty = np.zeros(0, dtype=np.int32)
        self._solver.addRows(len(low), low, high, 0, empty, empty, np.zeros(0))
        rows = np.arange(limits.size, dtype=np.int32)
        self._solver.addCol(
            1, low_us / self._unit_us, np.inf, classes, rows[:classes], -1.0 * ranks
        )
        for number, (fewest, most) in enumerate(counts.T.tolist()):
            own = np.append(rows[HELD * classes + number :: classes], np.int32(len(low) - 1))
            values, cost = np.append(-brought[:, number], 1), space.start_us[number] / self._unit_us
            self._solver.addCol(cost, fewest, most, len(own), own, values)
        # A further start on a rank that is in use already.
        self._solver.addCol(
            space.start_us.min() / self._unit_us, 0, np.inf, 1, own[-1:], values[-1:]
        )
        # Memory can be overfilled, at a price beyond any that a placement pays for it.
        work = np.where(np.isfinite(pricing.gather_us), pricing.gather_us, 0)
        work += np.where(pricing.whole[:, None], pricing.time_us, 0)
        work_us = (
            work.max(axis=1).sum() + space.first_call_us.max() + space.start_us @ space.class_size
        )
        count = limits.size - classes
        ones = np.ones(count)
        costs = min(_PENALTY * (1 + work_us / self._unit_us), _MOST_PENALTY) * ones
        self._solver.addCols(
            count, costs, 0 * ones, np.inf * ones, count, rows[:count], rows[classes:], -ones
        )
        self._first_column = 2 + classes + count

    def add(self, response: PricingResponse) -> None:
        pricing, classes, buckets = self._pricing, self._classes, self._buckets
        at, bucket = (
            (response.entry, response.rank_class),
            self._bucket[pricing.unit[response.entry]],
        )
        # Time goes on the row of its class's clock.
        cells = bucket * classes + response.rank_class
        time_cells = bucket * classes + self._space.class_clock[response.rank_class]
        used = [
            np.bincount(
                time_cells if resource == TIME else cells, amounts[at], buckets * classes
            ).reshape(-1, classes)
            / unit
            for resource, (amounts, unit) in enumerate(
                zip(pricing.amounts, self._units, strict=True)
            )
        ]
        costs = np.bincount(bucket, pricing.gather_us[at], buckets) / self._unit_us
        table = np.column_stack([*used, np.ones(buckets), costs, np.arange(buckets)])
        keys = [row.tobytes() for row in table]
        new = [index for index, key in enumerate(keys) if key not in self._known]
        if not new:
            return
        self._known.update(keys)
        self._columns += [(len(self._responses), index) for index in new]
        self._responses.append(response)
        self._grown = True
        values = table[new, :-2]
        rows = np.tile(np.arange(self._units.size + 1, dtype=np.int32), (len(new), 1))
        rows[:, -1] += np.array(new, dtype=np.int32)
        starts = np.arange(0, values.size, values.shape[1], dtype=np.int32)
        low, high = np.zeros(len(new)), np.full(len(new), np.inf)
        self._solver.addCols(
            len(new), costs[new], low, high, values.size, starts, rows.ravel(), values.ravel()
        )

    def solve(self) -> Duals | None:
        """The LP's new prices, or None if there was nothing new to solve or the solver gave up."""
        if not self._grown:
            return None
        self._grown = False
        self._solver.run()
        if not is_optimal(self._solver):
            return None
        solution = self._solver.getSolution()
        self._values = np.array(solution.col_value)
        self.value_us = self._solver.getObjectiveValue() * self._unit_us
        self.makespan_us = float(self._values[0]) * self._unit_us
        duals = np.maximum(-np.array(solution.row_dual[: self._units.size]), 0)
        duals = duals.reshape(self._units.shape) * self._unit_us / self._units
        duals[TIME] = duals[TIME, self._space.class_clock]
        self.started = self._values[1 : 1 + self._classes]
        spare_us = np.array(solution.row_value[: self._classes]) * self._unit_us
        self.work_us = spare_us + self._ranks * self.makespan_us
        return np.asarray(duals)

    def mixture(self) -> tuple[list[PricingResponse], Floats]:
        """The responses in use, and [response, bucket] the weight of each."""
        weights = np.zeros((len(self._responses), self._buckets))
        for column, value in zip(self._columns, self._values[self._first_column :], strict=False):
            weights[column] = value
        used = np.flatnonzero(weights.max(axis=1) > 1e-9)
        return [self._responses[index] for index in used], weights[used]
