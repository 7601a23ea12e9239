"""The cores that this process may use, which in a container are fewer than those that it sees."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_OWN_GROUPS, _HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """How many cores this process may run on: at most its cgroup's CPU quota, rounded up."""
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(seen or 1, _quota()))


@cache
def _quota() -> float:
    """The CPU quota in cores: the least of this process's cgroup and the groups above it."""
    least = math.inf
    for folder in _own_groups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with suppress(OSError, ValueError):  # no quota is "max" in the first, and -1
                quota, period = map(int, " ".join((folder / x).read_text() for x in names).split())
                least = min(least, quota / period) if quota > 0 else least
    return least


def _own_groups() -> Iterator[Path]:
    """The folders that may hold this process's CPU quota. A container may be told the host's path
    of its group, and find that group at the root."""
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                root, own = _HIERARCHY / ("cpu" if controllers else ""), Path(group.lstrip("/"))
                yield from (root / part for part in (own, *own.parents))
