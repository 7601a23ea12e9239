"""A fork of pytest must hide nothing that a new Python would print."""

import logging
import signal
import warnings
from threading import Thread

import pytest

from tests.support.processes import Child


def raise_in_a_thread():
    Thread(target=int, args=["a fault"]).start()


def log():
    logging.getLogger("any").warning("a fault")


def warn():
    warnings.warn("a fault", stacklevel=1)


@pytest.mark.parametrize("function", [raise_in_a_thread, log, warn])
def test_a_childs_log_has_its_faults(tmp_path, function):
    child = Child(tmp_path / "log", function)
    assert child.exit_status() == 0
    assert "a fault" in child.log()


def test_a_child_that_hangs_has_no_exit_status(tmp_path):
    child = Child(tmp_path / "log", signal.pause)
    with pytest.raises(TimeoutError):
        child.exit_status(0)
    child.kill()
