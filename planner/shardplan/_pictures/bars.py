"""A memory bar and a time bar for each rank, gathered by host."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

from rich.console import RenderableType
from rich.text import Text

from shardplan._pictures.facts import Facts, RankFacts, ShardFacts
from shardplan._pictures.picture import ALERT, COLOURS, FAINT, PALETTE, columns, noted
from shardplan._pictures.words import duration, percent, places, runs
from shardplan._schema import format_bytes

_MOST_LINES = 24
_STRIP_CELLS = 16
_LEVELS = "▁▂▃▄▅▆▇"

Row = list[str | Text]


def rank_bars(facts: Facts, width: int, everything: bool) -> RenderableType:
    ranks = sorted(facts.ranks, key=lambda rank: rank.host)
    if len(ranks) > _MOST_LINES and not everything:
        return _strips(facts, ranks)
    labels = [places([rank.place], 12) for rank in ranks]
    cells = max(3, (width - 43 - max(Text(label).cell_len for label in ["Rank", *labels])) // 2)
    longest_us = facts.slowest.load.latency_us
    rows: list[Row] = []
    for index, (rank, label) in enumerate(zip(ranks, labels, strict=True)):
        load = rank.load
        memory = _bar(rank, lambda s: s.bytes, rank.used_bytes, load.capacity_bytes, cells)
        time = _bar(rank, lambda s: s.time_us, load.latency_us, longest_us, cells)
        rows.append(
            [
                "" if index and ranks[index - 1].host == rank.host else str(rank.host),
                label,
                memory + f" {percent(rank.fullness):>4}",
                format_bytes(rank.used_bytes),
                time,
                duration(load.latency_us),
                _mark(facts, [rank]),
            ]
        )
    table = columns(["Host", "Rank", "Memory", ">", "Time", ">", ""], rows)
    legend = "▇ shards   ░ buffers, calls, ranks on the same cores   ◀ slowest rank"
    return noted(table, legend + _disks(ranks))


def _mark(facts: Facts, ranks: list[RankFacts]) -> Text:
    """A pointer at the slowest rank. It is an alert only if that rank is the bottleneck."""
    pointer = "◀" if any(rank is facts.slowest for rank in ranks) else ""
    return Text(pointer, FAINT if facts.gather_is_bottleneck else ALERT)


def _disks(ranks: list[RankFacts]) -> str:
    disks = [rank.place for rank in ranks if rank.on_disk]
    return f"\nThe memory of {places(disks)} is room on a disk." if disks else ""


def _bar(
    rank: RankFacts, measure: Callable[[ShardFacts], float], used: float, full: float, cells: int
) -> Text:
    """Shards in the colours of their sharding types, then the rest of what is used."""
    amounts = dict.fromkeys(COLOURS, 0.0)
    for shard in rank.shards:
        amounts[shard.sharding_type] += measure(shard)
    parts = [(amount, "▇", COLOURS[sharding_type]) for sharding_type, amount in amounts.items()]
    parts.append((max(used - sum(amounts.values()), 0), "░", ""))
    filled = min(cells, max(1, round(cells * used / full))) if used and full else 0
    bar = Text()
    shares = apportion([amount for amount, _, _ in parts], filled, least=0)
    for (_, glyph, style), share in zip(parts, shares, strict=True):
        bar.append(glyph * share, style)
    return bar.append("·" * (cells - filled), FAINT)


def apportion(amounts: Sequence[float], cells: int, least: int) -> list[int]:
    """Share out `cells` in proportion to `amounts`, with at least `least` for each."""
    total = sum(amounts) or 1
    exact = [cells * amount / total for amount in amounts]
    shares = [max(least, int(share)) for share in exact]
    indices = range(len(shares))
    while sum(shares) < cells:
        shares[max(indices, key=lambda i: exact[i] - shares[i])] += 1
    while sum(shares) > max(cells, least * len(shares)):
        spare = (i for i in indices if shares[i] > least)
        shares[max(spare, key=lambda i: shares[i] / exact[i])] -= 1
    return shares


def _strips(facts: Facts, ranks: list[RankFacts]) -> RenderableType:
    """Too many ranks for a line each: each gets an upright bar, in a line with its neighbours."""
    longest_us = facts.slowest.load.latency_us
    lines = _lines(ranks)
    rows: list[Row] = []
    last = ""
    for line in lines[: 2 * _MOST_LINES]:
        hosts = runs(rank.host for rank in line)
        fullness = [rank.fullness for rank in line]
        times = [rank.load.latency_us for rank in line]
        rows.append(
            [
                "" if hosts == last else hosts,
                places((rank.place for rank in line), 10),
                _strip(fullness, 1.0),
                percent(max(fullness)),
                _strip(times, longest_us),
                duration(max(times)),
                _mark(facts, line),
            ]
        )
        last = hosts
    crowded = max(map(len, lines)) > _STRIP_CELLS
    note = f"One upright bar for {'several ranks, the highest' if crowded else 'each rank'}"
    if len(lines) > len(rows):
        note += f"; {sum(map(len, lines[len(rows) :])):,} ranks are left out"
    table = columns(["Host", "Ranks", "Memory", ">Most", "Time", ">Most", ""], rows)
    return noted(table, f"{note}. --all gives each a line.{_disks(ranks)}")


def _lines(ranks: list[RankFacts]) -> list[list[RankFacts]]:
    """A line for each group on each host. Where those are too many, lines take several hosts."""
    hosts = [list(run) for _, run in groupby(ranks, lambda r: (r.host, r.load.device_group))]
    if len(hosts) <= _MOST_LINES:
        most = max(_STRIP_CELLS, math.ceil(len(ranks) / _MOST_LINES))
        return [host[at : at + most] for host in hosts for at in range(0, len(host), most)]
    most = _STRIP_CELLS * math.ceil(len(ranks) / _STRIP_CELLS / _MOST_LINES)
    lines: list[list[RankFacts]] = []
    filling: dict[str, list[RankFacts]] = {}
    for host in hosts:
        group = host[0].load.device_group
        if group not in filling or len(filling[group]) + len(host) > most:
            filling[group] = []
            lines.append(filling[group])
        filling[group].extend(host)
    return lines


def _strip(values: Sequence[float], full: float) -> Text:
    step = math.ceil(len(values) / _STRIP_CELLS)
    peaks = [max(values[at : at + step]) / full for at in range(0, len(values), step)]
    top = len(_LEVELS)
    glyphs = (_LEVELS[min(top, max(1, round(top * peak))) - 1] if peak else "·" for peak in peaks)
    return Text("".join(glyphs), PALETTE[0])
