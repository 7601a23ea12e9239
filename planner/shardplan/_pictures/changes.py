"""The difference between two plans, as a picture and as a page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text

from shardplan._pictures.html import ASSETS, Page
from shardplan._pictures.picture import Picture, and_more, columns, noted, titled, type_text
from shardplan._pictures.request_changes import request_changes
from shardplan._pictures.words import (
    duration,
    percent,
    places,
    printable,
    short,
    size_change,
    time_change,
)
from shardplan._schema import PlanDiff, RankLoad, TablePlacement, format_bytes, memory_bytes

_MOST_TABLES, _MOST_RANKS = 12, 10
_PARTS = ("changes.html", "changes.css", "changes.js", "diff.js")


class _Place(NamedTuple):
    """Where a table is in one plan. A table that the plan lacks has no sharding type."""

    sharding_type: str | None
    ranks: str


class _Move(NamedTuple):
    """One table that changed."""

    table: str
    before: _Place
    after: _Place
    to_copy: str


def changes_picture(diff: PlanDiff, everything: bool = False) -> Picture:
    def draw(width: int) -> Iterator[RenderableType]:
        yield titled(_title(diff))
        yield Text(_summary(diff), "bold")
        yield columns(["", ">Before", ">After", ">Change"], _totals(diff))
        if diff.tables:
            yield _tables(_moves(diff), width, None if everything else _MOST_TABLES)
        if changed := _changed_ranks(diff):
            kept = _greatest_first(changed)[: None if everything else _MOST_RANKS]
            names = {place for place, _, _ in kept}
            rows = [_rank_row(*pair) for pair in changed if pair[0] in names]
            table = columns(["Rank", ">Memory", ">Full", ">Time"], rows)
            yield noted(table, and_more(len(rows), len(changed)))

    return Picture(draw)


def changes_page(diff: PlanDiff) -> Page:
    data = {
        "ids": [diff.before.id, diff.after.id],
        "summary": _summary(diff),
        "totals": list(_totals(diff)),
        "tables": _moves(diff),
        "ranks": [_rank_row(*pair) for pair in _greatest_first(_changed_ranks(diff))],
        "request": request_changes(diff.before.request, diff.after.request),
    }
    return Page(_title(diff), [ASSETS / part for part in _PARTS], data)


def _title(diff: PlanDiff) -> str:
    return f"Plan {diff.before.id[:12]} → {diff.after.id[:12]}"


def _summary(diff: PlanDiff) -> str:
    if not diff.tables:
        return "No table moved; nothing to copy."
    counts = Counter(table.change for table in diff.tables)
    others = "".join(f", {n:,} {change}" for change, n in counts.items() if change != "moved")
    moved = sum(table.moved for table in diff.tables)
    total = len(diff.after.request.model.tables())
    weights = sum(rank.weight_bytes for rank in diff.after.ranks)
    return (
        f"{moved:,} of {total:,} tables moved{others}; {format_bytes(diff.moved_bytes)} "
        f"to copy, {percent(diff.moved_bytes, weights)} of the weights."
    )


def _totals(diff: PlanDiff) -> Iterator[list[str]]:
    plans = diff.before, diff.after
    times = [plan.latency_us for plan in plans]
    yield ["Latency", *map(duration, times), time_change(*times)]
    old, new = (plan.samples_per_s for plan in plans)
    if old or new:
        change = f"{new / old - 1:+.1%}" if old and new else ""
        rates = (f"{rate:,.0f}/s" if rate else "-" for rate in (old, new))
        yield ["Throughput", *rates, "no change" if change[1:] == "0.0%" else change]
    yield ["  from figures", *(plan.figures for plan in plans), ""]
    held = [memory_bytes(plan) for plan in plans]
    groups = dict.fromkeys([*held[0], *held[1]])
    totals = [("Memory", [each.total() for each in held])]
    if len(groups) > 1:
        totals += [(f"  {short(group)}", [each[group] for each in held]) for group in groups]
    if any(plan.disk_shards() for plan in plans):
        totals.append(
            (
                "Disk",
                [sum(map(_used, p.ranks)) - m.total() for p, m in zip(plans, held, strict=True)],
            )
        )
    for caption, sizes in totals:
        yield [caption, *map(format_bytes, sizes), size_change(*sizes)]


def _moves(diff: PlanDiff) -> list[_Move]:
    moves = []
    for table in diff.tables:
        before, after = _place(table.before, "(added)"), _place(table.after, "(removed)")
        if table.change == "resized" or before == after:
            cause = "resized" if table.change == "resized" else "other cuts"
            after = after._replace(ranks=f"{after.ranks}, {cause}")
        moves.append(_Move(printable(table.table), before, after, format_bytes(table.moved_bytes)))
    return moves


def _place(placement: TablePlacement | None, absent: str) -> _Place:
    if placement is None:
        return _Place(None, absent)
    ranks = places((group, shard.rank) for group, shard in placement.shards)
    return _Place(placement.sharding_type, ranks)


def _tables(moves: Sequence[_Move], width: int, most: int | None) -> RenderableType:
    rows = [
        (short(table, max(12, width - 60)), _coloured(before), _coloured(after), to_copy)
        for table, before, after, to_copy in moves[:most]
    ]
    table = columns(["Table", "~From", "~To", ">To copy"], rows)
    return noted(table, and_more(len(rows), len(moves)))


def _coloured(place: _Place) -> Text:
    if place.sharding_type is None:
        return Text(place.ranks)
    return Text.assemble(type_text(place.sharding_type), f" {place.ranks}")


_Pair = tuple[tuple[str, int], RankLoad | None, RankLoad | None]


def _changed_ranks(diff: PlanDiff) -> list[_Pair]:
    old, new = ({(r.device_group, r.rank): r for r in p.ranks} for p in (diff.before, diff.after))
    return [(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def _greatest_first(pairs: Sequence[_Pair]) -> list[_Pair]:
    return sorted(pairs, key=lambda pair: -abs(_used(pair[2]) - _used(pair[1])))


def _rank_row(place: tuple[str, int], old: RankLoad | None, new: RankLoad | None) -> list[str]:
    return [
        places([place]),
        size_change(_used(old), _used(new)),
        " → ".join(f"{percent(_used(r), r.capacity_bytes) if r else '-':>4}" for r in (old, new)),
        " → ".join(f"{duration(r.latency_us) if r else '-':>7}" for r in (old, new)),
    ]


def _used(rank: RankLoad | None) -> int:
    return rank.weight_bytes + rank.buffer_bytes if rank else 0
