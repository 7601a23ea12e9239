"""Leases: files by which live processes, on any host, tell retention what they serve or write."""

import atexit
import os
import secrets
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import RLock, Thread

from pydantic import BaseModel, ValidationError

from shardplan import WeightsError
from shardplan_torch._bucket.place import BucketPath
from shardplan_torch._store.catalog import Span
from shardplan_torch._store.storage import DRAFT, OWN_NAME, Storage

#: A lease outlasts its last renewal by this long, which also covers clocks that differ.
LEASE_S = 600.0
_RENEW_S = 20.0
_EXIT_S = 2.0  # for which Python's exit waits for leases to be deleted from a bucket


class Claim(BaseModel, frozen=True):
    """What a lease keeps."""

    versions: Span | None = None
    files: tuple[str, ...] = ()
    has_workers: bool = False  # so a worker that starts had better load these versions


class _LeaseFile(Claim, frozen=True):
    until: float  # seconds since 1970
    host: str
    pid: int


class Lease:
    """A claim, which is renewed for as long as this object lives. It does nothing, and raises
    nothing, for a process that cannot write to the folder."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._claim = storage, Claim()
        self.is_written = False
        self._take_name()
        _live.add(self)
        _start_renewing()

    def hold(self, claim: Claim) -> None:
        if claim != self._claim:
            self._claim = claim
            self.renew()

    def renew(self) -> None:
        with self._lock, suppress(WeightsError):
            # A reader writes nothing into a folder of an older format, which has no log.
            is_held = self._end.alive and self._claim != Claim()
            if is_held and (self._claim.versions is None or self._storage.names("log")):
                own = {"until": time.time() + LEASE_S, "host": _host(), "pid": os.getpid()}
                text = _LeaseFile(**dict(self._claim), **own).model_dump_json()
                self._storage.write(self._name, [text.encode()], durable=False)
                self.is_written = True

    def release(self) -> None:
        self._end()

    def _take_name(self) -> None:
        self._name, self._lock = f"leases/{secrets.token_hex(8)}", RLock()
        self._end = weakref.finalize(
            self, _remove, self._storage, self._name, self._lock, os.getpid()
        )


def claims(storage: Storage, sweep: bool = False) -> Iterator[Claim]:
    """The claims of live processes. With `sweep`, the leases of the others are deleted."""
    for name in (f"leases/{name}" for name in filter(OWN_NAME.match, storage.names("leases"))):
        try:
            record = _LeaseFile.model_validate_json(storage.read(name, 0, 1 << 20) or b"")
        except ValidationError:
            record = None
        if name in _leaving:
            continue
        if record and record.until > time.time() and not _has_ended(record):
            yield record
        elif sweep and (record or not name.endswith(DRAFT)):
            storage.delete(name)


def _has_ended(record: _LeaseFile) -> bool:
    """Whether a lease's process has ended. Only a process on the same host can tell that before the
    lease runs out."""
    try:
        if record.host == _host():
            os.kill(record.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _host() -> str:
    """A name that is equal for processes that see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return secrets.token_hex(8)


def _remove(storage: Storage, name: str, lock: RLock, pid: int) -> None:
    """Deletes a lease's file. The garbage collector may call this in a served call, which must not
    wait for a bucket."""
    if os.getpid() == pid and isinstance(storage.root, BucketPath):
        _leaving[name] = partial(_delete, storage, name, lock)
        _woken.put(None)
    elif os.getpid() == pid:
        _delete(storage, name, lock)


def _delete(storage: Storage, name: str, lock: RLock) -> None:
    with lock, suppress(WeightsError):
        storage.delete(name)


def _leave_buckets() -> None:
    for lease in list(_live):
        lease.release()
    deadline = time.monotonic() + _EXIT_S
    while _leaving and time.monotonic() < deadline:
        time.sleep(0.005)


@cache
def _start_renewing() -> None:
    def renew() -> None:
        while True:
            for reference in list(_live.data):  # type: ignore[attr-defined]
                if lease := reference():
                    lease.renew()
            lease, due = None, time.monotonic() + _RENEW_S
            while (seconds := due - time.monotonic()) > 0:
                for name, delete in list(_leaving.items()):
                    delete()
                    _leaving.pop(name, None)
                with suppress(Empty):
                    _woken.get(timeout=seconds)

    with suppress(RuntimeError):  # Python is shutting down
        Thread(target=renew, name="shardplan: leases", daemon=True).start()


def _renew_in_child() -> None:
    """Gives a forked child leases of its own, since it may outlive its parent."""
    _start_renewing.cache_clear()
    _leaving.clear()
    for lease in list(_live):
        if lease._end.detach():
            lease._take_name()
            _start_renewing()


_live: weakref.WeakSet[Lease] = weakref.WeakSet()
#: By name, what deletes each lease that has ended in a bucket. The queue wakes their thread.
_leaving: dict[str, Callable[[], None]] = {}
_woken: SimpleQueue[None] = SimpleQueue()
atexit.register(_leave_buckets)
os.register_at_fork(after_in_child=_renew_in_child)
