"""Runs work that must not stop halfway, such as an update of rows, where Ctrl-C cannot reach it."""

import os
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from threading import Lock, Thread, current_thread, main_thread
from typing import Any, TypeVar

Result = TypeVar("Result")


def uninterrupted(work: Callable[[], Result]) -> Result:
    """`work()`, done wholly or not at all, whatever a signal handler raises meanwhile.

    Python runs signal handlers only in the main thread, so that one hands the work to another.
    """
    if current_thread() is not main_thread():
        return work()
    try:
        tasks = _tasks()
    except RuntimeError:  # the system allows no more threads, or Python is shutting down
        return work()
    claim, done = Lock(), Lock()
    results: list[Result] = []
    errors: list[BaseException] = []

    def task() -> None:
        if claim.acquire(blocking=False):
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)
            claim.release()
            done.release()

    done.acquire()
    try:
        tasks.put(task)
        done.acquire()
    finally:
        claim.acquire()  # after an interruption, this cancels the task or waits for its end
    if errors:
        raise errors.pop()
    return results.pop()


@cache
def _tasks() -> SimpleQueue[Callable[[], Any]]:
    tasks: SimpleQueue[Callable[[], Any]] = SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    Thread(target=serve, name="shardplan updates", daemon=True).start()
    return tasks


os.register_at_fork(after_in_child=_tasks.cache_clear)
