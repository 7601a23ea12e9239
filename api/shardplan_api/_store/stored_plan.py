"""The compressed form of a plan, which passes between a worker, the store and a reply."""

import gzip
import zlib
from dataclasses import dataclass

from shardplan import Plan, ServiceError


@dataclass(frozen=True)
class StoredPlan:
    """A plan's summary and its gzipped JSON. Most clients are sent those bytes as they are."""

    id: str
    tables: int
    ranks: int
    latency_us: float
    json_gzip: bytes

    @classmethod
    def of(cls, plan: Plan) -> "StoredPlan":
        packed = gzip.compress(plan.to_json().encode(), compresslevel=6, mtime=0)
        tables = len(plan.request.model.tables())
        return cls(plan.id, tables, len(plan.ranks), plan.latency_us, packed)

    def json(self) -> bytes:
        try:
            return gzip.decompress(self.json_gzip)
        except (zlib.error, gzip.BadGzipFile, EOFError):
            raise ServiceError(
                f"The store's copy of plan {self.id} is damaged. Delete its row from "
                "shardplan_plans, or restore it from a backup.",
                code="store_unavailable",
            ) from None

    def plan(self) -> Plan:
        return Plan.model_validate_json(self.json())
