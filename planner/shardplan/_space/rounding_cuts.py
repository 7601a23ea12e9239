"""Limits that count lumps: a rank with room for 2.9 of them holds only two.

Whatever the size `g`, the pieces on a rank hold at most `floor(room / g)` whole `g`s between them.
This matters where tables are larger than a rank: column-wise shards grow by whole padded words of
every row, so they leave gaps that the plain count of bytes would fill.
"""

import numpy as np

from shardplan._cost import Floats
from shardplan._space.space import Space

_MOST_LUMPS, _MOST_LIMITS = 6, 2
# A limit is of use if it leaves a unit this much less room than its bytes do.
_LEAST_WASTE = 0.04


def lump_sizes(space: Space, smallest: Floats, weight: Floats) -> Floats:
    """[limit, pool]: the sizes worth counting in.

    `smallest[unit, pool]` is the least lump that a unit comes in without being cut by rows, and
    `weight[unit, pool]` how much it matters. For each count of lumps to a rank, the best size is
    the least that gives that count.
    """
    room = space.pool_most_room + 1.0
    counts = np.arange(1, _MOST_LUMPS + 1)[:, None]
    sizes = np.floor(room / (counts + 1)) + 1
    large = (smallest >= sizes[-1]).any(axis=1)
    smallest, weight = smallest[large], weight[large] * (smallest[large] < room)
    filled = np.floor(smallest / sizes[:, None]) / counts[:, None]
    waste = filled * room / np.maximum(smallest, 1) - 1
    scores = (np.where(waste > _LEAST_WASTE, waste, 0) * weight).sum(axis=1)
    best = np.argsort(-scores, axis=0, kind="stable")[:_MOST_LIMITS]
    useful = np.take_along_axis(scores, best, axis=0).any(axis=1)
    return np.asarray(np.take_along_axis(sizes, best, axis=0)[useful])
