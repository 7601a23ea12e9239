"""The difference between two plans."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from shardplan._pictures.picture import Picture, and_more, columns, noted, titled, type_text
from shardplan._pictures.words import duration, percent, places, short, size_change, time_change
from shardplan._schema import PlanDiff, RankLoad, TablePlacement, format_bytes, used_bytes

_MOST_TABLES, _MOST_RANKS = 12, 10


def changes_picture(diff: PlanDiff, everything: bool = False) -> Picture:
    def draw(width: int) -> Iterator[RenderableType]:
        yield titled(f"Plan {diff.before.id[:12]} → {diff.after.id[:12]}")
        yield Text(_summary(diff), "bold")
        yield columns(["", ">Before", ">After", ">Change"], _totals(diff))
        if diff.tables:
            yield _tables(diff, width, None if everything else _MOST_TABLES)
        if changed := _changed_ranks(diff):
            yield _ranks(changed, None if everything else _MOST_RANKS)

    return Picture(draw)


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
    yield ["  from figures", *(plan.figures for plan in plans), ""]
    groups = dict.fromkeys(rank.device_group for plan in plans for rank in plan.ranks)
    for group in [None, *groups] if len(groups) > 1 else [None]:
        sizes = [used_bytes(plan, group) for plan in plans]
        caption = "Memory" if group is None else f"  {short(group)}"
        yield [caption, *map(format_bytes, sizes), size_change(*sizes)]


def _tables(diff: PlanDiff, width: int, most: int | None) -> RenderableType:
    rows = [
        (
            short(table.table, max(12, width - 60)),
            _where(table.before, "(added)"),
            _where(table.after, "(removed)") + (", resized" if table.change == "resized" else ""),
            format_bytes(table.moved_bytes),
        )
        for table in diff.tables[:most]
    ]
    table = columns(["Table", "~From", "~To", ">To copy"], rows)
    return noted(table, and_more(len(rows), len(diff.tables)))


def _where(placement: TablePlacement | None, absent: str) -> Text:
    if placement is None:
        return Text(absent)
    ranks = places((group, shard.rank) for group, shard in placement.shards)
    return Text.assemble(type_text(placement.sharding_type), f" {ranks}")


_Pair = tuple[tuple[str, int], RankLoad | None, RankLoad | None]


def _changed_ranks(diff: PlanDiff) -> list[_Pair]:
    old, new = ({(r.device_group, r.rank): r for r in p.ranks} for p in (diff.before, diff.after))
    return [(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def _ranks(pairs: Sequence[_Pair], most: int | None) -> RenderableType:
    greatest = sorted(pairs, key=lambda pair: -abs(_used(pair[2]) - _used(pair[1])))
    kept = {place for place, _, _ in greatest[:most]}
    rows = [
        (
            places([place]),
            size_change(_used(old), _used(new)),
            " → ".join(
                f"{percent(_used(r), r.capacity_bytes) if r else '-':>4}" for r in (old, new)
            ),
            " → ".join(f"{duration(r.latency_us) if r else '-':>7}" for r in (old, new)),
        )
        for place, old, new in pairs
        if place in kept
    ]
    table = columns(["Rank", ">Memory", ">Full", ">Time"], rows)
    return noted(table, and_more(len(rows), len(pairs)))


def _used(rank: RankLoad | None) -> int:
    return rank.weight_bytes + rank.buffer_bytes if rank else 0
