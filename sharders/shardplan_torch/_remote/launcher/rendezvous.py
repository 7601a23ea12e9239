"""The store that the launcher hosts, and the threads that keep its remote ranks connected."""

import ctypes
import gc
import os
from collections.abc import Sequence
from threading import Event, current_thread
from time import monotonic, sleep

from torch._C._distributed_c10d import TCPStore

from shardplan import InvalidRequestError, Plan, RankDownError
from shardplan_torch._layout import RankLayout
from shardplan_torch._remote.address import Address, listen
from shardplan_torch._remote.handshake import LAUNCHER_KEY, Identity
from shardplan_torch._remote.launcher.monitor import MonitorSettings, RankMonitor
from shardplan_torch._remote.launcher.remote_rank import RemoteRank
from shardplan_torch._remote.link import HANDSHAKE
from shardplan_torch._remote.wire import limit_bytes

_POLL_S = 0.02
_POLL_S_PER_RANK = 0.001  # so that waiting for a thousand workers does not take a whole core


class Rendezvous:
    """A launcher's store, its remote ranks and their monitors, which start at once."""

    def __init__(
        self,
        plan: Plan,
        layouts: Sequence[RankLayout],
        identity: Identity,
        address: Address,
        bind: str | None,
        timeout_s: float,
    ) -> None:
        self._pid = os.getpid()
        self._store: TCPStore | None
        self._store, listening = _host_store(address, bind)
        self._store.set(LAUNCHER_KEY, identity.model_dump_json())
        poll_s = max(_POLL_S, _POLL_S_PER_RANK * len(layouts))
        self._settings = MonitorSettings(
            identity, listening, bind or listening.host, timeout_s, poll_s, Event()
        )
        self.ranks = [RemoteRank(x, f"no worker has come to {listening}") for x in layouts]
        self._monitors = [
            RankMonitor(rank, limit_bytes(plan, rank.layout.place), self._settings)
            for rank in self.ranks
        ]
        for monitor in self._monitors:
            monitor.start()

    def wait(self, timeout_s: float) -> None:
        """Returns when every rank has a worker, and raises as soon as one is refused."""
        deadline = monotonic() + timeout_s
        while absent := [monitor for monitor in self._monitors if not monitor.rank.is_connected()]:
            for monitor in absent:
                if monitor.has_refused or self._settings.closed.is_set():
                    raise RankDownError(*monitor.rank.layout.place, monitor.rank.absence)
            if monotonic() > deadline and (fault := absent[0].rank.fault()):
                others = f". {len(absent)} ranks in all have no worker" if len(absent) > 1 else ""
                reason = f"{fault}, after a wait of {timeout_s:g} s{others}"
                raise RankDownError(*absent[0].rank.layout.place, reason)
            sleep(_POLL_S)

    def close(self) -> None:
        """Takes no lock: the garbage collector may call it, in any thread."""
        if os.getpid() != self._pid:
            # Destroying these in a fork would wait for threads that it does not have.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        self._settings.closed.set()
        for rank in self.ranks:
            rank.absence = "workers(model).close() was called"
            if (caller := rank.caller) is not None:
                caller.fail(rank.absence)
        self._join_monitors(0.5)
        self._store = None  # which also ends a handshake that waits in it
        # A thread that comes back from gloo while Python shuts down would abort the process.
        self._join_monitors(6 * HANDSHAKE.total_seconds())

    def _join_monitors(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        for monitor in self._monitors:
            if monitor is not current_thread():
                monitor.join(max(0, deadline - monotonic()))


def _host_store(address: Address, bind: str | None) -> tuple[TCPStore, Address]:
    try:
        server = listen(address, bind)
    except InvalidRequestError:
        gc.collect()  # a model that nobody uses any more may still hold the port
        server = listen(address, bind)
    listening = Address(*server.getsockname()[:2])
    store = TCPStore(
        *listening,
        is_master=True,
        timeout=HANDSHAKE,
        wait_for_workers=False,
        master_listen_fd=server.detach(),
    )
    return store, listening
