"""The search of the stored plans, for the page that lists them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql

from shardplan_api._store.description import FIRST_WORD, searchable
from shardplan_api._store.tables import descriptions, plans

DESCRIBED_OR_NOT = plans.outerjoin(descriptions)
UNDESCRIBED = ~sql.func.coalesce(descriptions.c.words, "").startswith(FIRST_WORD)
# Shorter words, such as `a100` or `1024`, would be the start of some plan's id by chance.
_SHORTEST_ID = 6
_TIMES = "\N{MULTIPLICATION SIGN}"
# A number is searched for together with what it counts: `batch 128` does not find `128 GiB`.
_TERM = re.compile(
    rf"""(?: batch(?:[_ ]size)?[ =]*(?P<batch>\d+)
           | \d+[ ]tables?
           | (?P<size>\d+(?:\.\d+)?)[ ]*(?P<unit>[kmgtp]ib)
           | (?:(?P<ranks>\d+)[ ]?)?[x{_TIMES}][ ](?P<hardware>\S+)
           | \S+
        )(?!\S)""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Listing:
    """One page of the plans that a search finds, newest first."""

    #: Each one's summary, and the `fields` of its description if it has one.
    plans: list[dict[str, Any]]
    found: int
    #: The plans of the whole store that are not yet described, which a search may miss.
    undescribed: int


def listing(connection: sql.Connection, search: str, skip: int, limit: int) -> Listing:
    """The plans that have every term of `search`: as whole words, or as their id's start."""
    words = sql.literal(" ") + descriptions.c.words + " "
    conditions = []
    for term in _TERM.finditer(searchable(" ".join(search.split()))):
        found = [words.contains(text, autoescape=True) for text in _spellings(term)]
        if len(term[0]) >= _SHORTEST_ID:
            found.append(plans.c.id.startswith(term[0], autoescape=True))
        conditions.append(sql.or_(*found))
    summary = plans.c["id", "created_at", "tables", "ranks", "latency_us"]
    page = sql.select(*summary, descriptions.c.fields).select_from(DESCRIBED_OR_NOT)
    page = page.where(*conditions).order_by(plans.c.serial.desc()).offset(skip).limit(limit)
    count = sql.select(sql.func.count()).select_from(DESCRIBED_OR_NOT)
    return Listing(
        [dict(row) for row in connection.execute(page).mappings()],
        connection.execute(count.where(*conditions)).scalar_one(),
        connection.execute(count.where(UNDESCRIBED)).scalar_one(),
    )


def _spellings(term: re.Match[str]) -> Iterator[str]:
    """How a description may spell a term. A space at either end stands for the end of a word."""
    yield f" {term[0][:-1]}" if term[0].endswith("*") else f" {term[0]} "
    if term["batch"]:
        yield f" batch {term['batch']} "
    elif term["size"]:
        yield f" {term['size']} {term['unit']} "
        yield f" {float(term['size']):.2f} {term['unit']} "
    elif term["hardware"]:
        yield " " + f"{term['ranks'] or ''} {_TIMES} {term['hardware']} ".lstrip()
