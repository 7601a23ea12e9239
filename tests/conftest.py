import gc
import os
import sys
from importlib import import_module

import pytest

# Idle threads of torch and BLAS spin, which takes the cores from other tests.
os.environ["OMP_NUM_THREADS"] = "1"
# Inductor would try out each vector width, with a compiler and a new Python.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
# The wrapper only calls the kernels, and optimizing it takes longer than compiling those.
os.environ["AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL"] = "O0"

from shardplan_api._cli import main
from tests.support import CONFIGS
from tests.support.processes import start_fork_server
from tests.support.server import Server

pytest.register_assert_rewrite(
    *(f"tests.support.{name}" for name in ("brute_force", "checker", "oracle", "requests"))
)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection(session):
    """Collecting does the imports, for this process and for all that are forked from it. What is
    imported stays, so the garbage collector need never go through it."""
    gc.disable()
    collected = yield
    if "shardplan_torch" in sys.modules:
        import_module("tests.support.preloaded")
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    # What a fork prints then goes into the report of the test that is running.
    capture = session.config.pluginmanager.getplugin("capturemanager")
    capture.resume_global_capture()
    start_fork_server()
    capture.suspend_global_capture()
    return collected


@pytest.fixture(scope="session", autouse=True)
def _cache_folder(tmp_path_factory):
    """Notes of verified files that cannot go in their own folders stay out of the user's home."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A live service with no token: `.url`, `.client` (a `Client`) and `.http` (httpx)."""
    topologies = CONFIGS / "topologies"
    with Server(tmp_path_factory.mktemp("server"), "--topologies", topologies) as running:
        yield running


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHARDPLAN_TOKEN", raising=False)
    monkeypatch.delenv("SHARDPLAN_STORE", raising=False)

    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return command


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium

    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A new tab in a new profile. Any script error, policy violation or dialog fails the test."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(90_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Failed to load" in said.text or faults.append(said))
        yield page
    assert faults == []
