"""Finds listening workers: resolves their names, and dials each address that has no link."""

import logging
from collections.abc import Callable, Sequence
from threading import Event, Thread
from time import monotonic, sleep

from shardplan_torch._remote.address import Address, dial, is_numeric, resolve_all
from shardplan_torch._remote.handshake import Handshake, Offer
from shardplan_torch._remote.launcher.links import Admission, Links
from shardplan_torch._remote.launcher.replicas import Replicas
from shardplan_torch._remote.link import HANDSHAKE, cause_of

_LOG = logging.getLogger("shardplan.remote")
_REDIAL_S = 0.2
_REDIAL_ANSWERED_S = 1.0  # for a worker that is of no use now
_RESOLVE_S = 1.0
_POLL_S = 0.002


class Dialling:
    """Keeps `links` connected to the workers at these names, until the links are closed."""

    def __init__(self, links: Links, names: Sequence[Address], timeout_s: float) -> None:
        self._links = links
        self._redial_s = min(timeout_s, HANDSHAKE.total_seconds())
        self._dialers: dict[Address, list[_Dialer] | None] = dict.fromkeys(names)
        links.is_searching, links.why_unserved = self._is_searching, self._why_unserved
        for rank in links.ranks.values():
            rank.absence = f"no worker for it has answered at {', '.join(map(str, names))}"
            rank.redial = self._redial
        for name in self._dialers:
            Thread(target=self._resolve, args=[name], name="shardplan: DNS", daemon=True).start()

    def _resolve(self, name: Address) -> None:
        """A name that cannot be resolved for now keeps the addresses that it had."""
        while True:
            known = {dialer.address: dialer for dialer in self._dialers[name] or ()}
            try:
                found = [Address(host, name.port) for host in resolve_all(name.host)]
            except OSError as error:
                found = list(known)
                if self._dialers[name] is None:
                    _LOG.warning("cannot resolve %s: %s", name.host, cause_of(error))
            self._dialers[name] = [known.get(x) or _Dialer(self._links, x) for x in found]
            for gone in known.keys() - found:
                known[gone].is_listed = False
            if is_numeric(name.host) or self._links.closed.wait(_RESOLVE_S):
                return

    def _all(self) -> list["_Dialer"]:
        return [dialer for dialers in self._dialers.values() for dialer in dialers or ()]

    def _is_searching(self) -> bool:
        return None in self._dialers.values() or not all(x.finished for x in self._all())

    def _why_unserved(self, rank: Replicas) -> str | None:
        answers = {dialer.address: answer for dialer in self._all() if (answer := dialer.answer)}
        if not all(self._dialers.values()) or answers.keys() != {x.address for x in self._all()}:
            return None
        if any(answer.place == rank.place for answer in answers.values()):
            return None
        if refused := [f"{at} was {x.refusal}" for at, x in answers.items() if x.refusal]:
            return f"no worker serves it, and the one at {refused[0]}"
        if all(is_numeric(name.host) for name in self._dialers):
            return f"every worker in `connect` serves another rank: {rank.absence}"
        return None  # a name may yet get more addresses

    def _redial(self, is_found: Callable[[], bool]) -> None:
        asked = [(dialer, dialer.hurry()) for dialer in self._all() if not dialer.is_linked()]
        deadline = monotonic() + self._redial_s
        while not (is_found() or self._links.closed.is_set() or monotonic() > deadline):
            if all(dialer.finished >= attempt or dialer.is_linked() for dialer, attempt in asked):
                return
            sleep(_POLL_S)


class _Dialer:
    """A thread that dials one address whenever it has no link there."""

    def __init__(self, links: Links, address: Address) -> None:
        self.address = address
        self.is_listed = True  # once it is not, a link that it has is still used until it ends
        self.answer: Admission | None = None  # to the last attempt
        self.started = self.finished = 0  # attempts
        self._links, self._wake, self._last_note = links, Event(), ""
        Thread(target=self._run, name=f"shardplan: {address}", daemon=True).start()

    def is_linked(self) -> bool:
        caller = answer.caller() if (answer := self.answer) else None
        return caller is not None and caller.failure is None

    def hurry(self) -> int:
        """Asks for a new attempt, and gives its number."""
        attempt = self.started + 1
        self._wake.set()
        return attempt

    def _run(self) -> None:
        while self.is_listed and not self._links.closed.is_set():
            self._wake.clear()
            self.started += 1
            self.answer = answer = self._dial()
            self.finished = self.started
            if answer and answer.ended:
                answer.ended.wait()
                self.answer = None
            else:
                self._wake.wait(_REDIAL_ANSWERED_S if answer else _REDIAL_S)

    def _dial(self) -> Admission | None:
        try:
            with dial(self.address, HANDSHAKE.total_seconds()) as connection:
                handshake = Handshake(connection)
                answer = self._links.admit(handshake, handshake.receive(Offer), str(self.address))
        except OSError as error:
            self._note(f"no worker answers at {self.address}: {cause_of(error)}")
            return None
        self._note(f"the worker at {self.address} was {answer.refusal}" if answer.refusal else "")
        return answer

    def _note(self, message: str) -> None:
        if message and message != self._last_note and not self._links.closed.is_set():
            _LOG.warning("%s", message)
        self._last_note = message
