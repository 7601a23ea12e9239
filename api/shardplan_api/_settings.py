"""The options of `shardplan serve`, with their defaults and checks."""

from dataclasses import dataclass, field
from pathlib import Path

from shardplan import InvalidRequestError
from shardplan._cores import cores


def _default_workers() -> int:
    return min(cores(), 8)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of one replica of the service. Its `repr` leaves out those with secrets."""

    store: str = field(default="shardplan.db", repr=False)
    token: str | None = field(default=None, repr=False)
    topologies: Path | None = None
    workers: int = field(default_factory=_default_workers)
    queue: int = 64
    deadline_s: float = 60.0

    def __post_init__(self) -> None:
        if not 0 < self.deadline_s <= 86400:
            raise InvalidRequestError.at("--deadline", "must be above 0 and at most 86400 seconds")
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise InvalidRequestError.at("SHARDPLAN_TOKEN", "must be printable ASCII")
