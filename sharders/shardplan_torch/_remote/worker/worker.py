"""A worker's gRPC service: whom it serves, and what it tells them."""

import secrets
from collections.abc import Iterator
from concurrent.futures import wait
from threading import Event
from time import monotonic

import grpc
from pydantic import ValidationError

from shardplan import Plan
from shardplan._schema import MOST_LAUNCHERS
from shardplan_torch._counters import Tally
from shardplan_torch._layout import RankLayout
from shardplan_torch._remote import wire
from shardplan_torch._remote.listener import NewThreads
from shardplan_torch._remote.notes import LOG, Notes
from shardplan_torch._remote.wire import Demand, Offer, RefusedError, Standing
from shardplan_torch._remote.worker.inventory import Inventory, Session
from shardplan_torch._remote.worker.requests import Requests

_LOADING_S = 0.25  # between two answers to a launcher that waits for a load
_WANTED_S = 0.02  # for which an answer waits for the version that the launcher has already read


class RankWorker:
    """Serves one rank to each launcher that attaches."""

    def __init__(self, plan: Plan, layout: RankLayout, inventory: Inventory) -> None:
        self.inventory, self.tally, self.draining = inventory, Tally(), Event()
        self.is_started = self.has_served = False
        #: Why it last refused a launcher, and since when it has been refusing.
        self.refusal: tuple[str, float] | None = None
        self.offer = Offer(
            plan=plan.id,
            device_group=layout.place.device_group,
            rank=layout.place.rank,
            layout=layout.fingerprint,
            worker=secrets.randbits(63),
            limit_bytes=wire.limit_bytes(plan, layout.place),
        )
        requests = Requests(layout, inventory, self.offer.limit_bytes, self.tally)
        self.methods = {
            wire.ATTACH: grpc.stream_stream_rpc_method_handler(self._attach),
            wire.LOOK_UP: grpc.unary_unary_rpc_method_handler(requests.look_up),
            wire.READ: grpc.unary_unary_rpc_method_handler(requests.read),
        }
        self._notes = Notes()

    def _attach(self, texts: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        session, peer = None, _host_of(context.peer())
        try:
            for demand in map(Demand.model_validate_json, texts):
                if session is None:
                    session = self._session_for(demand, context)
                    self.inventory.enter(session)
                    admitted = NewThreads().submit(self.inventory.provide, session)
                if not session.is_served and wait([admitted], _LOADING_S).done:
                    admitted.result()
                    session.is_served = self.has_served = True
                    LOG.info("serving the launcher at %s", peer)
                yield self._standing(session, demand).model_dump_json().encode()
        except (RefusedError, ValidationError) as error:
            why = str(error) if isinstance(error, RefusedError) else "its demand is not shardplan's"
            self.refusal = why, self.refusal[1] if self.refusal else monotonic()
            self._notes.warn(f"refused the launcher at {peer}: {why}")
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, why)
        finally:
            if session is not None:
                self.inventory.leave(session)
                if session.is_served:
                    LOG.info("the link to the launcher ended: %s has gone", peer)

    def _session_for(self, demand: Demand, context: grpc.ServicerContext) -> Session:
        if self.draining.is_set():
            context.abort(grpc.StatusCode.UNAVAILABLE, "it is draining")
        if demand.layout != self.offer.layout:
            differ = wire.refusal("plan", self.offer.plan, demand.plan)
            raise RefusedError(f"{differ}, and the two have other shards on this rank")
        if len(self.inventory.attached()) >= MOST_LAUNCHERS:
            raise RefusedError(f"it has {MOST_LAUNCHERS} launchers already")
        return Session(demand.launcher, demand.checkpoint, demand.version, demand.follows)

    def _standing(self, session: Session, demand: Demand) -> Standing:
        if not session.is_served:
            return Standing(is_loading=True)
        session.version = demand.version
        if demand.wanted > demand.version:
            self.inventory.find_soon(session.launcher, demand.wanted, _WANTED_S)
        main = self.inventory.main_of(session.checkpoint)
        return Standing(
            is_draining=self.draining.is_set(),
            versions=frozenset(self.inventory.versions_from(session)[: 1 + wire.MOST_OFFERED]),
            fault=(main and main.fault) or "",
        )


def _host_of(peer: str) -> str:
    """A peer's host. gRPC gives "ipv4:HOST:PORT", or "ipv6:%5BHOST%5D:PORT"."""
    return peer.partition(":")[2].rpartition(":")[0].removeprefix("%5B").removesuffix("%5D")
