"""The worker's end of a link: takes requests in order, and answers or refuses each."""

import logging
from collections import deque
from datetime import timedelta
from threading import Event
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from shardplan_torch._counters import Tally
from shardplan_torch._fused.slots import Array
from shardplan_torch._remote import wire
from shardplan_torch._remote.link import Link
from shardplan_torch._remote.wire import (
    HEADER,
    MOST_OFFERED,
    RECEIPT,
    Header,
    Kind,
    Outcome,
    RefusedError,
)
from shardplan_torch._remote.worker.inventory import Inventory, Loaded, Session
from shardplan_torch._remote.worker.shards import Shards, check_size
from shardplan_torch._store.catalog import Version

_LOG = logging.getLogger("shardplan.remote")
# With more answers than this on their way to one launcher, its next request waits.
_WAITING_BYTES = 64 << 20
_WAITING_REQUESTS = 1024
# Launchers that follow the folder are no more versions apart than this.
_NEAR = 32
_NO_ANSWER = torch.zeros(1, dtype=torch.uint8, device="cpu")
_ACTIONS = {
    Kind.LOOKUP.value: Shards.look_up,
    Kind.READ.value: Shards.read,
}


class ServerSettings(NamedTuple):
    """What all links of one worker share."""

    limit_bytes: int
    silence: timedelta  # an idle launcher sends heartbeats, so only a hung one keeps it up
    tally: Tally
    draining: Event


class _Sent(NamedTuple):
    number: int
    size_bytes: int
    transfers: list[Any]


class Server:
    """Answers one link's requests, each at the version that it names."""

    def __init__(
        self, link: Link, session: Session, inventory: Inventory, settings: ServerSettings
    ) -> None:
        self._link, self._session, self._settings = link, session, settings
        self._inventory = inventory
        self._inbox = np.empty(wire.INBOX_BYTES, np.uint8)

    def serve(self) -> None:
        """Raises gloo's `RuntimeError` when the link ends."""
        message, start = torch.from_numpy(self._inbox), self._inbox.data[: HEADER.size]
        link, silence = self._link, self._settings.silence
        # A send is held until the launcher says that it arrived. To wait for each instead would
        # take until the timeout whenever the launcher died in the middle of one.
        sent: deque[_Sent] = deque()
        waiting_bytes = 0
        arrival = link.receive(message, wire.INBOX_TAG)
        while True:
            arrival.wait(silence)
            header = Header._make(HEADER.unpack_from(start))
            sent.append(self._answer(header))
            waiting_bytes += sent[-1].size_bytes
            arrival = link.receive(message, wire.INBOX_TAG)
            while len(sent) > 1:
                if sent[0].number > header.received:
                    if waiting_bytes <= _WAITING_BYTES and len(sent) <= _WAITING_REQUESTS:
                        break
                    for transfer in sent[0].transfers:
                        transfer.wait(min(silence, timedelta(minutes=1)))
                waiting_bytes -= sent.popleft().size_bytes

    def _answer(self, header: Header) -> _Sent:
        start, tally, link = perf_counter(), self._settings.tally, self._link
        answers: list[torch.Tensor] | None = None
        try:
            self._check(header)
            answers = self._act(header, wire.unpack(self._payload(header), header.arrays))
            outcome = Outcome.OTHER_VERSION if answers is None else Outcome.ANSWERED
            main = self._inventory.main_of(self._session.checkpoint)
            text = (main and main.fault) or ""
        except (RefusedError, MemoryError) as error:
            outcome, text = Outcome.REFUSED, str(error) or "out of memory"
            _LOG.warning("refused a request: %s", text)
            tally.errors += 1
        tag, size = wire.tag_of(header.number), header.answer_bytes if answers else 0
        if outcome is Outcome.OTHER_VERSION:  # the link goes on, so no receive may be left waiting
            answers = [_NO_ANSWER] * header.answers
        transfers = [link.send(answer, tag) for answer in answers or () if answer.nbytes]
        has_version = self._inventory.find(Version(header.version, header.digest)) is not None
        state = has_version, self._settings.draining.is_set(), text.encode(errors="replace")
        receipt = RECEIPT.pack(header.number, size, outcome, *state)
        transfers.append(link.send(wire.tensor_of(bytearray(receipt)), tag + 1))
        if header.kind == Kind.LOOKUP and outcome is Outcome.ANSWERED:
            tally.looked_up(perf_counter() - start)
        return _Sent(header.number, size, transfers)

    def _check(self, header: Header) -> None:
        known = header.kind in _ACTIONS or header.kind in (Kind.PING, Kind.OFFER)
        if header.magic != wire.MAGIC or not known:
            raise RefusedError("its header is not one of shardplan's")
        limit = self._settings.limit_bytes
        for size in (header.payload_bytes, header.answer_bytes):
            if not 0 <= size <= limit:
                raise RefusedError(f"{size} bytes are beyond the limit of {limit}")
        if not 0 <= header.answers <= header.arrays + (header.kind == Kind.OFFER):
            raise RefusedError(f"{header.arrays} arrays cannot have {header.answers} answers")

    def _act(self, header: Header, arrays: list[Array]) -> list[torch.Tensor] | None:
        """None if the shards cannot be brought to the request's version."""
        session, version = self._session, Version(header.version, header.digest)
        # A launcher never goes back on a link, but its heartbeat may be overtaken.
        session.version = max(session.version, version)
        if header.kind == Kind.PING:
            return []
        if header.kind == Kind.OFFER:
            offered = np.full((MOST_OFFERED, 2), -1, np.int64)
            check_size(offered.nbytes, header.answer_bytes)
            if versions := self._inventory.versions_after(session)[:MOST_OFFERED]:
                offered[: len(versions)] = versions
            return [torch.from_numpy(offered)]
        while loaded := self._inventory.find_soon(session, version):
            replica = loaded.replica
            with replica.gate.lookups.enter():
                if replica.version == version:
                    return self._run(loaded, header, arrays)
            with replica.gate.alone():
                if replica.has(version):  # or else it has just been left to another replica
                    return self._run(loaded, header, arrays, version)
        return None

    def _run(
        self, loaded: Loaded, header: Header, arrays: list[Array], move_to: Version | None = None
    ) -> list[torch.Tensor]:
        if header.kind == Kind.LOOKUP:
            self._settings.tally.ids += sum(map(len, arrays[1::3]))
        try:
            if move_to is not None:
                start, behind = perf_counter(), loaded.replica.version.number - move_to.number
                loaded.replica.move(move_to)
                seeking_s = self._session.seeking_s + perf_counter() - start
                self._session.seeking_s = seeking_s if behind > _NEAR else 0.0
            return _ACTIONS[header.kind](loaded.shards, arrays, header.answer_bytes)
        except RefusedError:
            raise
        except Exception as error:  # such as a full GPU
            raise RefusedError(f"{type(error).__name__}: {error}") from error

    def _payload(self, header: Header) -> Array:
        if HEADER.size + header.payload_bytes <= wire.INBOX_BYTES:
            return self._inbox[HEADER.size : HEADER.size + header.payload_bytes]
        payload = np.empty(header.payload_bytes, np.uint8)
        arrival = self._link.receive(torch.from_numpy(payload), wire.tag_of(header.number))
        arrival.wait(self._settings.silence)
        return payload
