"""The steps from a body to a stored plan or fleet: read, look up, claim, search and store.

Equal bodies share one reading, and equal requests share one search: inside a replica by waiting
on one task, and between replicas by a claim in the store. A request's key in the store is a digest
of the planner's fingerprint and of the request with its defaults filled in.
"""

import asyncio
import contextlib
import hashlib
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from shardplan import ServiceError
from shardplan_api._metrics import Metrics
from shardplan_api._planning import jobs
from shardplan_api._planning.fingerprint import planner_fingerprint
from shardplan_api._planning.pool import ProcessPool
from shardplan_api._planning.topologies import Named, Topologies
from shardplan_api._settings import Settings
from shardplan_api._store.database import CONNECTIONS
from shardplan_api._store.store import Store
from shardplan_api._store.stored import Stored

_Result = TypeVar("_Result")
_REMEMBERED_BODIES = 4096
_MAX_HELD_BYTES = 256 << 20
# How long a killed replica's claim holds up the others.
_CLAIM_S = 5.0
_STORE_WAIT_S = 10.0
# A short --queue or --deadline is meant for searches, and must not refuse a stored answer.
_EXTRA_READING_QUEUE = 64
_LEAST_READING_DEADLINE_S = 60.0


class Planning:
    """One replica's planning: its two pools, its threads for the store, and the work in hand."""

    def __init__(self, settings: Settings, store: Store, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        self._deadline_s = settings.deadline_s
        workers, queue = settings.workers, settings.queue
        # Reading has workers of its own, so that bad input and stored answers never wait for a
        # search, and searches are the first to give up the cores.
        self._readers = ProcessPool(
            "reading",
            metrics,
            size=workers + 1,
            queue=queue + _EXTRA_READING_QUEUE,
            deadline_s=max(self._deadline_s, _LEAST_READING_DEADLINE_S),
            nice=0,
        )
        self._searchers = ProcessPool(
            "search", metrics, size=workers, queue=queue, deadline_s=self._deadline_s, nice=5
        )
        self._threads = ThreadPoolExecutor(CONNECTIONS, "store")
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._fingerprint = planner_fingerprint()
        self._replica = uuid.uuid4().hex
        self._held_bytes = 0
        self._key_of_body: dict[str, str] = {}
        self._tasks: dict[str, asyncio.Task[Stored]] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            await asyncio.gather(self._readers.warm_up(), self._searchers.warm_up())
            yield
        finally:
            tasks = list(self._tasks.values())
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(self._readers.close(), self._searchers.close())
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._store.close()

    def answer(
        self, kind: type[Stored], body: bytes, topologies: Topologies
    ) -> asyncio.Future[Stored]:
        """The answer, once it is stored. Not a coroutine, so that a repeated body can be freed."""
        # A body that names a topology means another request once that file has changed.
        digest = f"{kind.kind} {topologies.revision} {hashlib.sha256(body).hexdigest()}"
        return self._shared(
            digest, partial(self._answer_body, kind, digest, body, topologies.named)
        )

    async def in_worker(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        """Run a module's function outside the process that serves HTTP."""
        return await self._readers.run(job, *arguments)

    async def ask_store(self, call: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call a method of the store, and give up on a store that hangs."""
        try:
            # Waiting here and not in the executor's queue lets only a few replies come due at
            # once, which keeps each pass of the event loop short, and so /healthz quick.
            async with asyncio.timeout(_STORE_WAIT_S), self._connections:
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, call, *arguments)
        except TimeoutError:
            raise ServiceError(
                f"The store did not answer in {_STORE_WAIT_S:g} s.", code="store_unavailable"
            ) from None

    def _shared(
        self, name: str, work: Callable[[], Coroutine[Any, Any, Stored]]
    ) -> asyncio.Future[Stored]:
        """Start `work`, unless work of this name is under way, and give its result."""
        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(work())
            self._tasks[name].add_done_callback(lambda _: self._tasks.pop(name))
        # A caller that leaves must not cancel the work of those that stay.
        return asyncio.shield(self._tasks[name])

    async def _answer_body(
        self, kind: type[Stored], digest: str, body: bytes, named: Named
    ) -> Stored:
        known = self._key_of_body.get(digest)
        if known and (stored := await self.ask_store(self._store.answer, kind, known)):
            return stored
        if self._held_bytes + len(body) > _MAX_HELD_BYTES:
            raise ServiceError("Too many large requests are waiting. Try again.", code="busy")
        self._held_bytes += len(body)
        try:
            reading = await self.in_worker(jobs.read, kind, body, named)
            key = self._remember_key(digest, reading)
            return await self._shared(f"key {key}", partial(self._answer_key, key, reading, named))
        finally:
            self._held_bytes -= len(body)

    def _remember_key(self, digest: str, reading: jobs.Reading) -> str:
        key = hashlib.sha256(f"{self._fingerprint} {reading.digest}".encode()).hexdigest()
        self._key_of_body[digest] = key
        if len(self._key_of_body) > _REMEMBERED_BODIES:
            del self._key_of_body[next(iter(self._key_of_body))]
        return key

    async def _answer_key(self, key: str, reading: jobs.Reading, named: Named) -> Stored:
        give_up = asyncio.get_running_loop().time() + self._deadline_s
        while not (stored := await self.ask_store(self._store.answer, reading.kind, key)):
            if await self._claim(key):
                return await self._search(key, reading, named)
            if asyncio.get_running_loop().time() > give_up:
                raise ServiceError("Another replica is still on this request.", code="busy")
            await asyncio.sleep(0.1)
        return stored

    async def _search(self, key: str, reading: jobs.Reading, named: Named) -> Stored:
        renewal = asyncio.create_task(self._renew_claim(key))
        try:
            # The claim may have come free because its holder has just finished.
            if stored := await self.ask_store(self._store.answer, reading.kind, key):
                return stored
            with self._metrics.search():
                made = await self._searchers.run(jobs.search, reading, named)
            return await self.ask_store(self._store.put, key, *made)
        finally:
            renewal.cancel()
            with contextlib.suppress(ServiceError):
                await self.ask_store(self._store.release, key, self._replica)

    async def _claim(self, key: str) -> bool:
        return await self.ask_store(self._store.claim, key, self._replica, _CLAIM_S)

    async def _renew_claim(self, key: str) -> None:
        while True:
            await asyncio.sleep(_CLAIM_S / 3)
            # A lapsed claim costs a second search at worst: the first answer stored is the answer.
            with contextlib.suppress(ServiceError):
                await self._claim(key)
