"""The compressed forms of plans and fleets, which pass between a worker, the store and a reply."""

import gzip
import zlib
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from shardplan import Fleet, Plan, ServiceError


@dataclass(frozen=True)
class Stored:
    """A plan's or a fleet's gzipped JSON. Most clients are sent those bytes as they are."""

    kind: ClassVar[str]

    id: str
    json_gzip: bytes

    def json(self) -> bytes:
        try:
            return gzip.decompress(self.json_gzip)
        except (zlib.error, gzip.BadGzipFile, EOFError):
            raise ServiceError(
                f"The store's copy of {self.kind} {self.id} is damaged. Delete its row from "
                f"shardplan_{self.kind}s, or restore it from a backup.",
                code="store_unavailable",
            ) from None


AnyStored = TypeVar("AnyStored", bound=Stored)


@dataclass(frozen=True)
class StoredPlan(Stored):
    """A plan, with the summary that lists show."""

    kind: ClassVar[str] = Plan.kind

    tables: int
    ranks: int
    latency_us: float

    @classmethod
    def of(cls, plan: Plan) -> "StoredPlan":
        tables = len(plan.request.model.tables())
        return cls(plan.id, _packed(plan), tables, len(plan.ranks), plan.latency_us)

    def plan(self) -> Plan:
        return Plan.model_validate_json(self.json())


@dataclass(frozen=True)
class StoredFleet(Stored):
    """A fleet, with the id of its plan, which is also stored by itself."""

    kind: ClassVar[str] = Fleet.kind

    plan_id: str

    @classmethod
    def of(cls, fleet: Fleet) -> "StoredFleet":
        return cls(fleet.id, _packed(fleet), fleet.plan.id)

    def fleet(self) -> Fleet:
        return Fleet.model_validate_json(self.json())


def _packed(answer: Plan | Fleet) -> bytes:
    return gzip.compress(answer.to_json().encode(), compresslevel=6, mtime=0)
