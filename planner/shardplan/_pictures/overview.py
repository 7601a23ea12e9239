"""A plan on one screen."""

from collections.abc import Iterator

from rich.console import RenderableType

from shardplan._pictures.bars import rank_bars
from shardplan._pictures.facts import GROUP_HEADERS, Facts
from shardplan._pictures.picture import (
    Picture,
    and_more,
    captioned,
    columns,
    noted,
    titled,
    type_first,
    type_text,
)
from shardplan._pictures.words import duration, short
from shardplan._schema import Plan, format_bytes

_MOST_LISTED = 6


def overview(plan: Plan, everything: bool = False) -> Picture:
    facts = Facts(plan)
    most = None if everything else _MOST_LISTED

    def draw(width: int) -> Iterator[RenderableType]:
        yield titled(f"Plan {plan.id[:12]}", *facts.size())
        yield captioned(facts.headlines())
        groups = map(type_first, facts.group_rows())
        yield noted(columns(GROUP_HEADERS, groups), facts.outputs())
        yield rank_bars(facts, width, everything)
        yield _tables(facts, width, most)
        if skipped := facts.skipped():
            shown = [type_first(row) for row in skipped[:most]]
            table = columns(["Skipped", "For", "~Because"], shown)
            yield noted(table, and_more(len(shown), len(skipped)))

    return Picture(draw)


def _tables(facts: Facts, width: int, most: int | None) -> RenderableType:
    rows = [
        (
            short(table.label, max(12, width - 54)),
            type_text(table.sharding_type),
            facts.where(table.regions),
            format_bytes(table.bytes),
            duration(table.time_us),
        )
        for table in sorted(facts.tables, key=lambda table: -table.time_us)[:most]
    ]
    more = and_more(len(rows), len(facts.tables))
    headers = ["Busiest tables" if more else "Table", "Sharding", "~On", ">Weights", ">Work"]
    return noted(columns(headers, rows), more)
