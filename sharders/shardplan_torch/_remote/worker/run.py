"""`shardplan worker`: loads one rank's shards, and serves them until it is told to stop."""

import logging
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Thread
from time import monotonic, sleep
from typing import NamedTuple

from shardplan import Plan, RankDownError
from shardplan._schema import RankId, format_bytes
from shardplan_torch._layout import RankLayout, lay_out
from shardplan_torch._ranks.loading import load_ranks
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._remote.accepting import Acceptor
from shardplan_torch._remote.address import Address, bound, dial, own_address, parse_address
from shardplan_torch._remote.link import HANDSHAKE, cause_of
from shardplan_torch._remote.wire import RefusedError
from shardplan_torch._remote.worker.health import serve_health
from shardplan_torch._remote.worker.inventory import Inventory
from shardplan_torch._remote.worker.worker import Worker
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.opening import naming_tables

_LOG = logging.getLogger("shardplan.remote")
_REDIAL_S = 0.1
_REDIAL_SERVING_S = 1.0
_DRAIN_S = 10.0
_POLL_S = 0.1


class WorkerOptions(NamedTuple):
    """The options of `shardplan worker`. It has a `rendezvous`, or an address to `listen` at."""

    rendezvous: str | None = None
    listen: str | None = None
    bind: str | None = None
    emulate: bool = False
    mmap: bool = False
    metrics_port: int | None = None


class RunningWorker:
    """Checks the options, takes the ports, loads the shards, and then serves in threads."""

    def __init__(
        self,
        plan: Plan,
        weights: Path | WeightSource,
        place: RankId,
        options: WorkerOptions,
    ) -> None:
        self._place, self._last_note = place, ""
        self._fatal: BaseException | None = None
        bind = None if options.bind is None else own_address(options.bind, "--bind")
        if options.listen is None:
            address, listener = parse_address(options.rendezvous, "--rendezvous"), None
        else:
            # Bound now, so that a port in use is known before the load. It listens after that.
            listener = bound(parse_address(options.listen, "--listen", anywhere=True), "--listen")
            address = Address(*listener.getsockname()[:2])
        layout = lay_out(plan)[place]
        inventory = Inventory(weights, partial(_load, plan, layout, options))
        self._worker = worker = Worker(plan, layout, inventory, bind, listener is not None)
        if options.metrics_port is not None:
            host = address.host if listener else bind or "127.0.0.1"
            serve_health(worker, Address(host, options.metrics_port))
        with naming_tables([stored.shard for stored in layout.shards if layout.on_disk]):
            inventory.start()
        self._acceptor = None
        if listener is None:
            self._in_thread(partial(self._dial, address))
        else:
            self._acceptor = Acceptor(listener, self._attend)
            self._acceptor.start()
            _LOG.info("listening at %s, with no authentication", address)
        worker.is_started = True

    def wait(self, should_stop: Callable[[], bool]) -> None:
        """Returns once it has drained: each launcher has let go, or has had long enough to."""
        while not should_stop():
            if self._fatal is not None:
                raise self._fatal
            sleep(_POLL_S)
        self._worker.draining.set()
        if self._acceptor is not None:
            self._acceptor.close()
        deadline = monotonic() + _DRAIN_S
        while self._worker.inventory.sessions and monotonic() < deadline:
            sleep(_POLL_S)

    def _in_thread(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._fatal = error

        Thread(target=run, daemon=True).start()

    def _attend(self, connection: socket.socket) -> None:
        try:
            self._worker.attend(connection)
        except RefusedError as error:
            self._note(str(error))

    def _dial(self, rendezvous: Address) -> None:
        """It dials while it serves too, since only the launcher knows when it needs a link."""
        worker = self._worker
        while not worker.draining.is_set():
            worker.link_ended.clear()
            try:
                with dial(rendezvous, HANDSHAKE.total_seconds()) as connection:
                    worker.attend(connection)
                self._last_note = ""
            except RefusedError as error:
                # One that has served stays, so that a wrong launcher cannot stop a fleet.
                if not worker.has_served:
                    raise RankDownError(*self._place, str(error)) from None
                self._note(str(error))
            except OSError as error:
                self._note(f"waiting for a launcher at {rendezvous}: {cause_of(error)}")
            worker.link_ended.wait(_REDIAL_SERVING_S if worker.inventory.sessions else _REDIAL_S)

    def _note(self, message: str) -> None:
        if message != self._last_note:
            _LOG.info("%s", message)
        self._last_note = message


def _load(
    plan: Plan, layout: RankLayout, options: WorkerOptions, source: WeightSource
) -> LocalRank:
    group = plan.request.topology.group(layout.place.device_group)
    threads = max(1, group.host_cores // group.ranks_per_host)
    rank = load_ranks(plan, [layout], source, options.emulate, threads, options.mmap)[layout.place]
    count, size = len(layout.shards), format_bytes(layout.size_bytes)
    shards = "1 shard" if count == 1 else f"{count} shards"
    where = "disk" if layout.on_disk else rank.device
    _LOG.info("loaded %s of plan %.12s, %s on %s", shards, plan.id, size, where)
    if not count:
        _LOG.warning("the plan puts nothing here, so no launcher will call")
    return rank
