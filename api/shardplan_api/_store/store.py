"""The store's queries, and the making of its tables."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

import sqlalchemy as sql
from pydantic import BaseModel, Field
from sqlalchemy.dialects import postgresql, sqlite

from shardplan import ServiceError
from shardplan_api._store.database import Database
from shardplan_api._store.description import Description
from shardplan_api._store.listing import DESCRIBED_OR_NOT, UNDESCRIBED, Listing, listing
from shardplan_api._store.stored_plan import StoredPlan
from shardplan_api._store.tables import (
    SCHEMA_VERSION,
    answers,
    claims,
    descriptions,
    metadata,
    plans,
    schema,
)

# Any number will do, as long as all replicas take the same one.
_SCHEMA_LOCK = 0x5348_504C


# One line of the list of plans. A docstring here would go into the OpenAPI document.
class PlanSummary(BaseModel):
    id: str
    created_at: datetime
    tables: int
    ranks: int
    latency_us: float


# One page of that list.
class PlanPage(BaseModel):
    plans: list[PlanSummary]
    next: int | None = Field(description="Pass it as `before` for older plans. Null at the end.")


_STORED = [plans.c[name] for name in StoredPlan.__dataclass_fields__]


class Store:
    """The stored plans, the plan that each request was given, and replicas' claims on searches.

    Every method blocks, and is safe from any thread.
    """

    def __init__(self, url: str) -> None:
        self._database = Database(url)
        self.is_file = self._database.is_sqlite
        self._checked = False

    def check(self) -> None:
        """Raise unless the store answers, and has a schema that this version can use."""
        with self._transaction() as connection:
            connection.execute(sql.select(schema)).all()

    def close(self) -> None:
        self._database.close()

    def starting_with(self, digits: str) -> list[StoredPlan]:
        """At most two of the plans whose id starts with these hexadecimal digits."""
        # Unlike a pattern, a range is found by the index.
        matches = plans.c.id.between(digits.ljust(64, "0"), digits.ljust(64, "f"))
        with self._transaction() as connection:
            rows = connection.execute(sql.select(*_STORED).where(matches).limit(2))
            return [StoredPlan(*row) for row in rows]

    def answer(self, key: str) -> StoredPlan | None:
        """The plan that was given for this request key."""
        with self._transaction() as connection:
            return _answer(connection, key)

    def put(self, key: str, plan: StoredPlan, description: Description) -> StoredPlan:
        """Commit a plan, and return the key's answer: the first that any replica stored."""
        with self._transaction() as connection:
            new_plan = self._insert(plans).values(created_at=time.time(), **vars(plan))
            connection.execute(new_plan.on_conflict_do_nothing())
            described = self._insert(descriptions).values(vars(description))
            connection.execute(described.on_conflict_do_nothing())
            new_answer = self._insert(answers).values(key=key, plan_id=plan.id)
            connection.execute(new_answer.on_conflict_do_nothing())
            return _answer(connection, key) or plan

    def recent(self, limit: int, before: int | None = None) -> PlanPage:
        """Newest first. Plans that arrive meanwhile do not shift the later pages."""
        columns = [plans.c[name] for name in ("serial", *PlanSummary.model_fields)]
        query = sql.select(*columns).order_by(plans.c.serial.desc()).limit(limit + 1)
        if before is not None:
            query = query.where(plans.c.serial < before)
        with self._transaction() as connection:
            rows = connection.execute(query).mappings().all()
        summaries = [
            PlanSummary.model_validate(
                {**row, "created_at": datetime.fromtimestamp(row["created_at"], UTC)}
            )
            for row in rows[:limit]
        ]
        return PlanPage(plans=summaries, next=rows[limit - 1]["serial"] if rows[limit:] else None)

    def listing(self, search: str, skip: int, limit: int) -> Listing:
        with self._transaction() as connection:
            return listing(connection, search, skip, limit)

    def undescribed(self, limit: int) -> list[tuple[StoredPlan, str | None]]:
        """The newest plans with no description, or with an earlier version's.

        Each comes with the name that its topology had then, since the file may be gone.
        """
        query = sql.select(*_STORED, descriptions.c.fields).select_from(DESCRIBED_OR_NOT)
        query = query.where(UNDESCRIBED).order_by(plans.c.serial.desc()).limit(limit)
        with self._transaction() as connection:
            rows = connection.execute(query).all()
        return [(StoredPlan(*row[:-1]), (row.fields or {}).get("topology")) for row in rows]

    def describe(self, found: Sequence[Description]) -> None:
        rows = self._insert(descriptions).values([vars(description) for description in found])
        new = {name: rows.excluded[name] for name in ("fields", "words")}
        with self._transaction() as connection:
            connection.execute(rows.on_conflict_do_update(index_elements=["plan_id"], set_=new))

    def claim(self, key: str, replica: str, seconds: float) -> bool:
        """Take or renew the turn to search for a key. False while another replica has it."""
        now = time.time()
        mine = {"replica": replica, "expires_at": now + seconds}
        statement = (
            self._insert(claims)
            .values(key=key, **mine)
            .on_conflict_do_update(
                index_elements=["key"],
                set_=mine,
                where=(claims.c.replica == replica) | (claims.c.expires_at < now),
            )
            .returning(claims.c.key)
        )
        with self._transaction() as connection:
            return bool(connection.execute(statement).all())

    def release(self, key: str, replica: str) -> None:
        mine = (claims.c.key == key) & (claims.c.replica == replica)
        with self._transaction() as connection:
            connection.execute(sql.delete(claims).where(mine))

    def _insert(self, table: sql.Table) -> sqlite.Insert | postgresql.Insert:
        return sqlite.insert(table) if self._database.is_sqlite else postgresql.insert(table)

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        # Checked on use, and again after a fault, since the store may come up after the service.
        try:
            if not self._checked:
                self._prepare()
                self._checked = True
            with self._database.transaction() as connection:
                yield connection
        except ServiceError:
            self._checked = False
            raise

    def _prepare(self) -> None:
        with self._database.transaction() as connection:
            if not sql.inspect(connection).has_table(schema.name):
                self._create(connection)
            found = connection.scalar(sql.select(sql.func.max(schema.c.version)))
            if found == SCHEMA_VERSION and not sql.inspect(connection).has_table(descriptions.name):
                self._create(connection)
        if found != SCHEMA_VERSION:
            raise ServiceError(
                f"The store {self._database.name} has schema version {found}, from a newer "
                f"shardplan; this one reads version {SCHEMA_VERSION}. Upgrade shardplan.",
                code="store_too_new",
            )

    def _create(self, connection: sql.Connection) -> None:
        """Make the tables that are missing."""
        # Replicas that start together must not both make the tables.
        if self._database.is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
        metadata.create_all(connection)
        version = self._insert(schema).values(version=SCHEMA_VERSION)
        connection.execute(version.on_conflict_do_nothing())


def _answer(connection: sql.Connection, key: str) -> StoredPlan | None:
    query = sql.select(*_STORED).select_from(answers.join(plans)).where(answers.c.key == key)
    row = connection.execute(query).first()
    return StoredPlan(*row) if row else None
