"""The errors of all three packages, and the data that they carry.

ShardplanError
├── InvalidRequestError    bad input: a request, a placement or a plan file
├── ModelError             a torch model that is not supported, or is not the plan's
├── WeightsError           weights that are missing, damaged, or are not the plan's
├── ShardingError          a wrong XLA sharding string, mesh or partition spec
├── BatchError             a batch, or an update of rows, that a sharded module cannot take
├── DeviceError            a device that is missing or full
├── RankDownError          a remote rank that does not answer
├── SetupError             torch, FBGEMM or TorchRec is missing or mismatched
├── ServiceError           the service or its store cannot be reached, or cannot answer now
└── NoPlanError            the request is well formed, and has no plan or no fleet
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field


class ShardplanError(Exception):
    """The base of every error that shardplan raises."""


@dataclass(frozen=True)
class Problem:
    """One fault in the input: the field's path, such as `model.modules[0].kind`, and the cause."""

    path: str
    message: str
    file: str = ""
    line: int | None = None

    def __str__(self) -> str:
        place = self.file if self.file.isprintable() else repr(self.file)
        if self.line is not None:
            place = f"{place}:{self.line}" if place else f"line {self.line}"
        return ": ".join(part for part in (place, self.path, self.message) if part)


class InvalidRequestError(ShardplanError, ValueError):
    """Bad input. `problems` has each fault with its place."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    @classmethod
    def at(cls, path: str, message: str) -> "InvalidRequestError":
        return cls([Problem(path, message)])

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class ModelError(ShardplanError, ValueError):
    """A torch model, or its samples, that cannot be described or sharded."""


class WeightsError(ShardplanError):
    """Weights that cannot be read or written. The message names the table or the file."""


class ShardingError(ShardplanError, ValueError):
    """An XLA sharding string, a mesh or a partition spec that is wrong or not supported."""


class BatchError(ShardplanError, ValueError):
    """A batch, or an update of rows, that a sharded module cannot take. Nothing was changed."""


class DeviceError(ShardplanError, RuntimeError):
    """A device that the plan needs is missing, or has no room for its shards."""


class RankDownError(ShardplanError, ConnectionError):
    """A remote rank does not answer. `device_group` and `rank` say which."""

    def __init__(self, device_group: str, rank: int, reason: str) -> None:
        super().__init__(f"rank {rank} of device group {device_group!r} is down: {reason}")
        self.device_group = device_group
        self.rank = rank
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, int, str]]:
        return type(self), (self.device_group, self.rank, self.reason)


class SetupError(ShardplanError, ImportError):
    """The runtime cannot be imported. The message has the command that mends it."""


class ServiceError(ShardplanError):
    """The service could not answer. `code` says why, and `status` is the HTTP status, if any."""

    def __init__(self, message: str, code: str = "", retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after_s = retry_after_s
        self.status: int | None = None


class _Patchable(Protocol):
    """What a remedy needs of a `Request`, which is built on this file."""

    def model_dump(self, *, mode: Literal["json"]) -> dict[str, Any]: ...
    @classmethod
    def parse(cls, data: Any) -> Self: ...


_Request = TypeVar("_Request", bound=_Patchable)


class Change(BaseModel):
    """One JSON Patch (RFC 6902) operation on the request, with its defaults filled in."""

    model_config = ConfigDict(frozen=True)

    op: Literal["replace", "add"] = "replace"
    path: str
    value: Any


class Remedy(BaseModel):
    """A change to the request that was tried, and gives a plan."""

    model_config = ConfigDict(frozen=True)

    description: str
    patch: tuple[Change, ...]

    def apply(self, request: _Request) -> _Request:
        """The refused request with this change made."""
        data = request.model_dump(mode="json")
        for change in self.patch:
            steps = [s.replace("~1", "/").replace("~0", "~") for s in change.path.split("/")[1:]]
            node: Any = data
            for step in steps[:-1]:
                node = node[int(step) if isinstance(node, list) else step]
            node[int(steps[-1]) if isinstance(node, list) else steps[-1]] = change.value
        return request.parse(data)


class Refusal(BaseModel):
    """Why a request has no plan, or no fleet."""

    model_config = ConfigDict(frozen=True)

    reason: str
    proved: bool = Field(description="True: no plan exists. False: the search found none.")
    tables: tuple[str, ...] = Field(description="The tables at fault.")
    constraints: tuple[str, ...] = Field(description="The keys of the constraints at fault.")
    needed_bytes: int = Field(description="The least that those tables need.")
    available_bytes: int = Field(description="The room that they may use.")
    shortfall_bytes: int
    remedies: tuple[Remedy, ...] = ()
    wanted: Literal["plan", "fleet"] = Field(default="plan", description="What was asked for.")


class NoPlanError(ShardplanError):
    """Nothing fits. The attributes say what is at fault, and which changes do give a plan."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal
        self.proved: bool = refusal.proved
        self.tables: tuple[str, ...] = refusal.tables
        self.constraints: tuple[str, ...] = refusal.constraints
        self.needed_bytes: int = refusal.needed_bytes
        self.available_bytes: int = refusal.available_bytes
        self.shortfall_bytes: int = refusal.shortfall_bytes
        self.remedies: tuple[Remedy, ...] = refusal.remedies

    def __str__(self) -> str:
        verdict = "No plan exists" if self.proved else "No plan was found, though one may exist"
        if (wanted := self.refusal.wanted) == "fleet":
            verdict = "No fleet of these machines meets the target"
        lines = [f"{verdict}: {self.refusal.reason}"]
        if self.remedies:
            lines.append(f"Each of these was tried and gives a {wanted}:")
            lines.extend(f"  - {remedy.description}" for remedy in self.remedies)
        return "\n".join(lines)
