"""A 64-bit hash of each stored row, by which a publisher tells that one has changed."""

from functools import cache
from typing import Any

import numba
import numpy as np
from numpy import uint64

from shardplan_torch._fused import jit
from shardplan_torch._fused.id_map import FACTORS
from shardplan_torch._fused.slots import Array

_FIRST_FACTOR, _SECOND_FACTOR = map(uint64, FACTORS)


def row_hashes(rows: Array) -> Array:
    """The hash of each uint8 row. Two rows that differ within only 8 aligned bytes never have the
    same hash."""
    words = np.zeros((len(rows), -(-rows.shape[1] // 8)), np.uint64)
    words.view(np.uint8)[:, : rows.shape[1]] = rows
    _loop()(words, hashes := np.empty(len(rows), np.uint64))
    return hashes


@cache
def _loop() -> Any:
    return jit.compiled(_hash, numba.types.uint64[:, ::1], numba.types.uint64[::1])


def _hash(words: Array, hashes: Array) -> None:
    for row in range(len(words)):
        mixed = uint64(0)
        for word in words[row]:
            mixed = (mixed ^ word) * _FIRST_FACTOR
            mixed = (mixed ^ mixed >> uint64(32)) * _SECOND_FACTOR
            mixed ^= mixed >> uint64(29)
        hashes[row] = mixed
