"""The owner: the single writer of a served model, or of a worker's replica."""

import logging
import os
from collections.abc import Callable
from threading import Event, RLock, Thread, current_thread
from time import monotonic
from weakref import WeakMethod, WeakSet

from shardplan_torch._bucket.client import BucketError

#: How often a follower looks at the folder.
POLL_S = 0.1

_LOG = logging.getLogger("shardplan.follow")


class Owner:
    """The single writer of a model or a replica. Whatever changes its model holds `turn`, and then
    the gate. There is no other lock.

    Following does so in the owner's own thread. `reload`, `update_rows` and a save do so in their
    caller's, where Ctrl-C reaches them. Calls of the model never wait for the turn.
    """

    def __init__(self) -> None:
        self.turn = RLock()
        self.survives_fork = False
        self._thread: Thread | None = None
        self._woken, self._is_stopped = Event(), False
        _owners.add(self)

    def start(self, work: Callable[[], None], seconds: float | None = None) -> None:
        """Calls a method again and again, each time in a turn, for as long as its object lives."""
        if self._thread is None:
            self._work, self._seconds = WeakMethod(work), seconds or POLL_S
            self._thread = Thread(target=self._run, name="shardplan: owner", daemon=True)
            self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._is_stopped = True
        self.wake()
        if self._thread is not None and self._thread is not current_thread():
            self._thread.join(5)  # one that is in torch while Python ends would abort the process

    def _run(self) -> None:
        seconds, said = self._seconds, ""
        while True:
            if self._woken.wait(seconds):
                self._woken.clear()
            if self._is_stopped or (work := self._work()) is None:
                return
            try:
                with self.turn:
                    work()
                seconds, said = self._seconds, ""
            except Exception as error:  # such as a full GPU
                if repr(error) != said:
                    _LOG.exception("following the folder failed, and will be tried again")
                seconds, said = 1.0, repr(error)
            del work


def retry_time(start: float, error: Exception, least_s: float = 1.0) -> float:
    """When to do again what began at `start` and failed. Work that fails takes a tenth of the time
    at most. Waiting for a bucket is no work."""
    now = monotonic()
    return now + (least_s if isinstance(error, BucketError) else max(least_s, 10 * (now - start)))


def _in_child() -> None:
    """Restarts the owners in a fork, for a server that loads its model and then forks, as
    gunicorn's --preload does."""
    for owner in list(_owners):
        was_running = owner._thread is not None and not owner._is_stopped
        owner.turn, owner._woken, owner._thread = RLock(), Event(), None
        if was_running and owner.survives_fork and (work := owner._work()):
            owner.start(work, owner._seconds)


_owners: WeakSet[Owner] = WeakSet()
os.register_at_fork(after_in_child=_in_child)
