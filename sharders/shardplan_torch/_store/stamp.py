"""A note on a weights file that all its checksums held, so that it can be mapped unread.

It is an extended attribute with the file's inode, size and time of change. So it counts neither for
a copy of the file nor after a write to it. Where the system keeps none, every mapping verifies.
"""

import os
import time
from contextlib import suppress

_NAME = "user.shardplan.verified"


def state_of(descriptor: int) -> bytes:
    status = os.fstat(descriptor)
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode()


def has_stamp(descriptor: int) -> bool:
    with suppress(OSError, AttributeError):  # only Linux has the call
        return os.getxattr(descriptor, _NAME) == state_of(descriptor)
    return False


def stamp(descriptor: int, state: bytes) -> None:
    """`state` is the file's from before it was read."""
    with suppress(OSError, AttributeError):
        os.setxattr(descriptor, _NAME, state)


def stamp_written(descriptor: int) -> None:
    """For a file that has just been written. The system's clock for files moves in steps of
    milliseconds, so it is given a finer time, which the next write cannot leave as it is."""
    with suppress(OSError):
        os.utime(descriptor, ns=(time.time_ns(),) * 2)
        stamp(descriptor, state_of(descriptor))
