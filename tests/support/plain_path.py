"""The runtime as it is where Numba is not installed."""

import sys
from contextlib import contextmanager
from warnings import catch_warnings

import pytest

from shardplan_torch._fused import has_numba


@contextmanager
def without_numba():
    """Models that are sharded inside it take the plain path, also after it. It must warn once."""
    with (
        pytest.MonkeyPatch.context() as patch,
        catch_warnings(record=True, action="always") as caught,
    ):
        patch.setitem(sys.modules, "numba", None)
        has_numba.cache_clear()
        try:
            yield
        finally:
            has_numba.cache_clear()
    assert sum("pip install numba" in str(warning.message) for warning in caught) == 1
