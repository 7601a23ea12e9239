"""A process of the service's pool, and both ends of the pipes that carry its jobs.

A message is a length and a pickle. Pickles pass only between the service and its own children.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Self

from shardplan import InvalidRequestError, NoPlanError, ServiceError

_LENGTH = struct.Struct("!Q")
_START_TIMEOUT_S = 120
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SECRETS = ("SHARDPLAN_TOKEN", "SHARDPLAN_STORE", "PGPASSWORD")


class Worker:
    """A worker process, as the service sees it. It runs one job at a time."""

    def __init__(self, process: asyncio.subprocess.Process, task: str) -> None:
        self._process, self._task = process, task

    @classmethod
    async def start(cls, task: str, niceness: int) -> Self:
        """A worker that is ready for its first job. `task` names it in `ps` and in messages."""
        program = f"from {__name__} import main; main({os.getpid()}, {niceness})"
        environment = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        try:
            # -P keeps the working directory off the import path.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", program, task),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env={**_ONE_THREAD, **environment},
            )
        except OSError as error:
            raise _died(f"as it started ({error.strerror})") from None
        worker = cls(process, task)
        try:
            # It answers its first job once it has imported the planner.
            await worker.run(os.getpid, (), _START_TIMEOUT_S)
        except (ServiceError, TimeoutError):
            raise _died("as it started") from None
        return worker

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def run(self, job: Callable[..., Any], arguments: Any, timeout_s: float) -> object:
        """What the job returned, or the error that it raised.

        This raises only if no reply came, and then the process has been killed.
        """
        jobs, replies = self._process.stdin, self._process.stdout
        assert jobs is not None
        assert replies is not None
        try:
            async with asyncio.timeout(timeout_s):
                jobs.write(_message((job, arguments)))
                await jobs.drain()
                (length,) = _LENGTH.unpack(await replies.readexactly(_LENGTH.size))
                return pickle.loads(await replies.readexactly(length))
        except BaseException as error:
            await self.kill()
            if isinstance(error, EOFError | ConnectionError):
                raise _died(f"during this {self._task}") from None
            raise

    async def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        # The pipes must be read to their end before the process counts as gone.
        await self._process.communicate()


def main(parent: int, niceness: int) -> None:
    """The worker's own side: answer each job on standard input, until the service closes it."""
    # A signal sent to the whole process group is for the service, which lets searches finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.nice(niceness)
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    # Whatever a library prints must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while header := sys.stdin.buffer.read(_LENGTH.size):
        (length,) = _LENGTH.unpack(header)
        replies.write(_message(_outcome(*pickle.loads(sys.stdin.buffer.read(length)))))
        replies.flush()


def _outcome(job: Callable[..., Any], arguments: Any) -> object:
    try:
        return job(*arguments)
    except (InvalidRequestError, NoPlanError, ServiceError) as error:
        return error
    except MemoryError:
        return ServiceError("The worker ran out of memory.", code="worker_died")
    except Exception:
        return RuntimeError(traceback.format_exc())


def _exit_with(parent: int) -> None:
    """A service that was killed must not leave its searches running."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _message(content: object) -> bytes:
    pickled = pickle.dumps(content)
    return _LENGTH.pack(len(pickled)) + pickled


def _died(when: str) -> ServiceError:
    return ServiceError(
        f"A worker process died {when}. Try again; if it recurs, give the service more memory.",
        code="worker_died",
    )
