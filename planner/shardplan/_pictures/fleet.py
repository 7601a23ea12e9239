"""A fleet: its machines, a plot of p99 against rate, and the other shapes."""

from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from shardplan._pictures.html import ASSETS, Page
from shardplan._pictures.picture import (
    ALERT,
    FAINT,
    Picture,
    captioned,
    columns,
    noted,
    titled,
)
from shardplan._pictures.words import counted, duration, percent, printable, short
from shardplan._schema import Alternative, Fleet, Pool, format_bytes

_HEIGHT, _WIDTH = 10, 56
_POOL_HEADERS = ["Role", "Machine", ">Count", "~Each", ">Memory", ">Price"]
_OTHER_HEADERS = ["Other shapes", ">Price", "~"]


def fleet_picture(fleet: Fleet) -> Picture:
    def draw(_: int) -> Iterator[RenderableType]:
        yield titled(f"Fleet {fleet.id[:12]}", *_summary(fleet))
        yield columns(_POOL_HEADERS, _pool_rows(fleet))
        yield captioned(_headlines(fleet))
        yield noted(_plot(fleet), "■ the asked rate   · p99   ─ the target")
        yield columns(_OTHER_HEADERS, map(_other_row, fleet.alternatives))
        yield captioned([[caption, "; ".join(items)] for caption, items in _sources(fleet).items()])

    return Picture(draw)


def fleet_page(fleet: Fleet) -> Page:
    traffic = fleet.request.traffic
    data = {
        "id": fleet.id,
        "plan": fleet.plan.id,
        "summary": _summary(fleet),
        "pools": [_POOL_HEADERS, *_pool_rows(fleet)],
        "headlines": _headlines(fleet),
        "curve": [[x.requests_per_s, x.p50_ms, x.p99_ms] for x in fleet.curve],
        "asked": [traffic.requests_per_s, fleet.p99_ms, traffic.p99_ms],
        "top": _top_ms(fleet),
        "others": [_OTHER_HEADERS, *map(_other_row, fleet.alternatives)],
        "sources": _sources(fleet),
    }
    parts = [ASSETS / f"fleet.{suffix}" for suffix in ("html", "css", "js")]
    return Page(f"Fleet {fleet.id[:12]}", parts, data)


def _summary(fleet: Fleet) -> list[str]:
    machines = counted(sum(pool.count for pool in fleet.pools), "machine")
    return [machines, f"shape {printable(fleet.shape)}", f"price {_price(fleet.price)}"]


def _price(price: float) -> str:
    return f"{price:,.2f}" if price >= 0.1 else f"{price:.3g}"


def _rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


def _pool_rows(fleet: Fleet) -> list[list[str]]:
    def each(pool: Pool) -> str:
        disk = f", {format_bytes(pool.disk_bytes)} on disk" * bool(pool.disk_bytes)
        if pool.replicas:
            ranks = counted(pool.count // pool.replicas, "rank")
            return f"{ranks}, {counted(pool.replicas, 'replica')}{disk}"
        return counted(pool.threads or 1, "thread") + disk

    return [
        [
            pool.role,
            short(pool.machine),
            f"{pool.count:,}",
            each(pool),
            format_bytes(pool.memory_bytes),
            _price(pool.count * fleet.machine_of(pool).price),
        ]
        for pool in fleet.pools
    ]


def _headlines(fleet: Fleet) -> list[list[str]]:
    traffic, spare = fleet.request.traffic, fleet.request.spare
    lost = f", with {counted(spare, 'machine')} lost" * bool(spare)
    rate, target = _rate(traffic.requests_per_s), duration(1e3 * traffic.p99_ms)
    busy = f"busy: {printable(fleet.limited_by)}"
    return [
        ["p99", duration(1e3 * fleet.p99_ms), f"at {rate} requests a second{lost}"],
        [
            "p50",
            duration(1e3 * fleet.p50_ms),
            f"the lookups alone take {duration(fleet.plan.latency_us)}",
        ],
        ["Highest rate", _rate(fleet.max_requests_per_s), f"requests a second within {target}"],
        ["Limit", percent(fleet.utilization), busy],
    ]


def _other_row(other: Alternative) -> list[str]:
    if other.price is None:
        return [printable(other.shape), "-", printable(other.reason or "")]
    pools = ", ".join(f"{counted(x.count, x.role)} on {short(x.machine)}" for x in other.pools)
    return [printable(other.shape), _price(other.price), pools]


def _sources(fleet: Fleet) -> dict[str, list[str]]:
    lists = {"Measured": fleet.measured, "Assumed": fleet.assumed}
    return {caption: list(map(printable, items)) for caption, items in lists.items()}


def _top_ms(fleet: Fleet) -> float:
    """The plots end above the target, since a queue's time has no end."""
    return 1.5 * fleet.request.traffic.p99_ms


def _plot(fleet: Fleet) -> Text:
    rates, times = ([x.requests_per_s for x in fleet.curve], [x.p99_ms for x in fleet.curve])
    top, traffic = _top_ms(fleet), fleet.request.traffic

    def row(time_ms: float) -> int:
        return round((_HEIGHT - 1) * time_ms / top)

    grid = [["─" if y == row(traffic.p99_ms) else " "] * _WIDTH for y in range(_HEIGHT)]
    across: Sequence[float] = np.interp(np.linspace(0, rates[-1], _WIDTH), rates, times).tolist()
    for x, time_ms in enumerate(across):
        if time_ms <= top:
            grid[row(time_ms)][x] = "·"
    grid[row(fleet.p99_ms)][round((_WIDTH - 1) * traffic.requests_per_s / rates[-1])] = "■"
    labels = {0: "0", row(traffic.p99_ms): duration(1e3 * traffic.p99_ms)}
    text = Text()
    for y in reversed(range(_HEIGHT)):
        text.append(f"{labels.get(y, ''):>9} │", FAINT).append("".join(grid[y]) + "\n")
    text.highlight_words(["■"], ALERT)
    end = f"{_rate(rates[-1])} requests a second"
    return text.append(f"{'':9} └{'─' * _WIDTH}\n{'':11}0{end:>{_WIDTH - 1}}", FAINT)
