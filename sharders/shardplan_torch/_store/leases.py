"""Leases: files by which live processes, on any host, tell retention what they serve or write."""

import os
import secrets
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import RLock, Thread

from pydantic import BaseModel, ValidationError

from shardplan import WeightsError
from shardplan_torch._store.catalog import Span
from shardplan_torch._store.storage import DRAFT, OWN_NAME, Storage

#: A lease outlasts its last renewal by this long, which also covers clocks that differ.
LEASE_S = 600.0
_RENEW_S = 20.0


class Claim(BaseModel, frozen=True):
    """What a lease keeps."""

    versions: Span | None = None
    files: tuple[str, ...] = ()
    has_workers: bool = False  # so a worker that starts had better load these versions


class _Record(Claim, frozen=True):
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

    def hold(self, claim: Claim) -> None:
        if claim != self._claim:
            self._claim = claim
            self.renew()
            _start_renewing()

    def renew(self) -> None:
        with self._lock, suppress(WeightsError):
            # A reader writes nothing into a folder of an older format, which has no log.
            if self._end.alive and (self._claim.versions is None or self._storage.names("log")):
                own = {"until": time.time() + LEASE_S, "host": _host(), "pid": os.getpid()}
                text = _Record(**dict(self._claim), **own).model_dump_json()
                self._storage.write(self._name, [text.encode()], durable=False)
                self.is_written = True

    def release(self) -> None:
        with self._lock:
            self._end()

    def _take_name(self) -> None:
        self._name, self._lock = f"leases/{secrets.token_hex(8)}", RLock()
        self._end = weakref.finalize(self, _remove, self._storage, self._name, os.getpid())


def claims(storage: Storage, sweep: bool = False) -> Iterator[Claim]:
    """Those of live processes. With `sweep`, the leases of the others are deleted."""
    for name in (f"leases/{name}" for name in filter(OWN_NAME.match, storage.names("leases"))):
        try:
            record = _Record.model_validate_json(storage.read(name, 0, 1 << 20) or b"")
        except ValidationError:
            record = None
        if record and record.until > time.time() and not _has_ended(record):
            yield record
        elif sweep and (record or not name.endswith(DRAFT)):
            storage.delete(name)


def _has_ended(record: _Record) -> bool:
    """Only a process on the same host can tell that before the lease runs out."""
    try:
        if record.host == _host():
            os.kill(record.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _host() -> str:
    """Equal for processes that see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return secrets.token_hex(8)


def _remove(storage: Storage, name: str, pid: int) -> None:
    if os.getpid() == pid:
        with suppress(WeightsError):
            storage.delete(name)


@cache
def _start_renewing() -> None:
    def renew() -> None:
        while True:
            for reference in list(_live.data):  # type: ignore[attr-defined]
                if lease := reference():
                    lease.renew()
            lease = None
            time.sleep(_RENEW_S)

    with suppress(RuntimeError):  # Python is shutting down
        Thread(target=renew, name="shardplan: leases", daemon=True).start()


def _renew_in_child() -> None:
    """A forked child may outlive its parent, so it takes leases of its own."""
    _start_renewing.cache_clear()
    for lease in list(_live):
        if lease._end.detach():
            lease._take_name()
            _start_renewing()


_live: weakref.WeakSet[Lease] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_in_child)
