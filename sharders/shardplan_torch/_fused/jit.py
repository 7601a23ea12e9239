"""Compiles a function for one signature, at once, and keeps the result in Numba's cache."""

import hashlib
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from types import FunctionType
from typing import Any, TypeVar

import numba
import numpy.ma  # noqa: F401  # or a first call would, and a fork meanwhile inherit the import's lock
from numba.core.registry import cpu_target

from shardplan_torch._fused.slots import RANGE, SLOT

Function = TypeVar("Function", bound=Callable[..., Any])

BOOL, INT = numba.types.boolean, numba.types.int64
INTS, FLOATS = INT[::1], numba.types.float32[::1]
#: Integers of either size, so that one compiled form takes both. One of the two arrays is empty.
EITHER = numba.types.Tuple((numba.types.int32[::1], INTS))
SLOTS, RANGES = numba.from_dtype(SLOT)[::1], numba.from_dtype(RANGE)[::1]

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def called(function: Function, *, inline: bool = False, allocates: bool = False) -> Function:
    """Compiles a function that only compiled ones call. Unless it allocates, it counts no
    references."""
    options = {"no_cpython_wrapper": True, "forceinline": inline, "_nrt": allocates}
    jitted: Function = numba.njit(**options, **_OPTIONS)(function)
    return jitted


def inlined(function: Function) -> Function:
    return called(function, inline=True)


def allocating(function: Function) -> Function:
    return called(function, allocates=True)


def compiled(function: Any, *arguments: Any) -> Any:
    """`function` for these types of arguments and no others. It runs without the GIL.

    It may return only numbers: Numba crashes if Ctrl-C comes while it hands an array to Python.
    """
    # Numba's cache notices changes only in a function's own file, ignores NUMBA_BOUNDSCHECK, and
    # can mix up the forms of one function that two processes save at once. So each form of a
    # function is given a name, and thereby files, of its own.
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    processor = cpu_target.target_context.codegen().magic_tuple()
    form = repr((_sources(), constants, arguments, processor, numba.config.BOUNDSCHECK))
    named = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    named.__qualname__ = f"{function.__name__}_{hashlib.sha256(form.encode()).hexdigest()[:16]}"
    try:
        return numba.njit([arguments], nogil=True, cache=True, **_OPTIONS)(named)
    except Exception:  # no folder can be written, the disk is full, or a cached file is damaged
        return numba.njit([arguments], nogil=True, **_OPTIONS)(named)


@cache
def _sources() -> str:
    paths = sorted(files(__package__).iterdir(), key=lambda path: path.name)
    code = b"".join(path.read_bytes() for path in paths if path.name.endswith(".py"))
    return hashlib.sha256(code).hexdigest()
