"""Ctrl-C and forks, at any moment of a lookup or an update."""

import multiprocessing
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch

from shardplan import ModelError
from shardplan_torch import counters, update_rows
from tests.support import builders as b
from tests.support.processes import FORKS

ROWS, DIM = 64, 256
SMALL = b.make_batch({"a": [[row] for row in range(ROWS)]})
LARGE = b.make_batch({"a": [[row % ROWS] * 40 for row in range(2000)]})


def cut_table():
    source = b.collection([b.Table("a", ROWS, DIM, "FP32")])
    model = b.sharded(source, {"a": b.column_wise(*[0, 1, 2, 3] * 4)}, threads=2)
    write(model, 0)
    return model


def write(model, version):
    update_rows(model, "a", torch.arange(ROWS), torch.full((ROWS, DIM), float(version)))


def version_in(model, batch=SMALL):
    """The one value that all of the table has."""
    (value,) = set(model(batch).values().numpy().ravel().tolist()[::7])
    return value / int(batch.lengths()[0])


def in_a_process(function):
    """Signals and forks are kept away from the test runner. A hang fails the test."""
    process = FORKS.Process(target=function)
    process.start()
    process.join(200)
    process.kill()
    assert process.exitcode == 0


def interrupt(call, seconds):
    """Calls it over and over, until Ctrl-C comes."""
    with suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        for _ in range(1000):  # one that strikes in a finalizer is lost
            call()
        signal.setitimer(signal.ITIMER_REAL, 0)


def interrupt_updates():
    model, rng = cut_table(), random.Random(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    versions = iter(range(1, 10**6))
    for _ in range(300):
        interrupt(lambda: write(model, next(versions)), rng.uniform(1e-5, 3e-3))
        assert version_in(model) == version_in(model)


def interrupt_lookups():
    model, rng = cut_table(), random.Random(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for attempt in range(3000):
        batch = SMALL if attempt % 100 else LARGE
        interrupt(lambda batch=batch: model(batch), rng.uniform(1e-5, 3e-4))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(write, model, 1).result()
    assert version_in(model, LARGE) == 1


def fork_and_update_in_a_signal_handler():
    model, handled, refused = cut_table(), [], []

    def handler(*_):
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        try:
            write(model, 0)
        except ModelError as error:
            refused.append(str(error))
        handled.append(True)

    signal.signal(signal.SIGALRM, handler)
    for attempt in range(40):
        signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + attempt))
        while len(handled) <= attempt:
            model(SMALL)
    assert "this thread's own lookup" in refused[0]


@contextmanager
def repeating(*calls):
    done = threading.Event()

    def repeat(call):
        for turn in range(10**9):
            if done.is_set():
                return
            call(turn)

    with ThreadPoolExecutor(len(calls)) as threads:
        running = [threads.submit(repeat, call) for call in calls]
        try:
            yield
        finally:
            done.set()
    for future in running:
        future.result()


def serve_in_child(model):
    version_in(model)
    write(model, -1)
    assert version_in(model, LARGE) == -1
    offsets = torch.from_numpy(np.arange(40_001))
    model(b.torchrec.KeyedJaggedTensor(["a"], LARGE.values()[:40_000], offsets=offsets))
    assert counters()


def fork_beside_lookups_and_updates():
    torch.set_num_threads(2)
    torch.ones(1 << 22).sum()  # OpenMP's threads have run, so torch's own would hang in a child
    model = cut_table()
    version_in(model, LARGE)
    with repeating(lambda _: model(LARGE), lambda turn: write(model, turn), lambda _: counters()):
        for _ in range(12):
            child = multiprocessing.get_context("fork").Process(target=serve_in_child, args=[model])
            child.start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0


@pytest.mark.parametrize(
    "scenario",
    [
        interrupt_updates,
        interrupt_lookups,
        fork_beside_lookups_and_updates,
        fork_and_update_in_a_signal_handler,
    ],
)
def test_nothing_hangs_and_no_update_is_half_written(scenario):
    in_a_process(scenario)
