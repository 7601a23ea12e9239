"""A fleet: its machines, a plot of p99 against rate, and the other shapes."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from shardplan._pictures.html import ASSETS, Page
from shardplan._pictures.picture import ALERT, FAINT, Picture, captioned, columns, noted, titled
from shardplan._pictures.words import counted, duration, percent, printable, short
from shardplan._schema import DISK, GPU, HOST, WORKERS, Alternative, Fleet, Pool, format_bytes

_HEIGHT, _WIDTH = 9, 49
_POOL_HEADERS = ["Machines", ">Price", "~Each needs, with room for a second checkpoint"]
_OTHER_HEADERS = ["Other shapes", ">Price", "~Machines, or why there are none"]


def fleet_picture(fleet: Fleet) -> Picture:
    def draw(_: int) -> Iterator[RenderableType]:
        yield titled(f"Fleet {fleet.id[:12]}", *_summary(fleet))
        yield noted(columns(_POOL_HEADERS, _pool_rows(fleet)), _tables(fleet))
        yield captioned(_headlines(fleet))
        yield noted(_plot(fleet), "· predicted p99   ■ at the asked rate   ─ the target")
        yield columns(_OTHER_HEADERS, map(_other_row, fleet.alternatives))
        yield captioned([[caption, "\n".join(items)] for caption, items in _sources(fleet).items()])

    return Picture(draw)


def fleet_page(fleet: Fleet) -> Page:
    traffic = fleet.request.traffic
    data = {
        "id": fleet.id,
        "plan": fleet.plan.id,
        "summary": _summary(fleet),
        "pools": [_POOL_HEADERS, *_pool_rows(fleet)],
        "tables": _tables(fleet),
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
    return [machines, f"price {_price(fleet.price)}", f"shape {printable(fleet.shape)}"]


def _price(price: float) -> str:
    return f"{price:,.2f}" if price >= 0.1 else f"{price:.3g}"


def _rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


def _time(ms: float) -> str:
    return duration(1e3 * ms)


def _machines(pool: Pool) -> str:
    return f"{counted(pool.count, pool.role)} on '{short(pool.machine)}'"


def _pool_rows(fleet: Fleet) -> Iterator[list[str]]:
    for pool in fleet.pools:
        needs = [f"{format_bytes(pool.memory_bytes)} memory"]
        if pool.disk_bytes:
            needs.append(f"{format_bytes(pool.disk_bytes)} disk")
        if pool.threads:
            needs.append(counted(pool.threads, "thread"))
        yield [_machines(pool), _price(pool.count * fleet.machine_of(pool).price), ", ".join(needs)]


def _tables(fleet: Fleet) -> str:
    """Where the tables are, which is what the fleet's shape stands for."""
    held: Counter[str] = Counter()
    for rank in fleet.plan.ranks:
        held[rank.device_group] += rank.weight_bytes
    places = {
        GPU: "on each launcher's GPUs",
        HOST: "in each launcher's memory",
        DISK: "on each launcher's disk",
        WORKERS: "on the workers' disks" if DISK in fleet.shape else "in the workers' memory",
    }
    parts = [f"{format_bytes(held[name])} {place}" for name, place in places.items() if held[name]]
    for pool in fleet.pools:
        if pool.replicas:
            ranks = counted(pool.count // pool.replicas, "rank")
            parts.append(f"as {counted(pool.replicas, 'replica')} of {ranks}")
    return f"Tables: {', '.join(parts)}"


def _headlines(fleet: Fleet) -> list[list[str]]:
    traffic, spare = fleet.request.traffic, fleet.request.spare
    lost = f", with {counted(spare, 'machine')} lost" * bool(spare)
    asked = f"at {_rate(traffic.requests_per_s)} requests a second{lost}"
    within = f"requests a second, within the target p99 of {_time(traffic.p99_ms)}"
    fullest = fleet.utilization * fleet.max_requests_per_s / traffic.requests_per_s
    busy = f"{printable(fleet.limited_by)}; {percent(fullest)} at the highest rate"
    return [
        ["Predicted p99", _time(fleet.p99_ms), asked],
        ["p50", _time(fleet.p50_ms), f"the lookups alone take {duration(fleet.plan.latency_us)}"],
        ["Highest rate", _rate(fleet.max_requests_per_s), within],
        ["Limit", f"{percent(fleet.utilization)} busy", busy],
    ]


def _other_row(other: Alternative) -> list[str]:
    if other.price is None:
        return [printable(other.shape), "-", printable(other.reason or "")]
    return [printable(other.shape), _price(other.price), ", ".join(map(_machines, other.pools))]


def _sources(fleet: Fleet) -> dict[str, list[str]]:
    lists = {"Measured": fleet.measured, "Assumed": fleet.assumed}
    return {caption: list(map(printable, items)) for caption, items in lists.items()}


def _top_ms(fleet: Fleet) -> float:
    """The plots end a little above the target, since a queue's time has no end."""
    return fleet.request.traffic.p99_ms * (_HEIGHT - 1) / (_HEIGHT - 3)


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
    labels = {row(ms): _time(ms) for ms in (traffic.p99_ms / 2, traffic.p99_ms)} | {0: "0"}
    text = Text()
    for y in reversed(range(_HEIGHT)):
        text.append(f"{labels.get(y, ''):>9} │", FAINT).append("".join(grid[y]) + "\n")
    text.highlight_words(["■"], ALERT)
    end = _rate(rates[-1])
    scale = f"0{'requests a second':^{_WIDTH - 1 - len(end)}}{end}"
    return text.append(f"{'':9} └{'─' * _WIDTH}\n{'':11}{scale}", FAINT)
