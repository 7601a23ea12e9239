"""The compiled CPU code, in Numba: the fused lookup, and the loops that check and route a batch.

Only `slots.py`, `id_map.py`, `row_order.py` and `threads.py` may be imported unless `has_numba()`.
Without Numba, FBGEMM does the lookups, and `_lookup/plain.py` the checking and routing.
"""

import importlib
import warnings
from functools import cache


@cache
def has_numba() -> bool:
    """Whether the compiled code can run. If not, the first call warns."""
    if fault := numba_fault():
        warnings.warn(fault, RuntimeWarning, stacklevel=2)
    return not fault


def numba_fault() -> str | None:
    try:
        if not importlib.import_module("numba").config.DISABLE_JIT:
            return None
        cause = "NUMBA_DISABLE_JIT is set"
    except (ImportError, OSError) as error:
        cause = f"Numba cannot be imported ({error}). `pip install numba` mends that"
    return (
        f"CPU lookups take a plain path on FBGEMM, on one thread and several times slower: {cause}"
    )
