"""How large an input may be. docs/request.md lists these.

The byte limits also keep the planner's arithmetic inside int64: a copy of every table on every
rank is at most 2^62 bytes, and so is all the memory.
"""

from dataclasses import dataclass
from typing import Any

from shardplan._errors import InvalidRequestError

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 32
TOO_DEEP = f"the nesting is over the limit of {MAX_NESTING} levels"
MAX_PROBLEMS = 20
MAX_NAME_LENGTH = 512

MAX_TABLES = 50_000
MAX_ROWS = 2**40
MAX_COLUMNS = 2**20
MAX_FEATURES = 500_000
MAX_CDF_POINTS = 1_024
MAX_TOTAL_CDF_POINTS = 1_000_000
MAX_POOLING_FACTOR = 2**24
MAX_BATCH_SIZE = 2**24
MAX_WEIGHT_BYTES = 2**50
MAX_BATCH_BYTES = 2**48

MAX_GROUPS = 64
MAX_RANKS = 4_096
MAX_MEMORY_BYTES = 2**50

MAX_MACHINES = 32
MAX_GPUS = 64
MAX_SPARE = 8
MAX_MS = 3_600_000
MIN_PER_S = 0.001

MAX_CONSTRAINTS = 100_000
MAX_GLOBS = 4_096
MAX_GLOB_TESTS = 5_000_000
MAX_SHARDS = 500_000


@dataclass(frozen=True)
class Budget:
    """How large one document may be: its bytes, and its values with YAML aliases expanded."""

    bytes: int
    values: int


REQUEST_BUDGET = Budget(bytes=MAX_BODY_BYTES, values=2_000_000)
PLAN_BUDGET = Budget(bytes=512 * 2**20, values=20_000_000)


def check_limit(count: int, limit: int, what: str, path: str = "") -> None:
    if count > limit:
        raise InvalidRequestError.at(path, f"{count:,} {what} are over the limit of {limit:,}")


def check_shards(count: int, path: str = "") -> None:
    check_limit(count, MAX_SHARDS, "shards in a plan", path)


def check_nesting(data: Any) -> None:
    level, containers = [[data]], {dict, list}
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if type(child) in containers
        ]
    if level:
        raise InvalidRequestError.at("", TOO_DEEP)
