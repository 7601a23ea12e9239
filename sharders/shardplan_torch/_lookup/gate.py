"""The lock that keeps writes to a served model apart from its calls, and from forks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock, local
from typing import Any
from weakref import WeakSet

# A writer holds new calls back for so long at first, while it waits for those under way.
_PATIENCE_S = 0.25


class Gate:
    """A readers-writer lock with two doors, one behind the other, both of them re-entrant.

    A call of the whole model passes `calls`, and each of its lookups `lookups`. A writer closes the
    second only when no call is left, so a call may hand its lookups to other threads.
    """

    def __init__(self) -> None:
        self.calls, self.lookups = _Door(), _Door()
        with _forking:
            _gates.add(self)

    def is_held_by_this_thread(self) -> bool:
        return self.calls.is_held_by_this_thread() or self.lookups.is_held_by_this_thread()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Holds the gate alone for a write, which must be inside `uninterrupted`.

        New calls wait for it, so that it cannot be starved. But one slow call must not hold up all
        others through it: then it opens the doors again, waits for that call, and starts over.
        """
        patience_s = _PATIENCE_S
        while True:
            with ExitStack() as held:
                slow = self.calls.close(held, patience_s) or self.lookups.close(held, patience_s)
                if slow is None:
                    yield
                    return
            if slow.acquire(timeout=40 * patience_s):
                slow.release()
            patience_s *= 2


class _Door:
    """One readers-writer lock. Each reading thread has a lock of its own, and a writer takes them
    all. `with` releases a built-in lock wherever Ctrl-C strikes, which no count kept in Python
    could promise."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.entrance = RLock()  # a signal handler may look up, or fork, while it is held
        self._own = local()
        self._closers: list[None] = []  # while there is one, readers queue at the entrance
        self._readers: WeakSet[RLock] = WeakSet()

    def enter(self) -> RLock:
        """The lock to hold for a call or a lookup."""
        lock: Any = getattr(self._own, "lock", None)
        if lock is not None and (not self._closers or lock._is_owned()):
            return lock  # type: ignore[no-any-return]
        with self.entrance:
            if lock is None:
                self._readers.add(lock := RLock())
                self._own.lock = lock
            return lock  # type: ignore[no-any-return]

    def is_held_by_this_thread(self) -> bool:
        locks: list[Any] = [self.entrance, getattr(self._own, "lock", self.entrance)]
        return any(lock._is_owned() for lock in locks)

    def close(self, held: ExitStack, patience_s: float) -> "RLock | None":
        """Keeps readers out, and gives the lock of one that did not leave in time."""
        held.enter_context(self.entrance)
        self._closers.append(None)
        held.callback(self._closers.pop)
        for lock in list(self._readers):
            if not lock.acquire(timeout=patience_s):
                return lock
            held.callback(lock.release)
        return None


_gates: WeakSet[Gate] = WeakSet()
_forking = RLock()
_held_for_fork = ExitStack()


def _before_fork() -> None:
    """Waits for the writes under way, of which the child would get a part."""
    _held_for_fork.enter_context(_forking)
    for gate in list(_gates):
        _held_for_fork.enter_context(gate.lookups.entrance)


def _in_child() -> None:
    """Resets the gates in a fork. The threads that held a gate's locks are not in the child."""
    _held_for_fork.close()
    for gate in _gates:
        gate.calls.reset()
        gate.lookups.reset()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _held_for_fork.pop_all().close(),
    after_in_child=_in_child,
)
