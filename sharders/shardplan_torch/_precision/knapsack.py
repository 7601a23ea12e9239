"""The multiple-choice knapsack: one option for each item, at the least cost within a weight."""

import numpy as np

from shardplan._space.highs import Program
from shardplan_torch._fused.slots import Array

# HiGHS may pass a limit by its tolerance. Then it is given one that is lower by this part.
_MARGIN = 1e-5
# It cannot tell costs apart that are far below the largest. So it solves again without the large
# ones, if the cost has fallen below this part.
_FAR_BELOW = 0.01


def cheapest(costs: Array, weights: Array, limit: float) -> Array:
    """Each item's option, from `[item, option]` arrays in which one that is barred is infinite.
    If nothing is within the limit, it gives the lightest."""
    items = np.arange(len(costs))
    best: Array = np.lexsort((costs, weights))[:, 0]
    room = min(limit, np.finfo(float).max) - weights[items, best].sum()
    costs, weights = (x - x.min(1, keepdims=True) for x in (costs, weights))
    ceiling = np.inf
    while room > 0 and 0 < (cost := costs[items, best].sum()) < _FAR_BELOW * ceiling:
        ceiling, is_open = cost, (costs <= cost) & (weights <= room)
        for part in (1, 1 - _MARGIN):
            found = _solve(costs / cost, weights / room, is_open, part)
            if found is not None and weights[items, found].sum() <= room:
                best = found
                break
    return best


def _solve(costs: Array, weights: Array, is_open: Array, limit: float) -> Array | None:
    program, variables = Program(), np.full(costs.shape, -1)
    for item, row in enumerate(is_open):
        variables[item, row] = own = [program.variable(integer=True) for _ in range(row.sum())]
        program.row(dict.fromkeys(own, 1), 1, 1)
    program.costs[:] = (1e3 * costs[is_open]).tolist()
    program.row(dict(enumerate((1e3 * weights[is_open]).tolist())), high=1e3 * limit)
    if (values := program.solve().values) is None:
        return None
    return np.asarray(np.where(is_open, values[variables], 0).argmax(1))
