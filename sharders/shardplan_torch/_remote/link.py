"""A gloo process group of two: the launcher and one worker."""

import re
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from shardplan_torch._remote.wire import UNUSED_TAG

LAUNCHER, WORKER = 0, 1
# How long one side waits for the other in a handshake that both have begun.
HANDSHAKE = timedelta(seconds=5)


class Link:
    """One end of the connection between the launcher and a worker.

    Any fault, a timeout included, raises gloo's `RuntimeError` and closes the link for good. The
    caller must keep what `send` and `receive` return until the transfer is over.
    """

    def __init__(self, store: Store, side: int, bind: str) -> None:
        gloo: Any = ProcessGroupGloo
        # The public constructor takes its address from the host's name or the environment.
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=bind, lazy_init=False)]
        options._threads = 1
        options._timeout = HANDSHAKE
        self.is_open = True
        self._peer, self._store = 1 - side, store
        self._group = gloo(store, side, 2, options)

    def send(self, tensor: torch.Tensor, tag: int) -> Any:
        return self._group.send([tensor], self._peer, tag)

    def receive(self, tensor: torch.Tensor, tag: int) -> Any:
        return self._group.recv([tensor], self._peer, tag)

    def close(self) -> None:
        """Fails all waiting transfers, at both ends. gloo does that only on a timeout."""
        self.is_open = False
        with suppress(RuntimeError):
            self.receive(torch.empty(1), UNUSED_TAG).wait(timedelta(milliseconds=1))


def cause_of(error: Exception) -> str:
    """The first sentence of an error of gloo's or the store's, without its place in the source."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return re.split(r"\. |\n", re.sub(r"^\[.*?\] *", "", text))[0] or type(error).__name__
