"""The lock that keeps a model's row updates apart from its lookups, and from forks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock, local
from typing import Any
from weakref import WeakSet

from shardplan import ModelError


class Gate:
    """A readers-writer lock. A waiting update holds new lookups back, so it cannot be starved.

    Each reading thread has a lock of its own, and a writer takes them all. `with` releases a
    built-in lock wherever Ctrl-C strikes, which no count kept in Python could promise.
    """

    def __init__(self) -> None:
        self._reset()
        with _forking:
            _gates.add(self)

    def _reset(self) -> None:
        #: Held by every write. Hold it to check, and then write, in one step.
        self.updating = RLock()
        #: Held for all of a reload, and by `update_rows`, whose rows a reload must not miss.
        self.switching = RLock()
        self._entrance = RLock()  # a signal handler may look up, or fork, while it is held
        self._own = local()
        self._readers: WeakSet[RLock] = WeakSet()

    def reading(self) -> RLock:
        """The lock to hold for a lookup. A thread may take it again while it holds it."""
        lock: Any = getattr(self._own, "lock", None)
        if lock is not None and lock._is_owned():
            return lock  # type: ignore[no-any-return]
        with self._entrance:
            if lock is None:
                self._readers.add(lock := RLock())
                self._own.lock = lock
            return lock  # type: ignore[no-any-return]

    def read_by_this_thread(self) -> bool:
        """Whether this thread is inside a lookup, as a signal handler may be."""
        locks: list[Any] = [self._entrance, getattr(self._own, "lock", self._entrance)]
        return any(lock._is_owned() for lock in locks)

    def refuse_own_thread(self, function: str) -> None:
        if self.read_by_this_thread() or self.switching._is_owned():  # type: ignore[attr-defined]
            raise ModelError(
                f"{function} was called in the middle of this thread's own lookup or update, as by "
                "a signal handler, and would wait for ever. Hand it to another thread"
            )

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a write, which must be inside `uninterrupted`."""
        with self.updating, self._entrance, ExitStack() as held:
            for lock in list(self._readers):
                held.enter_context(lock)
            yield


_gates: WeakSet[Gate] = WeakSet()
_forking = RLock()
_held_for_fork = ExitStack()


def _before_fork() -> None:
    """Waits for the writes under way, of which the child would get a part."""
    _held_for_fork.enter_context(_forking)
    for gate in list(_gates):
        _held_for_fork.enter_context(gate._entrance)


def _in_child() -> None:
    """The threads that held a gate's locks are not in the child."""
    _held_for_fork.close()
    for gate in _gates:
        gate._reset()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _held_for_fork.pop_all().close(),
    after_in_child=_in_child,
)
