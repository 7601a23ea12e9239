"""The lock that keeps row updates apart from lookups."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock


class Gate:
    """A readers-writer lock: `with gate` for a lookup, and `with gate.alone()` for an update. A
    waiting update holds new lookups back, so a busy server cannot starve it."""

    def __init__(self) -> None:
        self._entrance = Lock()
        self._inside: list[None] = []  # appends and pops are atomic, which a counter is not
        self._left: Event | None = None

    def __enter__(self) -> None:
        with self._entrance:
            self._inside.append(None)

    def __exit__(self, *_: object) -> None:
        self._inside.pop()
        if (left := self._left) is not None:
            left.set()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._entrance:
            self._left = left = Event()
            try:
                while self._inside:
                    left.wait()
                    left.clear()
                yield
            finally:
                self._left = None
