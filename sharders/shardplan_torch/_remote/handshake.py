"""What a launcher and a worker tell each other on a socket before they have a link, as JSON lines.

Whoever dialled, the worker sends an `Offer`, the launcher a `Demand`, and the worker its `Reply`.
If that is "ready", the two exchange gloo's addresses, and close the socket.
"""

import socket
from datetime import timedelta
from importlib.metadata import version
from time import monotonic
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from torch._C._distributed_c10d import Store

from shardplan_torch._remote.link import HANDSHAKE, Link
from shardplan_torch._store.catalog import Version

#: Another version might lay the same plan out differently.
SHARDPLAN = version("shardplan")

_LONGEST_LINE_BYTES = 64 << 10


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Offer(_Message):
    """The rank that a worker serves."""

    shardplan: str
    plan: str
    device_group: str
    rank: int
    layout: str  # its fingerprint
    worker: str  # a name that no other process has
    limit_bytes: int


class Demand(_Message):
    """What a launcher has for that rank."""

    shardplan: str
    plan: str
    layout: str
    checkpoint: Version
    version: Version
    follows: bool  # if not, it stays at its version
    needed: bool  # if not, it only asks whether the worker could serve
    launcher: str


class Reply(_Message):
    """A worker says "loading" once a second, until it has one of the other answers."""

    state: Literal["loading", "ready", "standing by", "refused"]
    reason: str = ""


class _Entry(_Message):
    key: str
    value: bytes


Message = TypeVar("Message", bound=_Message)


def refusal(what: str, workers: str, launchers: str) -> str:
    return (
        f"refused at the handshake: the worker has {what} {workers} and the launcher has {what} "
        f"{launchers}"
    )


class Handshake:
    """One side of a handshake. Any fault, or a silence of some seconds, raises an `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._unread = b""

    def send(self, message: _Message) -> None:
        self._socket.settimeout(HANDSHAKE.total_seconds())
        self._socket.sendall(message.model_dump_json().encode() + b"\n")

    def receive(self, kind: type[Message]) -> Message:
        deadline = monotonic() + HANDSHAKE.total_seconds()
        while b"\n" not in self._unread and len(self._unread) < _LONGEST_LINE_BYTES:
            self._socket.settimeout(max(deadline - monotonic(), 1e-3))
            if not (more := self._socket.recv(4096)):
                raise ConnectionError("it closed the connection")
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            return kind.model_validate_json(line)
        except ValidationError:
            raise ConnectionError(f"it is not shardplan {SHARDPLAN}") from None

    def link(self, side: int, bind: str | None) -> Link:
        """By default gloo listens on the address that the other side has just reached."""
        try:
            return Link(_Exchange(self), side, bind or self._socket.getsockname()[0])
        except RuntimeError as error:
            raise ConnectionError(str(error)) from None


class _Exchange(Store):
    """The store through which gloo's two sides tell each other their addresses."""

    def __init__(self, handshake: Handshake) -> None:
        super().__init__()
        self._handshake = handshake
        self._entries: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._entries[key] = value
        self._handshake.send(_Entry(key=key, value=value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def wait(self, keys: list[str], timeout: timedelta = HANDSHAKE) -> None:
        for _ in range(16):  # gloo sets two
            if all(key in self._entries for key in keys):
                return
            entry = self._handshake.receive(_Entry)
            self._entries[entry.key] = entry.value
        raise ConnectionError("it sent no address")
