"""A pool of worker processes behind a bounded queue.

The libraries' pools each break a promise of the service:

- `ProcessPoolExecutor` cannot stop one job, and one dead worker breaks all of it.
- pebble's also breaks for good when a worker dies while the pool is idle.
- `anyio.to_process` has one set of workers, so readers and searches cannot differ in priority.
  Its workers get the whole environment, secrets included, and import from the working directory.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from shardplan import ServiceError
from shardplan_api._metrics import Metrics
from shardplan_api._planning.worker import Worker

_Result = TypeVar("_Result")
_LONGEST_RETRY_AFTER_S = 30
# The weight of the latest job in the moving average of their times.
_SMOOTHING = 0.25


class ProcessPool:
    """Workers that run `size` jobs at once, while `queue` more wait. They start when needed.

    A job may wait for `deadline_s`, and then run for as long again.
    """

    def __init__(
        self, task: str, metrics: Metrics, *, size: int, queue: int, deadline_s: float, nice: int
    ) -> None:
        self._task, self._size, self._queue = task, size, queue
        self._deadline_s, self._nice = deadline_s, nice
        self._running = self._waiting = 0
        metrics.jobs.labels(task, "running").set_function(lambda: self._running)
        metrics.jobs.labels(task, "waiting").set_function(lambda: self._waiting)
        self._turns = asyncio.Semaphore(size)
        # A worker that failed to start is left here as its error, for a job that waits for one.
        self._idle: asyncio.LifoQueue[Worker | ServiceError] = asyncio.LifoQueue()
        self._starting: set[asyncio.Task[None]] = set()
        self._workers = 0  # starting, idle or at work
        self._typical_job_s = 1.0

    async def warm_up(self) -> None:
        self._workers += 1
        await self._start_worker()

    async def close(self) -> None:
        for task in self._starting:
            task.cancel()
        await asyncio.gather(*self._starting, return_exceptions=True)
        while not self._idle.empty():
            if isinstance(worker := self._idle.get_nowait(), Worker):
                await worker.kill()

    async def run(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        await self._wait_for_turn()
        self._running += 1
        started = time.monotonic()
        try:
            outcome = await self._run_on_worker(job, arguments)
        finally:
            self._running -= 1
            self._turns.release()
            self._typical_job_s += _SMOOTHING * (time.monotonic() - started - self._typical_job_s)
        if isinstance(outcome, Exception):
            raise outcome
        return cast(_Result, outcome)

    async def _wait_for_turn(self) -> None:
        if self._running + self._waiting >= self._size + self._queue:
            raise self._busy(f"{self._running} running and {self._waiting} waiting fill the queue")
        self._waiting += 1
        try:
            async with asyncio.timeout(self._deadline_s):
                await self._turns.acquire()
        except TimeoutError:
            raise self._busy(f"no worker came free in {self._deadline_s:g} s") from None
        finally:
            self._waiting -= 1

    def _busy(self, cause: str) -> ServiceError:
        return ServiceError(
            f"The service is too busy for another {self._task}: {cause}. Try again, or raise "
            "--workers or --queue.",
            code="busy",
            retry_after_s=min(_LONGEST_RETRY_AFTER_S, math.ceil(self._typical_job_s / self._size)),
        )

    async def _run_on_worker(self, job: Callable[..., Any], arguments: Any) -> object:
        worker = await self._take_worker()
        try:
            return await worker.run(job, arguments, self._deadline_s)
        except TimeoutError:
            raise ServiceError(
                f"The {self._task} was stopped at the deadline of {self._deadline_s:g} s. "
                "Serve with a longer --deadline, or run `shardplan plan` or `size` locally.",
                code="deadline_exceeded",
            ) from None
        finally:
            if worker.is_alive:
                self._idle.put_nowait(worker)
            else:
                self._workers -= 1

    async def _take_worker(self) -> Worker:
        """The first worker that comes free, which is often sooner than a new one can start."""
        while True:
            if self._workers < self._running:
                self._workers += 1
                task = asyncio.create_task(self._start_worker())
                self._starting.add(task)
                task.add_done_callback(self._starting.discard)
            worker = await self._idle.get()
            if isinstance(worker, Worker) and worker.is_alive:
                return worker
            self._workers -= 1
            if isinstance(worker, ServiceError):
                raise worker

    async def _start_worker(self) -> None:
        try:
            self._idle.put_nowait(await Worker.start(self._task, self._nice))
        except ServiceError as error:
            self._idle.put_nowait(error)
