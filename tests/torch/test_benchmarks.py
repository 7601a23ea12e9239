"""The benchmarks run only by hand, and use private names and the tests' support."""

from importlib import import_module

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("benchmarks/*.py")))
def test_a_benchmark_finds_all_that_it_imports(name):
    assert import_module(f"benchmarks.{name}").__doc__
