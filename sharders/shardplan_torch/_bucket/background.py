"""Work in a thread of its own, for requests that may hang.

A `ThreadPoolExecutor` would hold up Ctrl-C and Python's exit until they end, and takes no work once
the main thread has returned.
"""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")


def in_background(work: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # a panic in Rust is no `Exception`
            future.set_exception(error)

    Thread(target=run, name="shardplan: bucket", daemon=True).start()
    return future
