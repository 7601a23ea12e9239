"""Counts of what the runtime has done in this process."""

import os
import threading

_lock = threading.RLock()  # a signal handler may count, or fork, while it is held
_counts = {"gathers": 0, "gathered_bytes": 0, "bad_ids": 0}
# A child would find the lock held for ever, by a thread that it does not have.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def counters() -> dict[str, int]:
    """A snapshot of counts that only rise, over all models and threads of this process.

    `gathers` counts the times that `Sharded.full()` joined pieces, and `gathered_bytes` their
    bytes. `bad_ids` counts the ids out of range that `on_bad_id` let through.
    """
    with _lock:
        return dict(_counts)


def count(**amounts: int) -> None:
    """Add to several counts at once, so that no snapshot sees one without the others."""
    with _lock:
        for name, amount in amounts.items():
            _counts[name] += amount
