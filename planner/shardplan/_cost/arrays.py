"""The array types of the cost model and the search.

A comment such as `[table, group]` gives an array's axes.
"""

from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def distinct(keys: Iterable[Hashable]) -> tuple[list[int], Ints]:
    """Where each distinct key first occurs, and for every key, its number among those."""
    known: dict[Hashable, int] = {}
    first = [known.setdefault(key, position) for position, key in enumerate(keys)]
    firsts = list(known.values())
    return firsts, np.searchsorted(firsts, first)
