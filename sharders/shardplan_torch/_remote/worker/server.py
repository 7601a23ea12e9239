"""The worker's end of a link: takes requests in order, and answers or refuses each."""

import logging
from collections import deque
from datetime import timedelta
from threading import Lock
from typing import Any

import numpy as np
import torch

from shardplan_torch._fused.slots import Array
from shardplan_torch._remote import wire
from shardplan_torch._remote.link import Link
from shardplan_torch._remote.wire import HEADER, RECEIPT, Header, Kind, RefusedError
from shardplan_torch._remote.worker.shards import Shards

_LOG = logging.getLogger("shardplan.remote")
# Every wait in gloo has an end. An idle launcher sends heartbeats, so only a dead link meets it.
_SILENCE = timedelta(days=1)


class Server:
    """Answers a link's requests from a worker's shards. One server outlives all its links."""

    def __init__(self, shards: Shards, limit_bytes: int) -> None:
        self.history = ""
        self._shards = shards
        self._limit_bytes = limit_bytes
        self._lock = Lock()
        self._actions = {
            Kind.PING.value: lambda *_: [],
            Kind.LOOKUP.value: shards.look_up,
            Kind.WRITE.value: shards.write,
            Kind.READ.value: shards.read,
            Kind.RESTORE.value: shards.restore,
        }

    def serve(self, link: Link) -> None:
        """Raises gloo's `RuntimeError` when the link ends."""
        inbox = np.empty(wire.INBOX_BYTES, np.uint8)
        message, start = torch.from_numpy(inbox), inbox.data[: HEADER.size]
        # A send is held until the launcher says that it arrived. To wait for it instead would
        # hang whenever the launcher died in the middle of it.
        sent: deque[tuple[int, list[Any]]] = deque()
        arrival = link.receive(message, wire.INBOX_TAG)
        while True:
            arrival.wait(_SILENCE)
            header = Header._make(HEADER.unpack_from(start))
            sent.append((header.number, self._answer(link, header, inbox)))
            arrival = link.receive(message, wire.INBOX_TAG)
            while len(sent) > 1 and sent[0][0] <= header.received:
                sent.popleft()

    def _answer(self, link: Link, header: Header, inbox: Array) -> list[Any]:
        answers, refusal = [], ""
        try:
            self._check(header)
            answers = self._act(
                link, header, wire.unpack(_payload(link, header, inbox), header.arrays)
            )
        except (RefusedError, MemoryError) as error:
            refusal = str(error) or "out of memory"
            _LOG.warning("refused a request: %s", refusal)
        tag = wire.tag_of(header.number)
        sends = [link.send(answer, tag) for answer in answers if answer.nbytes]
        size = sum([answer.nbytes for answer in answers])
        receipt = bytearray(RECEIPT.pack(header.number, size, refusal.encode()))
        sends.append(link.send(wire.tensor_of(receipt), tag + 1))
        return sends

    def _check(self, header: Header) -> None:
        if header.magic != wire.MAGIC or header.kind not in self._actions:
            raise RefusedError("its header is not one of shardplan's")
        for size in (header.payload_bytes, header.answer_bytes):
            if not 0 <= size <= self._limit_bytes:
                raise RefusedError(f"{size} bytes are beyond the limit of {self._limit_bytes}")

    def _act(self, link: Link, header: Header, arrays: list[Array]) -> list[torch.Tensor]:
        with self._lock:
            # A write that the launcher gave up on must not land after those of the next link.
            if not link.is_open:
                raise RuntimeError("the launcher has given this link up")
            if header.kind == Kind.RESTORE and self.history != link.name:
                self.history = link.name
                if self._shards.updated_runs:
                    _LOG.warning("setting rows that were updated earlier back to the checkpoint's")
            try:
                return self._actions[header.kind](arrays, header.answer_bytes)
            except RefusedError:
                raise
            except Exception as error:  # such as a full GPU, or a checkpoint that went bad
                raise RefusedError(f"{type(error).__name__}: {error}") from error


def _payload(link: Link, header: Header, inbox: Array) -> Array:
    if HEADER.size + header.payload_bytes <= wire.INBOX_BYTES:
        return inbox[HEADER.size : HEADER.size + header.payload_bytes]
    payload = np.empty(header.payload_bytes, np.uint8)
    link.receive(torch.from_numpy(payload), wire.tag_of(header.number)).wait(_SILENCE)
    return payload
