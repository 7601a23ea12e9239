"""`shardplan worker`: loads one rank's shards, then serves any launcher at the rendezvous."""

import logging
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Event, Thread
from time import sleep
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError
from torch._C._distributed_c10d import TCPStore

from shardplan import Plan, RankDownError
from shardplan._schema import RankId, format_bytes
from shardplan_torch._layout import lay_out
from shardplan_torch._ranks.local import LocalRank, load_ranks
from shardplan_torch._remote import handshake
from shardplan_torch._remote.address import Address, own_address, parse_rendezvous, route_to
from shardplan_torch._remote.handshake import LAUNCHER_KEY, VACANT, Claim, Identity
from shardplan_torch._remote.link import HANDSHAKE, WORKER, Link, cause_of
from shardplan_torch._remote.wire import limit_bytes
from shardplan_torch._remote.worker.server import Server
from shardplan_torch._remote.worker.shards import Shards
from shardplan_torch._weights.source import WeightSource

Result = TypeVar("Result")

_LOG = logging.getLogger("shardplan.remote")
_POLL_S = 0.05
_SERVING_POLL_S = 1.0
_STORE_TIMEOUT_S = 10.0


def run_worker(
    plan: Plan,
    checkpoint: WeightSource,
    place: RankId,
    rendezvous: str,
    bind: str | None,
    emulate: bool,
    on_loaded: Callable[[], object] = lambda: None,
) -> NoReturn:
    address = parse_rendezvous(rendezvous, "--rendezvous")
    bind = None if bind is None else own_address(bind, "--bind")
    assert checkpoint.lineage is not None
    shards = Shards(_load(plan, place, checkpoint, emulate), checkpoint)
    on_loaded()
    server = Server(shards, limit_bytes(plan, place))
    _Worker(server, Identity.of(plan, checkpoint.lineage), place, address, bind).run()


def _load(plan: Plan, place: RankId, source: WeightSource, emulate: bool) -> LocalRank:
    layout = lay_out(plan)[place]
    group = plan.request.topology.group(place.device_group)
    threads = max(1, group.host_cores // group.ranks_per_host)
    rank = load_ranks(plan, [layout], source, emulate, threads)[place]
    count, size = len(layout.shards), format_bytes(layout.size_bytes)
    shards = "1 shard" if count == 1 else f"{count} shards"
    _LOG.info("loaded %s of plan %.12s, %s on %s", shards, plan.id, size, rank.device)
    if not count:
        _LOG.warning("the plan puts nothing here, so no launcher will call")
    return rank


class _Worker:
    """The loop that finds a launcher, claims its rank there, and serves each new link."""

    def __init__(
        self, server: Server, identity: Identity, place: RankId, address: Address, bind: str | None
    ) -> None:
        self._server = server
        self._identity = identity
        self._place = place
        self._seat_key, self._refused_key = handshake.seat_key(place), handshake.refused_key(place)
        self._address = address
        self._bind = bind
        self._link: Link | None = None
        self._link_ended = Event()
        self._link_ended.set()
        self._has_served = False
        self._store_timeout_s = _STORE_TIMEOUT_S
        self._last_note = ""

    def run(self) -> NoReturn:
        while True:
            try:
                address, own = route_to(self._address, HANDSHAKE.total_seconds())
                store = self._ask(TCPStore, *address, timeout=HANDSHAKE)
                self._attend(store, self._bind or own)
            except RankDownError:
                raise
            except (OSError, RuntimeError, ValidationError) as error:
                self._note(f"waiting for a launcher at {self._address}: {cause_of(error)}")
            sleep(2 * _POLL_S)

    def _attend(self, store: TCPStore, bind: str) -> NoReturn:
        """Stays with one launcher until its store fails."""
        while not self._ask(store.check, [LAUNCHER_KEY]):
            sleep(_POLL_S)
        launcher = Identity.model_validate_json(self._ask(store.get, LAUNCHER_KEY))
        if refusal := launcher.refusal(self._identity):
            self._be_refused(store, refusal)
        while True:
            name = uuid.uuid4().hex
            claim = Claim(identity=self._identity, link=name, history=self._server.history)
            text = claim.model_dump_json()
            if self._ask(store.compare_set, self._seat_key, VACANT, text) == text.encode():
                self._join(store, name, bind)
            if self._link_ended.wait(_SERVING_POLL_S):
                sleep(_POLL_S)

    def _be_refused(self, store: TCPStore, refusal: str) -> NoReturn:
        """Reports a mismatch. A worker that has served before stays up for the next launcher."""
        with suppress(RuntimeError):
            self._ask(store.set, self._refused_key, self._identity.model_dump_json())
            self._ask(store.check, [LAUNCHER_KEY])  # its reply shows that the above arrived
        if not self._has_served:
            raise RankDownError(*self._place, refusal)
        self._note(refusal)
        while True:
            sleep(2 * _POLL_S)
            self._ask(store.check, [LAUNCHER_KEY])

    def _join(self, store: TCPStore, name: str, bind: str) -> None:
        if (old := self._link) is not None:
            old.close()
        self._link = link = self._ask(Link, store, name, WORKER, bind)
        self._link_ended = ended = Event()
        self._has_served, self._last_note = True, ""
        _LOG.info("serving the launcher at %s from %s", self._address, bind)
        Thread(target=self._serve, args=(link, ended), daemon=True).start()

    def _serve(self, link: Link, ended: Event) -> None:
        try:
            self._server.serve(link)
        except RuntimeError as error:
            _LOG.warning("the link to the launcher ended: %s", cause_of(error))
        finally:
            link.close()
            ended.set()

    def _ask(self, function: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
        """Calls the store with a timeout, in a thread: it would wait for ever for a lost host."""
        outcome: Future[Result] = Future()

        def call() -> None:
            try:
                outcome.set_result(function(*arguments, **options))
            except Exception as error:
                outcome.set_exception(error)

        Thread(target=call, daemon=True).start()
        try:
            result = outcome.result(self._store_timeout_s)
        except TimeoutError:
            self._store_timeout_s *= 2  # each timeout strands a thread, so keep them few
            raise TimeoutError("it does not answer") from None
        self._store_timeout_s = _STORE_TIMEOUT_S
        return result

    def _note(self, message: str) -> None:
        if message != self._last_note:
            _LOG.info("%s", message)
        self._last_note = message
