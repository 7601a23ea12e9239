"""The compiled search of an `IdMap`, which `locate` and MCH share. `id_map.py` explains it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numpy import uint64

from shardplan_torch._fused import jit
from shardplan_torch._fused.id_map import FACTORS, WINDOW, IdMap
from shardplan_torch._fused.jit import INT, INTS
from shardplan_torch._fused.slots import Array
from shardplan_torch._fused.vectors import LOOKAHEAD, pointer_to, prefetch, select

_FIRST_FACTOR, _SECOND_FACTOR = map(uint64, FACTORS)
# For `missing`: an id that is not in the map is its own row, and a negative one is not looked for.
_ITSELF = -1


def compiled_find(id_map: IdMap, missing: int) -> Callable[[Array], Array]:
    """`id_map.find` for a map of 64-bit ids."""
    loop = _find_loop()

    def find(ids: Array) -> Array:
        rows = ids.astype(np.int64)
        loop(rows, id_map.entries, id_map.homes, missing)
        return rows

    return find


@cache
def _find_loop() -> Any:
    return jit.compiled(_find, INTS, numba.types.uint64[:, ::1], INT, INT)


def _find(ids: Array, entries: Array, homes: int, missing: int) -> None:
    _search(ids, entries, homes, missing)


@jit.allocating  # as `carray` counts
def to_stored_rows(ids: Array, slot: Any) -> None:
    """Replaces ids with their rows in the order of a slot's table. It leaves -1 as it is."""
    start, shape = pointer_to(slot.map_address), (slot.map_places, 2)
    if slot.map_bits == 32:
        _search(ids, numba.carray(start, shape, np.uint32), slot.map_homes, _ITSELF)
    else:
        _search(ids, numba.carray(start, shape, np.uint64), slot.map_homes, _ITSELF)


@jit.inlined
def _search(ids: Array, entries: Array, homes: int, missing: int) -> None:
    """Replaces each id with its row, and fetches the entries of later ids meanwhile."""
    ones = uint64(np.iinfo(entries.dtype).max)
    bits, last = uint64(8 * entries.itemsize), uint64(len(entries) - WINDOW)
    for index in range(min(LOOKAHEAD, len(ids))):
        _fetch(entries, _home(_hash(ids[index], bits, ones), bits, homes))
    for index in range(len(ids)):
        if index + LOOKAHEAD < len(ids):
            _fetch(entries, _home(_hash(ids[uint64(index + LOOKAHEAD)], bits, ones), bits, homes))
        id_ = ids[index]
        wanted = _hash(id_, bits, ones)
        place = _home(wanted, bits, homes)
        while True:
            # Counting needs no branch, whereas the end of a loop would often be mispredicted.
            lower = uint64(0)
            for step in range(WINDOW):
                lower += uint64(entries[place + uint64(step), 0] < wanted)
            place = min(place + lower, last)
            if lower < WINDOW or place == last:
                break
        is_there = (entries[place, 0] == wanted) & (entries[place, 1] != ones)
        is_there &= (missing != _ITSELF) | (id_ >= 0)
        otherwise = id_ if missing == _ITSELF else missing
        ids[index] = select(is_there, np.int64(entries[place, 1]), otherwise)


@jit.inlined
def _hash(id_: int, bits: Any, ones: Any) -> Any:
    mixed = uint64(id_) * _FIRST_FACTOR & ones
    return (mixed ^ mixed >> (bits >> uint64(1))) * _SECOND_FACTOR & ones


@jit.inlined
def _home(hashed: Any, bits: Any, homes: int) -> Any:
    return (hashed >> bits - uint64(32)) * uint64(homes) >> uint64(32)


@jit.inlined
def _fetch(entries: Array, place: Any) -> None:
    address = np.int64(entries.ctypes.data) + np.int64(place) * 2 * entries.itemsize
    prefetch(address)
    prefetch(address + (2 * WINDOW - 1) * entries.itemsize)
