"""Connections to the database that `--store` names, with no password in any message."""

import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sql

from shardplan import InvalidRequestError, ServiceError

CONNECTIONS = 4
_WAIT_S = 5
_POSTGRES_DEFAULTS = {
    "connect_timeout": str(_WAIT_S),
    # A server that vanishes must not hold a connection for TCP's default quarter of an hour.
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "application_name": "shardplan",
}


class Database:
    """A pool of connections to a SQLite file or a PostgreSQL database."""

    def __init__(self, store: str) -> None:
        url = _parse(store)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        # The store's claims use INSERT ... RETURNING.
        if self.is_sqlite and sqlite3.sqlite_version_info < (3, 35):
            raise ServiceError(
                "A SQLite store needs SQLite 3.35 or later, and this Python uses "
                f"{sqlite3.sqlite_version}. Upgrade SQLite, or give --store a PostgreSQL database.",
                code="no_driver",
            )
        self.name = url.database or ""
        if not self.is_sqlite:
            port = f":{url.port}" if url.port else ""
            self.name = f"postgresql://{url.host or ''}{port}/{self.name}"
        secrets = [url.password, *(v for k, v in url.query.items() if "password" in k)]
        self._secrets = [str(secret) for secret in secrets if secret]
        try:
            self._engine = sql.create_engine(
                url,
                pool_size=CONNECTIONS,
                pool_timeout=_WAIT_S,
                pool_pre_ping=not self.is_sqlite,
                hide_parameters=True,
                connect_args={"timeout": _WAIT_S} if self.is_sqlite else {},
            )
        except ImportError:
            raise ServiceError(
                "A PostgreSQL store needs psycopg: pip install 'psycopg[binary]', which is "
                "shardplan's `postgres` extra.",
                code="no_driver",
            ) from None
        if self.is_sqlite:
            sql.event.listen(self._engine, "connect", _configure_sqlite)

    @contextmanager
    def transaction(self) -> Iterator[sql.Connection]:
        """A transaction that commits on leaving. A fault becomes `store_unavailable`."""
        try:
            with self._engine.begin() as connection:
                yield connection
        except sql.exc.SQLAlchemyError as error:
            cause = str(getattr(error, "orig", error)).split("\n")[0]
            for secret in self._secrets:
                cause = cause.replace(secret, "***")
            raise ServiceError(
                f"The store {self.name} cannot be used: {cause}", code="store_unavailable"
            ) from None

    def close(self) -> None:
        self._engine.dispose()


def _parse(store: str) -> sql.URL:
    # The text is never quoted back, since a mistyped URL may hold a password anywhere.
    refusal = InvalidRequestError.at(
        "--store",
        "must be a SQLite file (plans.db, sqlite:///plans.db) or "
        "postgresql://user:password@host:port/database, "
        "with @, / and ? in a password written as %40, %2F and %3F",
    )
    # A mistyped URL must not quietly become the name of a file.
    if not re.search(r"^\w[\w+]+:|://|@|password=", store):
        url = sql.URL.create("sqlite", database=store)
    else:
        try:
            url = sql.make_url(store)
        except (sql.exc.ArgumentError, ValueError):
            raise refusal from None
    if url.drivername in ("postgresql", "postgres", "postgresql+psycopg"):
        # A stray @ would make part of a password the host: dialled, and named in messages.
        if not re.fullmatch(r"[\w+]+://([^@/?]*@)?[^@]*", store):
            raise refusal
        return url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query})
    if url.drivername != "sqlite" or url.host or url.database in (None, "", ":memory:"):
        raise refusal
    return sql.URL.create("sqlite", database=str(Path(url.database or "").expanduser().absolute()))


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # With WAL, readers never wait for the writer. Where two processes turn it on at once, SQLite
    # fails one of them without waiting.
    give_up = time.monotonic() + _WAIT_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.01)
    # A commit is on the disk before it returns.
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute("PRAGMA foreign_keys=ON")
