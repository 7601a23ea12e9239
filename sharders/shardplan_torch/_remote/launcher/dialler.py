"""A dialler: the thread that keeps a link to whichever worker is at one address."""

from collections.abc import Callable, Sequence
from threading import Event, Thread
from time import monotonic
from typing import NamedTuple

from pydantic import ValidationError

from shardplan._schema import RankId
from shardplan_torch._remote.address import Address
from shardplan_torch._remote.connection import OpenChannel, cause_of, connect, refused_at
from shardplan_torch._remote.launcher.link import WorkerLink
from shardplan_torch._remote.notes import LOG
from shardplan_torch._remote.tls import Credentials
from shardplan_torch._remote.wire import Greeting, Offer, RefusedError

_REDIAL_S = 0.2
_REDIAL_ANSWERED_S = 1.0  # for a worker that is of no use now


class DialResult(NamedTuple):
    """What was at the address, at the last attempt."""

    has_answered: bool = False
    place: RankId | None = None  # if it got as far as saying
    refusal: str | None = None
    failure: str = ""  # why nobody answered
    is_open: bool = True  # something takes connections there, such as a forwarder


class Dialler:
    """The thread that dials one address, again and again. `use` makes a link of each connection,
    and returns when that has ended, with the reason. It gives None for a worker that is linked
    under another address."""

    def __init__(
        self,
        address: Address,
        names: Sequence[str],
        credentials: Credentials,
        timeout_s: float,
        use: Callable[["Dialler", OpenChannel, Offer], str | None],
    ) -> None:
        self.address, self.names = address, names
        self.outcome, self.made_at = DialResult(), monotonic()
        self.link: WorkerLink | None = None  # also while its worker loads
        self.place: RankId | None = None  # of the last worker that was there
        self.is_wanted = True  # once it is not, a link that it has is still used until it ends
        self.started = self.finished = 0  # attempts
        self._credentials, self._timeout_s, self._use = credentials, timeout_s, use
        self._wake, self._said, self._loss = Event(), "", ""
        self.thread = Thread(target=self._run, name=f"shardplan: {address}", daemon=True)

    def hurry(self) -> int:
        """Asks for a new attempt, and gives its number."""
        attempt = self.started + 1
        self._wake.set()
        return attempt

    def _run(self) -> None:
        while self.is_wanted:
            self._wake.clear()
            self.started += 1
            self._attempt()
            self.finished = self.started
            self._wake.wait(_REDIAL_ANSWERED_S if self.outcome.has_answered else _REDIAL_S)

    def _attempt(self) -> None:
        place = None
        try:
            connection = connect(
                self.address, self.names, self._credentials, Greeting(), self._timeout_s
            )
            with connection.channel:
                offer = Offer.model_validate_json(connection.reply)
                self.place = place = offer.place
                self.outcome = DialResult(True, place)
                if loss := self._use(self, connection, offer):
                    # A renewal of credentials ends a link too, so only a failure to return is news.
                    self.outcome, self._said, self._loss = DialResult(), "", f"{loss}, and now "
        except (RefusedError, ValidationError) as error:
            cause = error if isinstance(error, RefusedError) else "it is no worker"
            refusal = refused_at(self.address, cause)
            self.outcome = DialResult(True, place, refusal)
            self._say(refusal)
        except OSError as error:
            failure = f"no worker answers at {self.address}: {cause_of(error)}"
            is_open = not isinstance(error, ConnectionRefusedError)
            self.outcome = DialResult(failure=failure, is_open=is_open)
            self._say(failure)

    def _say(self, message: str) -> None:
        if message != self._said and self.is_wanted:
            lost = f"{self.place} has lost a worker: {self._loss}" if self._loss else ""
            LOG.warning("%s%s", lost, message)
        self._said, self._loss = message, ""
