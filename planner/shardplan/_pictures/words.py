"""How pictures spell names and numbers."""

from collections.abc import Iterable
from itertools import groupby

from rich.cells import cell_len, set_cell_size

from shardplan._schema import format_bytes


def printable(text: str) -> str:
    """Control and direction characters are spelt out, so that no terminal or page obeys them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def short(name: str, cells: int = 24) -> str:
    """A printable name of at most `cells`. The middle goes, as names often differ at the end."""
    name = printable(name)
    if cell_len(name) <= cells:
        return name
    tail = set_cell_size(name[::-1], cells // 2).rstrip()[::-1]
    return set_cell_size(name, cells - 1 - cell_len(tail)).rstrip() + "…" + tail


def duration(us: float) -> str:
    value, unit = (us / 1e3, "ms") if abs(us) >= 999.5 else (us, "µs")
    decimals = 0 if abs(value) >= 99.95 or not value else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{decimals}f} {unit}"


def percent(part: float, whole: float = 1.0) -> str:
    """Only nothing is 0%, and only all is 100%."""
    share = 100 * part / whole if whole else 0.0
    if 0 < share < 0.5:
        return "<1%"
    return ">99%" if 99.5 <= share < 100 - 1e-9 else f"{share:.0f}%"


def time_change(before_us: float, after_us: float) -> str:
    change = after_us - before_us
    if abs(change) < 0.005:
        return "no change"
    ratio = after_us / max(before_us, 1e-9)
    part = f" ({ratio - 1:+.1%})" if ratio < 3 else f" (×{ratio:,.1f})"  # noqa: RUF001
    return f"{'+' if change > 0 else ''}{duration(change)}{part if abs(ratio - 1) >= 5e-4 else ''}"


def size_change(before: int, after: int) -> str:
    if before == after:
        return "no change"
    return f"{'+' if after > before else ''}{format_bytes(after - before)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def runs(numbers: Iterable[int], most: int = 4) -> str:
    """`0, 1, 2, 5` as `0-2,5`."""
    parts = []
    for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts if len(parts) <= most else [*parts[: most - 2], "…", parts[-1]])


def places(ranks: Iterable[tuple[str, int]], cells: int = 16) -> str:
    """`(device group, rank)` pairs as `gpu:0-3 cpu:1`."""
    groups: dict[str, list[int]] = {}
    for group, rank in ranks:
        groups.setdefault(group, []).append(rank)
    return " ".join(f"{short(group, cells)}:{runs(held)}" for group, held in groups.items())
