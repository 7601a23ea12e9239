"""A worker's answers to lookups and reads: each at its own version, and none past a limit."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from threading import Lock, Semaphore
from time import perf_counter
from typing import NoReturn

import grpc

from shardplan._cores import cores
from shardplan._schema import format_bytes
from shardplan_torch._counters import Tally
from shardplan_torch._fused.slots import Array
from shardplan_torch._layout import RankLayout
from shardplan_torch._remote import wire
from shardplan_torch._remote.notes import Notes
from shardplan_torch._remote.wire import Header, RefusedError
from shardplan_torch._remote.worker.inventory import Inventory, Loaded
from shardplan_torch._remote.worker.shards import Shards
from shardplan_torch._store.catalog import Version

_Action = Callable[[Shards, list[Array], int], bytes]

# Once requests and answers under way take this much, for one launcher or in all, more are refused.
_LAUNCHERS_BYTES, _ALL_BYTES = 256 << 20, 1 << 30
# What each counts as at least, which bounds their number too.
_LEAST_BYTES = 4 << 20
# Launchers that follow the folder are no more versions apart than this.
_NEAR = 32


class Requests:
    """Answers a worker's requests. gRPC calls `look_up` and `read`, each request in a thread of its
    own."""

    def __init__(
        self, layout: RankLayout, inventory: Inventory, limit_bytes: int, tally: Tally
    ) -> None:
        self._layout, self._inventory = layout, inventory
        self._limit_bytes, self._tally = limit_bytes, tally
        self._lock, self._notes = Lock(), Notes()
        self._held: dict[int, int] = defaultdict(int)  # the bytes under way, by launcher
        # A disk serves more lookups at once than there are cores.
        self._turns = Semaphore(cores() * (8 if layout.on_disk else 2))

    def look_up(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        start = perf_counter()
        answer, arrays = self._answer(Shards.look_up, request, context)
        self._tally.ids += sum(map(len, arrays[1::4]))
        self._tally.lookups.add(perf_counter() - start)
        return answer

    def read(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        return self._answer(Shards.read, request, context)[0]

    def _answer(
        self, action: _Action, request: bytes, context: grpc.ServicerContext
    ) -> tuple[bytes, list[Array]]:
        try:
            header = wire.header_of(request)
            if header.layout != self._layout.fingerprint:
                raise RefusedError("it is for other shards")
            if not 0 <= header.answer_bytes <= self._limit_bytes:
                raise RefusedError(f"{header.answer_bytes} bytes are beyond the limit")
            self._hold(header.launcher, len(request) + header.answer_bytes, context)
            arrays = wire.unpack(request, header.arrays, 1 + 4 * len(self._layout.kernels))
            return self._at_version(header, partial(_run, action, arrays, header, context)), arrays
        except RefusedError as error:
            self._refuse(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except _BehindError:
            session = self._inventory.session_of(header.launcher)
            main = session and self._inventory.main_of(session.checkpoint)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, (main and main.fault) or "")
            raise

    def _hold(self, launcher: int, size_bytes: int, context: grpc.ServicerContext) -> None:
        """Counts a request until its answer has been sent, or given up."""
        size_bytes = max(size_bytes, _LEAST_BYTES)
        with self._lock:
            own, everyones = self._held.get(launcher, 0), sum(self._held.values())
            if has_room := own < _LAUNCHERS_BYTES and everyones < _ALL_BYTES:
                self._held[launcher] += size_bytes
        if not has_room:
            limit = format_bytes(_LAUNCHERS_BYTES if everyones < _ALL_BYTES else _ALL_BYTES)
            self._refuse(context, grpc.StatusCode.RESOURCE_EXHAUSTED, f"{limit} are under way")
        if not context.add_callback(release := partial(self._release, launcher, size_bytes)):
            release()

    def _release(self, launcher: int, size_bytes: int) -> None:
        with self._lock:
            self._held[launcher] -= size_bytes
            if not self._held[launcher]:
                del self._held[launcher]

    def _at_version(self, header: Header, run: Callable[[Loaded], bytes]) -> bytes:
        inventory, version = self._inventory, Version(header.version, header.digest)
        while loaded := inventory.find_soon(header.launcher, version):
            replica = loaded.replica
            with self._turns:
                with replica.gate.lookups.enter():
                    if replica.version == version:
                        return run(loaded)
                with replica.gate.alone():
                    if replica.has(version):  # or else it has just been left to another replica
                        start, back = perf_counter(), replica.version.number - version.number
                        replica.move(version)
                        if session := inventory.session_of(header.launcher):
                            seeking_s = session.seeking_s + perf_counter() - start
                            session.seeking_s = seeking_s if back > _NEAR else 0.0
                        return run(loaded)
        raise _BehindError

    def _refuse(self, context: grpc.ServicerContext, code: grpc.StatusCode, why: str) -> NoReturn:
        self._tally.errors += 1
        self._notes.warn(f"refused a request: {why}")
        context.abort(code, why)
        raise AssertionError


class _BehindError(Exception):
    """The shards cannot be brought to the request's version."""


def _run(
    action: _Action,
    arrays: list[Array],
    header: Header,
    context: grpc.ServicerContext,
    loaded: Loaded,
) -> bytes:
    if not (context.is_active() and context.time_remaining()):
        context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "nobody waits for it any more")
    try:
        return action(loaded.shards, arrays, header.answer_bytes)
    except (RuntimeError, MemoryError, ValueError) as error:  # such as a full GPU
        raise RefusedError(f"{type(error).__name__}: {error}") from error
