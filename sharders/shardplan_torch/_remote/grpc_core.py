"""The settings of gRPC's core, which it reads from the environment once for a whole process."""

import os

from shardplan import ModelError

_user: int | None = None  # the process that first used it


def prepare_grpc() -> None:
    """Sets gRPC's environment, and must come before each use. Raises in a fork, which has gRPC's
    state and none of its threads."""
    global _user
    if _user is None:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or each failed connection prints a line
        # It would revive itself in each fork, and crash one in some hundreds, used there or not.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        _user = os.getpid()
    elif _user != os.getpid():
        raise ModelError(
            f"process {_user}, of which this is a fork, has had workers, and gRPC does not survive "
            "a fork. Call shard() only after forking, or use threads, which may share a model"
        )
