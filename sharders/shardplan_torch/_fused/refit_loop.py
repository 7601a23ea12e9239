"""The compiled search for the scale and bias that fit each row best, by least squares.

A turn rounds a row to codes, and fits a line to those. Each of a few starts gets one turn, and the
best of them some more. The vectors run across rows, so no sum is reordered: a row gets the same
bytes on any processor, and beside any other rows.
"""

import math
from functools import cache
from typing import Any

import numba
import numpy as np
from numpy import float32, uint64

from shardplan_torch._fused import jit
from shardplan_torch._fused.slots import Array

_LANES, _MORE_TURNS = 32, 3
#: The parts of a row's range that each start leaves out, below and above, in steps. The first is
#: min-max.
_STARTS = ((0.0, 0.0), (0.35, 0.35), (0.6, 0.1), (0.1, 0.6), (0.65, 0.65))
# Where each figure's lanes start in the one array that has them all, which lets LLVM vectorize.
(
    _SCALE, _BIAS, _INVERSE, _BEST_SCALE, _BEST_BIAS, _BEST_GUESS, _OLD_SQUARES,
    _CODES, _CODE_SQUARES, _ERRORS, _PRODUCTS, _SQUARES, _VALUES,
) = range(0, 13 * _LANES, _LANES)  # fmt: skip
# Less by more than the rounding of a sum of squares.
_CLEARLY_LESS = 1 - 1e-4


@jit.called
def _turn(work: Array, columns: int, top: float32) -> None:
    """Sums up the errors of each lane's scale and bias, and keeps the best line that fits."""
    for lane in range(_LANES):
        work[_INVERSE + lane] = float32(1) / work[_SCALE + lane]
    work[_CODES:_VALUES] = 0
    for column in range(columns):
        first = uint64(_VALUES + column * _LANES)
        for lane in range(_LANES):
            value, scale, bias = work[first + uint64(lane)], work[_SCALE + lane], work[_BIAS + lane]
            code = _code(value, bias, work[_INVERSE + lane], top)
            error = value - (code * scale + bias)
            work[_CODES + lane] += code
            work[_CODE_SQUARES + lane] += code * code
            work[_ERRORS + lane] += error
            work[_PRODUCTS + lane] += error * code
            work[_SQUARES + lane] += error * error
    count = float32(columns)
    for lane in range(_LANES):
        codes, errors = work[_CODES + lane], work[_ERRORS + lane]
        spread = max(count * work[_CODE_SQUARES + lane] - codes * codes, float32(1))
        slope = (count * work[_PRODUCTS + lane] - codes * errors) / spread
        shift = (errors - slope * codes) / count
        guess = work[_SQUARES + lane] - slope * work[_PRODUCTS + lane] - shift * errors
        if guess < work[_BEST_GUESS + lane]:
            work[_BEST_GUESS + lane] = guess
            work[_BEST_SCALE + lane] = work[_SCALE + lane] + slope
            work[_BEST_BIAS + lane] = work[_BIAS + lane] + shift


@jit.inlined
def _code(value: float32, bias: float32, inverse: float32, top: float32) -> float32:
    code = np.rint((value - bias) * inverse)
    code = code if code > float32(0) else float32(0)
    return code if code < top else top


@jit.inlined
def _as_half(value: float32) -> float32:
    """The nearest FP16, as far as that is in range."""
    unit = math.ldexp(1.0, max(math.frexp(value)[1], -13) - 11)
    return float32(np.rint(value / unit) * unit)


@jit.called
def _fit(work: Array, columns: int, top: float32, lines: Array) -> None:
    """Leaves each lane's scale and bias, as FP16 has them, with their sum of squared errors."""
    work[_BEST_GUESS:_OLD_SQUARES] = np.inf
    for below, above in _STARTS:
        for lane in range(len(lines) // 2):
            work[_SCALE + lane] = lines[2 * lane] * (1 - (below + above) / top)
            work[_BIAS + lane] = lines[2 * lane + 1] + lines[2 * lane] * below
        _turn(work, columns, top)
        for lane in range(_LANES * (below + above == 0)):
            work[_OLD_SQUARES + lane] = work[_SQUARES + lane]
    for turn in range(_MORE_TURNS + 1):
        for at in range(_INVERSE):
            best = work[_BEST_SCALE + at]
            work[at] = _as_half(best) if turn == _MORE_TURNS else best
        _turn(work, columns, top)


def _refit(values: Array, columns: int, bits: int, lines: Array, rows: Array) -> None:
    """Refits rows in place. `lines` has each row's scale and bias, and `rows` its bytes, whose last
    are the codes. Both come from min-max, and are replaced where the fit is nearer to the
    values."""
    count, top, per_byte = len(lines) // 2, float32(2**bits - 1), 8 // bits
    work, codes = np.zeros(_VALUES + columns * _LANES, float32), np.empty(columns, np.uint8)
    for first in range(0, count, _LANES):
        own = lines[2 * first : 2 * (first + _LANES)]
        for lane in range(len(own) // 2):
            row = values[(first + lane) * columns :]
            for column in range(columns):
                work[uint64(_VALUES + column * _LANES + lane)] = row[column]
        _fit(work, columns, top, own)
        for lane in range(len(own) // 2):
            if work[_SQUARES + lane] < work[_OLD_SQUARES + lane] * _CLEARLY_LESS:
                scale, bias = work[_SCALE + lane], work[_BIAS + lane]
                own[2 * lane], own[2 * lane + 1], inverse = scale, bias, work[_INVERSE + lane]
                row = values[(first + lane) * columns :]
                for column in range(columns):
                    codes[column] = np.int32(_code(row[column], bias, inverse, top))
                end = (first + lane + 1) * (len(rows) // count)
                _pack(codes, bits, rows[end - columns // per_byte : end])


@jit.inlined
def _pack(codes: Array, bits: int, out: Array) -> None:
    """Packs codes into bytes, lowest bits first. Each width has a loop of its own, which can be
    vectorized."""
    if bits == 8:
        for n in range(len(out)):
            out[n] = codes[n]
    elif bits == 4:
        for n in range(len(out)):
            out[n] = codes[2 * n] | codes[2 * n + 1] << 4
    else:
        for n in range(len(out)):
            low, high = (
                codes[4 * n] | codes[4 * n + 1] << 2,
                codes[4 * n + 2] | codes[4 * n + 3] << 2,
            )
            out[n] = low | high << 4


@cache
def compiled_refit() -> Any:
    return jit.compiled(_refit, jit.FLOATS, jit.INT, jit.INT, jit.FLOATS, numba.types.uint8[::1])
