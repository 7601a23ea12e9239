"""The search of the stored plans, for the page that lists them."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql

from shardplan_api._store.description import searchable
from shardplan_api._store.tables import descriptions, plans

DESCRIBED_OR_NOT = plans.outerjoin(descriptions)
UNDESCRIBED = descriptions.c.plan_id.is_(None)
# Shorter words, such as `8` or `a10`, would be the start of some plan's id by chance.
_SHORTEST_ID = 4


@dataclass(frozen=True)
class Listing:
    """One page of the plans that a search finds, newest first."""

    #: Each one's summary, and the `fields` of its description if it has one.
    plans: list[dict[str, Any]]
    found: int
    #: The plans of the whole store that only their id can find yet.
    undescribed: int


def listing(connection: sql.Connection, search: str, skip: int, limit: int) -> Listing:
    """The plans that have every word of `search`: in their description, or as their id's start."""
    conditions = []
    for word in map(searchable, search.split()):
        described = descriptions.c.words.contains(word, autoescape=True)
        is_id = plans.c.id.startswith(word, autoescape=True)
        conditions.append(described | is_id if len(word) >= _SHORTEST_ID else described)
    summary = plans.c["serial", "id", "created_at", "tables", "ranks", "latency_us"]
    page = sql.select(*summary, descriptions.c.fields).select_from(DESCRIBED_OR_NOT)
    page = page.where(*conditions).order_by(plans.c.serial.desc()).offset(skip).limit(limit)
    count = sql.select(sql.func.count()).select_from(DESCRIBED_OR_NOT)
    return Listing(
        [dict(row) for row in connection.execute(page).mappings()],
        connection.execute(count.where(*conditions)).scalar_one(),
        connection.execute(count.where(UNDESCRIBED)).scalar_one(),
    )
