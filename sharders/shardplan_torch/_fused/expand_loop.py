"""The compiled step for `inverse_indices`: it copies each pooled bag to the samples that have
it."""

from functools import cache
from typing import Any

import numba
import numpy as np
from numpy import uint64

from shardplan_torch._fused import jit
from shardplan_torch._fused.jit import INT
from shardplan_torch._fused.locate import item
from shardplan_torch._fused.lookup_loops import integers_at, numbers_at

_memcpy = numba.types.ExternalFunction("memcpy", INT(INT, INT, INT))
_memcmp = numba.types.ExternalFunction("memcmp", numba.types.intc(INT, INT, INT))


@cache
def compiled_expand() -> Any:
    types = (INT,) * _expand.__code__.co_argcount
    return jit.compiled(_expand, *types).get_overload(types)


def _expand(
    outputs: int,
    keys_at: int,
    firsts_at: int,
    edges_at: int,
    out: int,
    samples: int,
    width: int,
    itemsize: int,
    inverse_at: int,
    keys: int,
    index_bytes: int,
) -> bool:
    """Copies each bag to its samples, in place. Each output has its bags in the first rows of
    `out`. The names are those of `FusedPass.run`. False if an index is no bag. Neighbours with the
    same indices, as all of a user's features have, are copied together."""
    key_of, firsts = numbers_at(keys_at, outputs), numbers_at(firsts_at, outputs + 1)
    edges, row_bytes = numbers_at(edges_at, keys + 1), width * itemsize
    inverse, each = integers_at(inverse_at, keys * samples, index_bytes), samples * index_bytes
    chosen, first = np.empty(samples, np.int64), 0
    while first < outputs:
        key, last, moves = key_of[first], first + 1, 0
        bags = edges[key + 1] - edges[key]
        for sample in range(samples):
            chosen[sample] = bag = item(inverse, key * samples + sample)
            if uint64(bag) >= uint64(bags):
                return False
            moves += bag != sample
        while last < outputs and edges[key_of[last] + 1] - edges[key_of[last]] == bags:
            if _memcmp(inverse_at + key * each, inverse_at + key_of[last] * each, each):
                break
            last += 1
        start, size = out + firsts[first] * itemsize, (firsts[last] - firsts[first]) * itemsize
        if moves:
            kept = np.empty(bags * size, np.uint8)
            for bag in range(bags):
                _memcpy(kept.ctypes.data + bag * size, start + bag * row_bytes, size)
            for sample in range(samples):
                _memcpy(start + sample * row_bytes, kept.ctypes.data + chosen[sample] * size, size)
            kept[:1] = 0  # which keeps it alive until here
        first = last
    return True
