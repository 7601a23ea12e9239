"""The log of remote ranks, which stays short however often something goes wrong."""

import logging
from threading import Lock
from time import monotonic

LOG = logging.getLogger("shardplan.remote")

_QUIET_S = 60.0
_MOST_MESSAGES = 32  # in that time


class Notes:
    """Logs a message at most once a minute, and then with how often it was left out."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._left_out: dict[str, int] = {}  # in this minute, for each message that was logged
        self._left_out_before: dict[str, int] = {}
        self._since = monotonic()

    def warn(self, message: str) -> None:
        with self._lock:
            if monotonic() > self._since + _QUIET_S:
                self._left_out_before, self._left_out, self._since = self._left_out, {}, monotonic()
            if message in self._left_out:
                self._left_out[message] += 1
            elif len(self._left_out) < _MOST_MESSAGES:
                self._left_out[message], more = 0, self._left_out_before.get(message)
                LOG.warning("%s%s", message, f" (and {more:,} more times)" if more else "")
