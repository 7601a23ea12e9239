"""Linear and integer programs, solved by HiGHS."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import highspy
import numpy as np

from shardplan._cost import Floats


def new_solver(**options: object) -> Any:
    solver = highspy.Highs()
    for name, value in {"output_flag": False, "parallel": "off", **options}.items():
        solver.setOptionValue(name, value)
    return solver


def is_optimal(solver: Any) -> bool:
    return bool(solver.getModelStatus() == highspy.HighsModelStatus.kOptimal)


class Outcome(NamedTuple):
    """What the solver found for a program."""

    #: The best solution found, if any.
    values: Floats | None
    #: No solution is below this. Infinite where there is provably none.
    bound: float


class Program:
    """A linear or integer minimisation, built a variable and a row at a time."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self._ranges: list[tuple[float, float]] = []
        self._integers: list[int] = []
        self._rows: list[tuple[Mapping[int, float], float, float]] = []

    def variable(self, low: float = 0.0, high: float = 1.0, *, integer: bool = False) -> int:
        index = len(self.costs)
        self.costs.append(0.0)
        self._ranges.append((low, high))
        if integer:
            self._integers.append(index)
        return index

    def row(self, terms: Mapping[int, float], low: float = -np.inf, high: float = np.inf) -> None:
        self._rows.append((terms, low, high))

    def solve(self, **options: object) -> Outcome:
        solver = new_solver(**options)
        low, high = np.array(self._ranges).T.copy()
        solver.addVars(len(low), low, high)
        solver.changeColsCost(len(low), np.arange(len(low), dtype=np.int32), np.array(self.costs))
        terms, row_low, row_high = zip(*self._rows, strict=True)
        starts = np.cumsum([0, *map(len, terms)], dtype=np.int32)
        indices = np.array([index for row in terms for index in row], dtype=np.int32)
        values = np.array([value for row in terms for value in row.values()], dtype=np.float64)
        added = solver.addRows(
            len(terms), np.array(row_low), np.array(row_high), len(values), starts, indices, values
        )
        if added == highspy.HighsStatus.kError:  # A coefficient beyond the solver's range.
            return Outcome(None, -np.inf)
        if self._integers:
            count = len(self._integers)
            integers = np.array(self._integers, dtype=np.int32)
            solver.changeColsIntegrality(count, integers, np.ones(count, dtype=np.uint8))
        solver.run()
        return self._outcome(solver)

    def _outcome(self, solver: Any) -> Outcome:
        status, info = solver.getModelStatus(), solver.getInfo()
        if status == highspy.HighsModelStatus.kInfeasible:
            return Outcome(None, np.inf)
        stopped = status == highspy.HighsModelStatus.kSolutionLimit
        if not (stopped or is_optimal(solver)):
            return Outcome(None, -np.inf)
        found = info.primal_solution_status == highspy.kSolutionStatusFeasible
        return Outcome(
            np.array(solver.getSolution().col_value) if found else None,
            info.mip_dual_bound if self._integers else info.objective_function_value,
        )
