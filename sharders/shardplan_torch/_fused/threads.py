"""The threads that help a caller with a large lookup, shared by all models of a process.

Only bare locks and a `SimpleQueue` are used, which Ctrl-C cannot leave half taken.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from threading import Lock, RLock, Thread, get_ident

from shardplan._cores import cores


class _SharedWork:
    """Work that a helper may join, unless the caller has finished it first and taken the lock."""

    def __init__(self, work: Callable[[], int]) -> None:
        self.work = work
        self.lock = Lock()
        self.outcome: int | Exception = 0


class _Team:
    """The helper threads, which start when they are first needed."""

    def __init__(self) -> None:
        self.offers: SimpleQueue[_SharedWork] = SimpleQueue()
        self.helpers, self.hiring = 0, RLock()
        #: For each thread that is in a large lookup, how many threads work on that lookup.
        self.busy: dict[int, int] = {}


_team = _Team()
#: The threads that are in a model's call. Each needs a core for its dense layers, and a helper that
#: lost that core halfway through its part would hold its own lookup up.
callers: set[int] = set()
os.register_at_fork(after_in_child=_team.__init__)  # type: ignore[misc]
os.register_at_fork(after_in_child=callers.clear)


@contextmanager
def as_caller() -> Iterator[None]:
    """Counts this thread among `callers`, until its outermost call ends."""
    is_outermost = (me := get_ident()) not in callers
    try:
        callers.add(me)
        yield
    finally:
        if is_outermost:
            callers.discard(me)


def share(work: Callable[[], int], threads: int) -> int:
    """Runs `work` in this thread and in helpers, and adds up what it returns.

    Each run of `work` takes parts of one job until none is left, so it is done however few helpers
    join in. Helpers get only the cores that other callers leave idle.
    """
    me, busy = get_ident(), _team.busy
    try:
        busy[me] = 1
        idle = cores() - sum(list(busy.values())) - len(callers.difference(busy))
        helpers = max(0, min(threads - 1, idle))
        busy[me] += helpers
        _hire(min(sum(list(busy.values())) - len(busy), cores() - 1))
        offers = [_SharedWork(work) for _ in range(min(helpers, _team.helpers))]
        for offer in offers:
            _team.offers.put(offer)
        total = work()
        for offer in offers:
            offer.lock.acquire()
            if isinstance(offer.outcome, Exception):
                raise offer.outcome
            total += offer.outcome
        return total
    finally:
        busy.pop(me, None)


def _hire(helpers: int) -> None:
    # The system may allow no more threads, or Python may be shutting down.
    with _team.hiring, suppress(RuntimeError):
        while _team.helpers < helpers:
            Thread(target=_help, args=[_team.offers], name="shardplan lookup", daemon=True).start()
            _team.helpers += 1


def _help(offers: SimpleQueue[_SharedWork]) -> None:
    while True:
        offer = offers.get()
        if offer.lock.acquire(blocking=False):
            try:
                offer.outcome = offer.work()
            except Exception as error:
                offer.outcome = error
            offer.lock.release()
        del offer  # it holds the lookup's output and tables
