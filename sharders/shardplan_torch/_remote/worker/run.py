"""`shardplan worker`: loads one rank's shards, and serves them until it is told to stop."""

import resource
import socket
from collections.abc import Callable
from functools import partial
from threading import Thread
from time import monotonic, sleep
from typing import NamedTuple

import torch
from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from shardplan import Plan
from shardplan._cores import cores
from shardplan._schema import RankId, format_bytes
from shardplan_torch._bucket.place import Place
from shardplan_torch._layout import RankLayout, lay_out
from shardplan_torch._ranks.loading import load_ranks
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._remote.address import Address, own_address, parse_address, reserved
from shardplan_torch._remote.grpc_core import prepare_grpc
from shardplan_torch._remote.listener import Listener
from shardplan_torch._remote.notes import LOG
from shardplan_torch._remote.tls import Credentials, Tls
from shardplan_torch._remote.wire import SERVICE
from shardplan_torch._remote.worker.announcing import announce
from shardplan_torch._remote.worker.health import serve_health, why_not_ready
from shardplan_torch._remote.worker.inventory import Inventory
from shardplan_torch._remote.worker.worker import RankWorker
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.folder import check_ours
from shardplan_torch._store.opening import naming_tables

_LEAVING_S = 2.0  # in which launchers hear that it drains, and stop calling
_DRAIN_S = 10.0
_POLL_S = 0.25


class WorkerOptions(NamedTuple):
    """The options of `shardplan worker`. It has a `rendezvous`, or an address to `listen` at."""

    rendezvous: str | None = None
    listen: str | None = None
    bind: str | None = None
    emulate: bool = False
    mmap: bool = False
    metrics_port: int | None = None
    tls: Tls = None


class RunningWorker:
    """Checks the options, takes the ports, loads the shards, and then serves in threads."""

    def __init__(
        self,
        plan: Plan,
        weights: Place | WeightSource,
        place: RankId,
        options: WorkerOptions,
    ) -> None:
        prepare_grpc()
        _use_what_the_host_gives()
        self._fatal: BaseException | None = None
        self._listener: Listener | None = None
        self._health, self._is_ready = HealthServicer(), False
        bind = None if options.bind is None else own_address(options.bind, "--bind")
        if options.listen is None:
            address, reservation = parse_address(options.rendezvous, "--rendezvous"), None
        else:
            address = parse_address(options.listen, "--listen", anywhere=True)
            reservation = reserved(address, "--listen")
        layout = lay_out(plan)[place]
        inventory = Inventory(weights, partial(_load, plan, layout, options))
        self._worker = worker = RankWorker(plan, layout, inventory)
        if options.metrics_port is not None:
            host = reservation.getsockname()[0] if reservation else bind or "127.0.0.1"
            serve_health(worker, Address(host, options.metrics_port))
        with naming_tables([stored.shard for stored in layout.shards if layout.on_disk]):
            if folder := None if isinstance(weights, WeightSource) else weights:
                check_ours(folder, "a worker")
            self._credentials = Credentials(options.tls, folder)
            inventory.start()
        if reservation is None:
            Thread(target=self._announce, args=(address, bind), daemon=True).start()
        else:
            self._listen(reservation)
        worker.is_started = True
        self._report_health()

    def wait(self, should_stop: Callable[[], bool]) -> None:
        """Returns once it has drained: each launcher has let go, or has had long enough to."""
        while not should_stop():
            if self._fatal is not None:
                raise self._fatal
            self._report_health()
            sleep(_POLL_S)
        self._worker.draining.set()
        self._report_health()
        start = monotonic()
        while self._worker.inventory.attached() and monotonic() < start + _LEAVING_S:
            sleep(_POLL_S / 5)
        if self._listener is not None:
            self._listener.close(_DRAIN_S - _LEAVING_S)

    def _listen(self, reservation: socket.socket) -> Address:
        worker, identities = self._worker, self._credentials.current
        self._listener = Listener(
            reservation,
            identities,
            lambda _: worker.offer,
            is_worker=True,
            methods=worker.methods,
            add=partial(add_HealthServicer_to_server, self._health),
            limit_bytes=worker.offer.limit_bytes,
        )
        how = "with mutual TLS" if identities()[0].key else "in plain text, to anyone"
        LOG.info("listening at %s, %s", self._listener.address, how)
        return self._listener.address

    def _announce(self, rendezvous: Address, bind: str | None) -> None:
        def listen(host: str) -> Address:
            return self._listen(reserved(Address(bind or host, 0), "--bind"))

        try:
            announce(self._worker, rendezvous, self._credentials, listen)
        except BaseException as error:
            self._fatal = error

    def _report_health(self) -> None:
        if (is_ready := why_not_ready(self._worker) is None) != self._is_ready:
            status = HealthCheckResponse.SERVING if is_ready else HealthCheckResponse.NOT_SERVING
            for service in ("", SERVICE):
                self._health.set(service, status)
        self._is_ready = is_ready


def _use_what_the_host_gives() -> None:
    """Fits torch's threads to the cores, and raises the limit on open files. torch does not heed a
    cgroup's quota, and the usual limit on files suits `select`."""
    torch.set_num_threads(min(torch.get_num_threads(), cores()))
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _load(
    plan: Plan, layout: RankLayout, options: WorkerOptions, source: WeightSource
) -> LocalRank:
    group = plan.request.topology.group(layout.place.device_group)
    threads = max(1, group.host_cores // group.ranks_per_host)
    rank = load_ranks(plan, [layout], source, options.emulate, threads, options.mmap)[layout.place]
    count, size = len(layout.shards), format_bytes(layout.size_bytes)
    shards = "1 shard" if count == 1 else f"{count} shards"
    where = "disk" if layout.on_disk else rank.device
    LOG.info("loaded %s of plan %.12s, %s on %s", shards, plan.id, size, where)
    if not count:
        LOG.warning("the plan puts nothing here, so no launcher will call")
    return rank
