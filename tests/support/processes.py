"""Real processes that start quickly: each is a fork of one parent that has done the imports.

A new Python takes five seconds to import the runtime, and more than one for the service.
"""

import faulthandler
import logging
import multiprocessing
import os
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
import warnings
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil

from tests.support import ROOT

COMMANDS = Path(sysconfig.get_path("scripts"))
FORKS = multiprocessing.get_context("forkserver")


def start_fork_server():
    """Makes the parent a copy of this process, so that it has nothing left to import.

    Call it before torch or gRPC have started threads, which a fork would lack.
    """

    def fork(_, words, kept):
        if pid := os.fork():
            return pid
        try:
            _leave_pytest(kept)
            exec(words[words.index("-c") + 1], {})
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    FORKS.set_forkserver_preload([])
    with mock.patch("multiprocessing.util.spawnv_passfds", fork):
        forkserver.ensure_running()


def _leave_pytest(kept):
    """Gives up its files but `kept`, and its ways to catch output, errors, logs and warnings."""
    # Closing the files would free numbers that its objects still hold.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, nothing, *kept}:
        os.dup2(nothing, number, inheritable=False)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    threading.excepthook, sys.unraisablehook = threading.__excepthook__, sys.__unraisablehook__
    faulthandler.enable()
    logging.root.handlers.clear()
    warnings.resetwarnings()
    for category in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
        warnings.simplefilter("ignore", category)


def wait_for(condition, seconds=90):
    """The first true value of `condition()`. The time is a guard against hangs, not a measure."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.02)
    return value


def take_over(environment):
    """A fork has the environment that the tests began with."""
    os.environ.clear()
    os.environ.update(environment)


def as_script(words):
    """Runs an installed Python command, such as `shardplan`, with the imports already done."""
    sys.argv = list(map(str, [shutil.which(words[0]), *words[1:]]))
    runpy.run_path(sys.argv[0], run_name="__main__")


def as_program(words):
    """Runs any command from its very start."""
    os.execvp(words[0], list(map(str, words)))


def new_python(code, *arguments, **variables):
    """The `CompletedProcess` of this code in an interpreter that has imported nothing yet."""
    without_collector = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n"
    command = [sys.executable, "-c", without_collector + code, *arguments]
    options = {"cwd": ROOT, "env": os.environ | variables, "capture_output": True, "text": True}
    return subprocess.run(command, **options)


class Child:
    """A process that runs `function`, with its output in the file `log`."""

    def __init__(self, log, function, *arguments, environment=None, folder=None):
        self._log = log
        log.touch()
        environment = dict(os.environ if environment is None else environment)
        given = log, environment, folder or os.getcwd(), function, arguments
        self._process = FORKS.Process(target=_run, args=given, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def log(self):
        return self._log.read_text()

    def says(self, text, times=1):
        wait_for(lambda: self.log().count(text) >= times)

    def is_alive(self):
        return self._process.is_alive()

    def exit_status(self, seconds=90):
        self._process.join(seconds)
        if self.is_alive():
            raise TimeoutError(f"it is still running after {seconds} s:\n{self.log()}")
        return self._process.exitcode

    def signal(self, number):
        if self.is_alive():
            os.kill(self.pid, number)

    def terminate(self):
        self.signal(signal.SIGTERM)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.exit_status()

    def hang(self):
        self.signal(signal.SIGSTOP)
        wait_for(lambda: all(_has_stopped(x.id) for x in psutil.Process(self.pid).threads()))

    def resume(self):
        self.signal(signal.SIGCONT)


def _run(log, environment, folder, function, arguments):
    multiprocessing.current_process().daemon = False  # so that it may have children
    take_over(environment)
    os.chdir(folder)
    for number in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), number)
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    function(*arguments)


def _end_with_the_tests():
    """If they crash, this process would stay, and keep the fork server alive too."""
    multiprocessing.parent_process().join()
    os._exit(1)


def _has_stopped(thread_id):
    try:
        return psutil.Process(thread_id).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return True
