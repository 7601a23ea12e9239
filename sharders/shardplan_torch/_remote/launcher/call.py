"""A request to a rank, which goes to another replica if the first fails or is late."""

from collections.abc import Sequence
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any, NamedTuple

import grpc

from shardplan import BatchError, RankDownError
from shardplan._schema import format_bytes
from shardplan_torch._fused.slots import Array
from shardplan_torch._remote import wire
from shardplan_torch._remote.grpc_core import prepare_grpc
from shardplan_torch._remote.launcher.link import WorkerLink
from shardplan_torch._remote.launcher.links import Links
from shardplan_torch._remote.launcher.replicas import Replicas, behind

_MOST_SEARCHES = 3  # for a new link, in one call
_LEAST_SEARCH_S = 1.0  # for a call that has used up its timeout in waiting
_BUSY_S = 0.005  # between two requests to workers that have no room


class _Attempt(NamedTuple):
    link: WorkerLink
    sent_at: float


class Call:
    """One request to a rank, which is sent when it is made. The thread that made it then calls
    `answer` or `abandon`."""

    def __init__(
        self, links: Links, rank: Replicas, method: str, arrays: Sequence[Array], answer_bytes: int
    ) -> None:
        prepare_grpc()
        self._links, self._rank, self._method, self._version = links, rank, method, links.version
        header = wire.Header(
            links.name, rank.fingerprint, *links.version, answer_bytes, len(arrays)
        )
        self._request, self._answer_bytes = wire.pack(header, arrays), answer_bytes
        self._done: SimpleQueue[tuple[Any, float]] = SimpleQueue()
        self._attempts: dict[Any, _Attempt] = {}  # those under way, by gRPC's future
        self._tried: list[WorkerLink] = []
        self._busy: list[WorkerLink] = []
        self._searches = 0
        self._started_at, self._reason = monotonic(), ""
        self._send_somewhere()

    def answer(self) -> bytes:
        size = len(self._request) + self._answer_bytes
        patience_s = self._rank.patience_s(size)
        wait_s = max(self._started_at + patience_s - monotonic(), 0)
        try:
            while True:
                try:
                    future, done_at = self._done.get(timeout=wait_s)
                except Empty:
                    self._hedge()
                    continue
                finally:
                    wait_s = patience_s
                link, sent_at = self._attempts.pop(future)
                if (answer := self._answer_of(future, link)) is not None:
                    self._rank.count_answer(size, done_at - sent_at)
                    link.was_prompt()
                    for other in self._attempts.values():
                        if other.sent_at < sent_at:
                            other.link.was_late()
                    return answer
                if not self._attempts:
                    self._send_somewhere()
        finally:
            self.abandon()

    def abandon(self) -> None:
        while self._attempts:
            self._attempts.popitem()[0].cancel()

    def _hedge(self) -> None:
        """Asks a second replica, if the first is silent or an extra request can be afforded. A
        silent worker is not working on the request, so asking another adds no load."""
        waited_for = [attempt.link for attempt in self._attempts.values()]
        other = self._rank.choose(self._version, self._tried)
        for link in waited_for:
            link.ask()
        if other is None or other.is_silent() or self._version not in other.standing.versions:
            return
        are_silent = all(link.is_silent() for link in waited_for)
        if are_silent or (not other.is_slow() and self._rank.spend_extra_request()):
            self._send(other)

    def _send_somewhere(self) -> None:
        rank = self._rank
        while link := rank.choose(self._version, self._tried) or self._another():
            if self._send(link):
                return
        links = self._links
        links.errors[rank.place] += not self._reason
        if links.refusal_for(rank) or links.closed.is_set() or not self._reason:
            raise RankDownError(*rank.place, links.why_down(rank))
        raise RankDownError(*rank.place, self._reason)

    def _another(self) -> WorkerLink | None:
        """Another link to ask: one that had no room a moment ago, or a worker that is up and not
        yet found."""
        left_s = self._started_at + self._links.timeout_s - monotonic()
        if self._busy and left_s > 0:
            sleep(_BUSY_S)
            self._tried.remove(link := self._busy.pop(0))
            return link
        if (searches := self._searches) >= _MOST_SEARCHES:
            return None
        self._searches = searches + 1
        return self._links.search(self._rank, self._tried, max(left_s, _LEAST_SEARCH_S))

    def _send(self, link: WorkerLink) -> bool:
        if (size := max(len(self._request), self._answer_bytes)) > link.offer.limit_bytes:
            raise BatchError(
                f"this call would move {format_bytes(size)} to or from {self._rank.place}, and the "
                f"limit is {format_bytes(link.offer.limit_bytes)}. Split the batch, or plan for it"
            )
        self._tried.append(link)
        attempt, done = _Attempt(link, monotonic()), self._done

        def finish(future: Any) -> None:
            link.under_way.discard(id(future))
            done.put((future, monotonic()))

        try:
            future = link.methods[self._method].future(self._request, self._links.timeout_s)
        except ValueError:  # its channel has just been closed
            return False
        self._attempts[future] = attempt
        link.under_way.add(id(future))
        future.add_done_callback(finish)
        return True

    def _answer_of(self, future: Any, link: WorkerLink) -> bytes | None:
        if (code := future.code()) is grpc.StatusCode.OK:
            answer: bytes = future.result()
            if len(answer) == self._answer_bytes:
                return answer
            self._reason = link.fail("its answer was not the one asked for")
        elif code is grpc.StatusCode.RESOURCE_EXHAUSTED:
            self._reason = f"it had no room for the request: {future.details()}"
            self._busy.append(link)
        elif code is grpc.StatusCode.FAILED_PRECONDITION:
            self._reason = behind(self._version, future.details())
            link.ask()
        elif code is grpc.StatusCode.INVALID_ARGUMENT:
            self._reason = f"it refused a request: {future.details()}"
        elif code is grpc.StatusCode.DEADLINE_EXCEEDED:
            self._reason, self._searches = link.timed_out, _MOST_SEARCHES
            if link.is_silent():
                link.fail(link.timed_out)
        else:
            self._reason = link.lose(future)
        self._links.errors[self._rank.place] += 1
        return None
