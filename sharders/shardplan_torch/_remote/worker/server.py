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
from shardplan_torch._remote.wire import HEADER, RECEIPT, Header, Kind, Outcome, RefusedError
from shardplan_torch._remote.worker.inventory import Lease
from shardplan_torch._remote.worker.shards import Shards

_LOG = logging.getLogger("shardplan.remote")
# With more answers than this on their way to one launcher, its next request waits.
_WAITING_BYTES = 64 << 20
_WAITING_REQUESTS = 1024
_NO_ANSWER = torch.zeros(1, dtype=torch.uint8, device="cpu")
_ACTIONS = {
    Kind.LOOKUP.value: Shards.look_up,
    Kind.WRITE.value: Shards.write,
    Kind.READ.value: Shards.read,
}


class ServerSettings(NamedTuple):
    """What all links of one worker share."""

    limit_bytes: int
    takes_writes: bool
    silence: timedelta  # an idle launcher sends heartbeats, so only a hung one keeps it up
    tally: Tally
    draining: Event


class _Sent(NamedTuple):
    number: int
    size_bytes: int
    transfers: list[Any]


class Server:
    """Answers one link's requests from the shards that it has leased."""

    def __init__(self, link: Link, lease: Lease, settings: ServerSettings) -> None:
        self._link, self._lease, self._settings = link, lease, settings
        self._loaded = lease.loaded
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
            text = self._loaded.follower.fault or ""
        except (RefusedError, MemoryError) as error:
            outcome, text = Outcome.REFUSED, str(error) or "out of memory"
            _LOG.warning("refused a request: %s", text)
            tally.errors += 1
        tag, size = wire.tag_of(header.number), header.answer_bytes if answers else 0
        if outcome is Outcome.OTHER_VERSION:  # the link goes on, so no receive may be left waiting
            answers = [_NO_ANSWER] * header.answers
        transfers = [link.send(answer, tag) for answer in answers or () if answer.nbytes]
        follower, draining = self._loaded.follower, self._settings.draining.is_set()
        versions = follower.oldest.number, follower.newest.number
        receipt = RECEIPT.pack(header.number, size, outcome, *versions, draining, text.encode())
        transfers.append(link.send(wire.tensor_of(bytearray(receipt)), tag + 1))
        if header.kind == Kind.LOOKUP and outcome is Outcome.ANSWERED:
            tally.looked_up(perf_counter() - start)
        return _Sent(header.number, size, transfers)

    def _check(self, header: Header) -> None:
        known = header.kind in _ACTIONS or header.kind == Kind.PING
        if header.magic != wire.MAGIC or not known:
            raise RefusedError("its header is not one of shardplan's")
        limit = self._settings.limit_bytes
        for size in (header.payload_bytes, header.answer_bytes):
            if not 0 <= size <= limit:
                raise RefusedError(f"{size} bytes are beyond the limit of {limit}")
        if not 0 <= header.answers <= header.arrays:
            raise RefusedError(f"{header.arrays} arrays cannot have {header.answers} answers")
        if header.kind == Kind.WRITE and not self._settings.takes_writes:
            raise RefusedError("a listening worker takes no writes. Use publish_rows")

    def _act(self, header: Header, arrays: list[Array]) -> list[torch.Tensor] | None:
        """None if the shards cannot be brought to the request's version."""
        loaded, gate = self._loaded, self._loaded.gate
        self._lease.version = header.version
        loaded.catch_up(header.version)
        if header.kind == Kind.PING:
            return []
        if header.kind != Kind.WRITE:
            with gate.reading():
                if loaded.follower.version.number == header.version:
                    return self._run(header, arrays)
        with gate.alone():
            if loaded.follower.version_at(header.version) is None:
                return None
            loaded.follower.move(header.version)
            return self._run(header, arrays)

    def _run(self, header: Header, arrays: list[Array]) -> list[torch.Tensor]:
        loaded = self._loaded
        # A write that the launcher gave up on must not land after those of the next link.
        if not self._link.is_open:
            raise RuntimeError("the launcher has given this link up")
        if loaded.history is not None and loaded.history != self._lease.history:
            raise RefusedError("another launcher has written to its rows")
        if wire.short_digest(loaded.follower.version.digest) != header.digest:
            raise RefusedError(f"its folder has other changes up to version {header.version}")
        if header.kind == Kind.WRITE:
            loaded.history = self._lease.history
        elif header.kind == Kind.LOOKUP:
            self._settings.tally.ids += sum(map(len, arrays[1::3]))
        try:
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
