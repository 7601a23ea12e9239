"""Accepts connections for handshakes, at a listening worker or at a launcher's rendezvous."""

import socket
from collections.abc import Callable
from contextlib import suppress
from threading import BoundedSemaphore, Thread
from time import sleep

# More wait in the system's queue. Each one that stays silent is dropped after some seconds.
_MOST_HANDSHAKES = 128


class Acceptor(Thread):
    """Runs `attend` on each connection, in a thread of its own, and then closes it."""

    def __init__(self, listener: socket.socket, attend: Callable[[socket.socket], object]) -> None:
        super().__init__(name="shardplan: accepting", daemon=True)
        self._listener, self._attend = listener, attend
        self._room = BoundedSemaphore(_MOST_HANDSHAKES)
        self._closed = False
        listener.listen(socket.SOMAXCONN)

    def run(self) -> None:
        while self._room.acquire() and not self._closed:
            try:
                connection, _ = self._listener.accept()
                Thread(target=self._serve, args=[connection], daemon=True).start()
            except (OSError, RuntimeError):  # closed, or out of files or threads for now
                self._room.release()
                sleep(0.05)

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes `accept`, as closing does not
        self._listener.close()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(OSError):
                self._attend(connection)
        finally:
            self._room.release()
