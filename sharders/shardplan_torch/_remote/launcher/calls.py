"""The launcher's end of a link. Threads' requests overlap, and the worker answers them in order."""

from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from threading import Event, Lock
from time import monotonic
from typing import Any, NamedTuple

import torch

from shardplan import BatchError, RankDownError
from shardplan._schema import RankId, format_bytes
from shardplan_torch._fused.slots import Array
from shardplan_torch._remote import wire
from shardplan_torch._remote.handshake import Offer
from shardplan_torch._remote.link import Link, cause_of
from shardplan_torch._remote.wire import HEADER, RECEIPT, Kind, Outcome
from shardplan_torch._store.catalog import Version
from shardplan_torch._transfer import HOST

# The shape and type of an answer that is expected.
AnswerSpec = tuple[tuple[int, int], torch.dtype]


class Caller:
    """Sends requests over one link. Any fault closes it, so that a late answer is never read."""

    def __init__(self, link: Link, place: RankId, offer: Offer, timeout_s: float) -> None:
        self.link, self.place, self.worker, self.timeout_s = link, place, offer.worker, timeout_s
        self.failure: str | None = None
        self.ended = Event()
        self.received = 0
        self.offered: set[Version] = set()  # the later versions that the worker last had
        # What the worker's receipts have said:
        self.serves: Version | None = None  # the last of the launcher's versions that it had
        self.fault = ""  # why it reads no more changes
        self.is_draining = False
        self._limit_bytes = offer.limit_bytes
        self._lock = Lock()
        self._sent = 0
        # gloo forgets a transfer that nobody holds, and would then stall on its bytes.
        self._under_way: deque[tuple[int, list[Any]]] = deque()

    @property
    def waiting(self) -> int:
        """The requests that are under way."""
        return self._sent - self.received

    def start(
        self,
        version: Version,
        kind: Kind,
        arrays: Sequence[Array] = (),
        specs: Sequence[AnswerSpec] = (),
    ) -> "Call":
        """Sends a request, whose answers will have these shapes and types."""
        request = wire.pack(arrays)
        each = [rows * columns * dtype.itemsize for (rows, columns), dtype in specs]
        answer_bytes = sum(each)
        asked = len(each) - each.count(0), *version
        sizes = len(request) - HEADER.size, answer_bytes
        if max(sizes) > self._limit_bytes:
            raise BatchError(
                f"this call would move {format_bytes(max(sizes))} to or from {self.place}, and "
                f"the limit is {format_bytes(self._limit_bytes)}. Split the batch, or plan for it"
            )
        with self._lock:
            self._sent = number = self._sent + 1
            header = wire.MAGIC, number, self.received, kind, len(arrays), *sizes, *asked
            HEADER.pack_into(request, 0, *header)
            tag, link = wire.tag_of(number), self.link
            try:
                # The request leaves first, and the rest is done while the worker looks up.
                transfers = self._send(request, tag)
                answers = [torch.empty(shape, dtype=dtype, device=HOST) for shape, dtype in specs]
                transfers += [link.receive(answer, tag) for answer in answers if answer.nbytes]
                receipt = bytearray(RECEIPT.size)
                transfers.append(link.receive(wire.tensor_of(receipt), tag + 1))
            except RuntimeError as error:
                raise self.fail(_lost(error)) from None
            except BaseException:
                self.fail("a request to it was interrupted")
                raise
            while self._under_way and self._under_way[0][0] <= self.received:
                self._under_way.popleft()
            self._under_way.append((number, transfers))
        deadline = monotonic() + self.timeout_s
        return Call(self, version, (number, answer_bytes), transfers, answers, receipt, deadline)

    def fail(self, reason: str) -> RankDownError:
        """The first reason is kept: the others follow from it."""
        self.failure = self.failure or reason
        self.link.close()
        self.ended.set()
        return RankDownError(*self.place, self.failure)

    def _send(self, request: bytearray, tag: int) -> list[Any]:
        message = wire.tensor_of(request)
        if len(request) <= wire.INBOX_BYTES:
            return [self.link.send(message, wire.INBOX_TAG)]
        header, payload = message[: HEADER.size], message[HEADER.size :]
        return [self.link.send(header, wire.INBOX_TAG), self.link.send(payload, tag)]


class Call(NamedTuple):
    """A request that has been sent, and the buffers that its answers and receipt arrive in."""

    caller: Caller
    version: Version
    expected: tuple[int, int]  # what the receipt must say: the request's number, the bytes answered
    transfers: list[Any]
    answers: list[torch.Tensor]
    receipt: bytearray
    deadline: float

    def collect(self) -> list[torch.Tensor]:
        caller = self.caller
        try:
            # gloo counts whole milliseconds, and takes 0 for no limit.
            self.transfers[-1].wait(timedelta(0, max(self.deadline - monotonic(), 0) + 0.002))
        except RuntimeError as error:
            late = "imeout" in str(error) or "Timed out" in str(error)
            reason = f"it did not answer within {caller.timeout_s:g} s" if late else _lost(error)
            raise caller.fail(reason) from None
        number, size, outcome, has_version, draining, said = RECEIPT.unpack(self.receipt)
        text = said.rstrip(b"\0").decode(errors="replace") if said[0] else ""
        if outcome == Outcome.REFUSED:
            raise caller.fail(f"it refused a request: {text!r}")
        if (number, size) != (self.expected[0], 0 if outcome else self.expected[1]):
            raise caller.fail("its answer was not the one asked for")
        self.transfers.clear()
        if number > caller.received:
            caller.received, caller.fault, caller.is_draining = number, text, bool(draining)
            if caller.serves is None or self.version >= caller.serves:
                caller.serves = self.version if has_version else None
        if outcome:
            raise RankDownError(*caller.place, behind(self.version, text))
        return self.answers


def behind(version: Version, fault: str) -> str:
    return (
        f"the launcher serves version {version.number}, and its worker is behind: "
        f"{fault or 'its folder does not have that yet'}"
    )


def _lost(error: RuntimeError) -> str:
    return f"its connection was lost ({cause_of(error)})"
