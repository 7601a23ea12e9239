"""Rounding cuts for the bound: a rank with room for 2.9 shards of some size holds only two.

For any divisor `d`, the sum of `floor(bytes / d)` over a rank's shards is at most
`floor(room / d)`. This matters where tables are larger than a rank. A column-wise shard grows by a
granule, which is one padded word of every row, so it leaves gaps that a count of bytes would fill.
"""

import numpy as np

from shardplan._cost import Floats
from shardplan._space.space import Space

# Divisors are tried that fit in a rank up to this many times, and this many of them are kept.
_MOST_PER_RANK, _MOST_CUTS = 6, 2
# A cut is of use if it leaves a unit this much less room than its bytes do.
_LEAST_WASTE = 0.04


def rounding_divisors(space: Space, smallest: Floats, weight: Floats) -> Floats:
    """[cut, class]: the divisors that tighten the bound most.

    `smallest[unit, class]` is a unit's granule, or all its bytes where it has none, and
    `weight[unit, class]` how much the unit matters. Of the divisors that fit in a rank equally
    often, the smallest is the best.
    """
    room = space.class_most_room + 1.0
    counts = np.arange(1, _MOST_PER_RANK + 1)[:, None]
    sizes = np.floor(room / (counts + 1)) + 1
    large = (smallest >= sizes[-1]).any(axis=1)
    smallest, weight = smallest[large], np.where(smallest[large] < room, weight[large], 0)
    filled = np.floor(smallest / sizes[:, None]) / counts[:, None]
    waste = filled * room / np.maximum(smallest, 1) - 1
    scores = (np.where(waste > _LEAST_WASTE, waste, 0) * weight).sum(axis=1)
    best = np.argsort(-scores, axis=0, kind="stable")[:_MOST_CUTS]
    useful = np.take_along_axis(scores, best, axis=0).any(axis=1)
    return np.asarray(np.take_along_axis(sizes, best, axis=0)[useful])
