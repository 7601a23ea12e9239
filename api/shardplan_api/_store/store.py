"""The store's queries, and the making of its tables."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sql
from pydantic import BaseModel, Field
from sqlalchemy.dialects import postgresql, sqlite

from shardplan import ServiceError
from shardplan_api._store.database import Database
from shardplan_api._store.description import Description
from shardplan_api._store.listing import DESCRIBED_OR_NOT, UNDESCRIBED, Listing, listing
from shardplan_api._store.stored import AnyStored, Stored, StoredFleet, StoredPlan
from shardplan_api._store.tables import (
    SCHEMA_VERSION,
    answers,
    claims,
    descriptions,
    fleet_answers,
    fleets,
    metadata,
    plans,
    schema,
)

# Any number will do, as long as all replicas take the same one.
_SCHEMA_LOCK = 0x5348_504C
# Each kind's own table, and the one that says which of its rows answers a request.
_TABLES = {StoredPlan.kind: (plans, answers), StoredFleet.kind: (fleets, fleet_answers)}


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


class Store:
    """The stored plans and fleets, each request's answer, and replicas' claims on searches.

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

    def starting_with(self, kind: type[AnyStored], digits: str) -> list[AnyStored]:
        """At most two of the plans, or fleets, whose id starts with these hexadecimal digits."""
        # Unlike a pattern, a range is found by the index.
        table, _ = _TABLES[kind.kind]
        matches = table.c.id.between(digits.ljust(64, "0"), digits.ljust(64, "f"))
        with self._transaction() as connection:
            rows = connection.execute(_select(kind).where(matches).limit(2))
            return [kind(**row) for row in rows.mappings()]

    def answer(self, kind: type[Stored], key: str) -> Stored | None:
        """The plan, or fleet, that was given for this request key."""
        with self._transaction() as connection:
            return _answer(connection, kind, key)

    def put(self, key: str, answer: Stored, plan: StoredPlan, description: Description) -> Stored:
        """Commit an answer and its plan. Return the key's answer: the first that was stored."""
        table, keys = _TABLES[answer.kind]
        # Where the answer is the plan, the first two are one row.
        rows = {
            plans: {"created_at": time.time(), **vars(plan)},
            table: {"created_at": time.time(), **vars(answer)},
            descriptions: vars(description),
            keys: {"key": key, f"{answer.kind}_id": answer.id},
        }
        with self._transaction() as connection:
            for into, row in rows.items():
                connection.execute(self._insert(into).values(row).on_conflict_do_nothing())
            return _answer(connection, type(answer), key) or answer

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
        query = _select(StoredPlan).add_columns(descriptions.c.fields).select_from(DESCRIBED_OR_NOT)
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
            missing = metadata.tables.keys() - sql.inspect(connection).get_table_names()
            if found == SCHEMA_VERSION and missing:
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


def _select(kind: type[Stored]) -> sql.Select[Any]:
    table, _ = _TABLES[kind.kind]
    query = sql.select(*(table.c[field.name] for field in fields(kind)))
    # A fleet goes with its plan, also after a delete in SQLite's shell, which does not cascade.
    return query if table is plans else query.join(plans)


def _answer(connection: sql.Connection, kind: type[Stored], key: str) -> Stored | None:
    table, keys = _TABLES[kind.kind]
    query = _select(kind).join_from(table, keys).where(keys.c.key == key)
    row = connection.execute(query).mappings().first()
    return kind(**row) if row else None
