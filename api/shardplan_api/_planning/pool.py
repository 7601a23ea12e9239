"""Worker processes behind a bounded queue.

`ProcessPoolExecutor` will not do: it cannot stop one job, and one dead worker breaks all of it.
"""

import asyncio
import contextlib
import math
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from shardplan import ServiceError
from shardplan_api._planning.jobs import LENGTH, frame

_Result = TypeVar("_Result")
_START_S = 120
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process

    async def ask(self, message: object) -> object:
        assert self.process.stdin
        self.process.stdin.write(frame(message))
        await self.process.stdin.drain()
        return await self.reply()

    async def reply(self) -> object:
        assert self.process.stdout
        (length,) = LENGTH.unpack(await self.process.stdout.readexactly(LENGTH.size))
        return pickle.loads(await self.process.stdout.readexactly(length))

    async def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        # The pipes must be read to their end before the process counts as gone.
        await self.process.communicate()


class Pool:
    """Runs `size` jobs at once, while `queue` more wait. Workers start when they are needed."""

    def __init__(self, task: str, size: int, queue: int, deadline_s: float, niceness: int) -> None:
        self.task, self.size = task, size
        self.running = self.waiting = 0
        self._queue, self._deadline_s, self._niceness = queue, deadline_s, niceness
        self._turns = asyncio.Semaphore(size)
        # `_workers` counts those that are starting, idle or at work. One that failed to start is
        # left here as its error, for the job that it was started for.
        self._idle: asyncio.LifoQueue[_Worker | ServiceError] = asyncio.LifoQueue()
        self._starting: set[asyncio.Task[None]] = set()
        self._workers = 0
        self._typical_s = 1.0

    async def warm_up(self) -> None:
        self._workers += 1
        await self._add_worker()

    async def close(self) -> None:
        for task in self._starting:
            task.cancel()
        await asyncio.gather(*self._starting, return_exceptions=True)
        while not self._idle.empty():
            if isinstance(worker := self._idle.get_nowait(), _Worker):
                await worker.end()

    async def run(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        await self._wait_for_turn()
        self.running += 1
        started = time.monotonic()
        try:
            outcome = await self._run((job, arguments))
        finally:
            self.running -= 1
            self._turns.release()
            self._typical_s += (time.monotonic() - started - self._typical_s) / 4
        if isinstance(outcome, Exception):
            raise outcome
        return cast(_Result, outcome)

    async def _wait_for_turn(self) -> None:
        if self.running + self.waiting >= self.size + self._queue:
            raise self._busy(f"{self.running} running and {self.waiting} waiting fill the queue")
        self.waiting += 1
        try:
            async with asyncio.timeout(self._deadline_s):
                await self._turns.acquire()
        except TimeoutError:
            raise self._busy(f"no worker came free in {self._deadline_s:g} s") from None
        finally:
            self.waiting -= 1

    def _busy(self, cause: str) -> ServiceError:
        return ServiceError(
            f"The service is too busy for another {self.task}: {cause}. Try again, or raise "
            "--workers or --queue.",
            code="busy",
            retry_after_s=min(30, math.ceil(self._typical_s / self.size)),
        )

    async def _run(self, message: object) -> object:
        worker = await self._take_worker()
        try:
            async with asyncio.timeout(self._deadline_s):
                outcome = await worker.ask(message)
        except BaseException as error:
            try:
                await worker.end()
            finally:
                self._workers -= 1
            if isinstance(error, TimeoutError):
                raise ServiceError(
                    f"The {self.task} was stopped at the deadline of {self._deadline_s:g} s. "
                    "Serve with a longer --deadline, or plan locally with `shardplan plan`.",
                    code="deadline_exceeded",
                ) from None
            if isinstance(error, EOFError | OSError):
                raise self._died(f"during this {self.task}") from None
            raise
        self._idle.put_nowait(worker)
        return outcome

    async def _take_worker(self) -> _Worker:
        """The first that comes free, which is often sooner than a new one can start."""
        while True:
            if self._workers < self.running:
                self._workers += 1
                task = asyncio.create_task(self._add_worker())
                self._starting.add(task)
                task.add_done_callback(self._starting.discard)
            worker = await self._idle.get()
            if isinstance(worker, _Worker) and worker.process.returncode is None:
                return worker
            self._workers -= 1
            if isinstance(worker, ServiceError):
                raise worker

    async def _add_worker(self) -> None:
        try:
            self._idle.put_nowait(await self._start())
        except ServiceError as error:
            self._idle.put_nowait(error)

    async def _start(self) -> _Worker:
        program = (
            f"from shardplan_api._planning.jobs import main; main({os.getpid()}, {self._niceness})"
        )
        secrets = ("SHARDPLAN_TOKEN", "SHARDPLAN_STORE", "PGPASSWORD")
        environment = {name: value for name, value in os.environ.items() if name not in secrets}
        try:
            # -P keeps the working directory off the import path.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", program, self.task),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env={**_ONE_THREAD, **environment},
            )
        except OSError as error:
            raise self._died(f"as it started ({error.strerror})") from None
        worker = _Worker(process)
        try:
            async with asyncio.timeout(_START_S):
                await worker.reply()
        except BaseException as error:
            await worker.end()
            if isinstance(error, EOFError | TimeoutError):
                raise self._died("as it started") from None
            raise
        return worker

    def _died(self, when: str) -> ServiceError:
        return ServiceError(
            f"A worker process died {when}. Try again; if it recurs, give the service more memory.",
            code="worker_died",
        )
