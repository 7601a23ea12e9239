"""A choice of data types: each table's, and a plot of bytes against drift."""

from collections.abc import Callable, Iterator, Sequence
from math import log
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text

from shardplan._pictures.picture import ALERT, FAINT, Picture, columns, noted, titled
from shardplan._pictures.words import counted, percent, printable, short
from shardplan._schema import format_bytes

_HEIGHT, _WIDTH = 12, 48
_MARKS = {"": "·", "INT2": "2", "INT4": "4", "INT8": "8", "FP16": "H", "FP32": "F"}
_LEGEND = "■ chosen   · best mixes   2 4 8 H F all in INT2, INT4, INT8, FP16, FP32"


class Row(NamedTuple):
    """One table, with its share of the drift."""

    label: str
    data_type: str
    bytes: int
    share: float


class Point(NamedTuple):
    """One mix of types. It has a `data_type` if all tables have that, as far as they may."""

    bytes: int
    drift: float
    data_type: str


def data_types_picture(
    rows: Sequence[Row], chosen: Point, solve: Callable[[], Sequence[Point]], notes: Sequence[str]
) -> Picture:
    """`solve` gives the plot's points. That is slow, so it waits until the picture is drawn."""

    def draw(_: int) -> Iterator[RenderableType]:
        curve, size = solve(), format_bytes(chosen.bytes)
        yield titled("Data types", counted(len(rows), "table"), size, f"drift {chosen.drift:.3g}")
        yield from (Text(printable(note), ALERT) for note in notes)
        yield columns(
            ["Table", "Type", ">Size", ">Share of drift"],
            (
                [short(x.label, 40), x.data_type, format_bytes(x.bytes), percent(x.share)]
                for x in rows
            ),
        )
        yield noted(_plot(chosen, curve), _LEGEND)
        yield columns(
            ["All in", ">Size", ">Predicted drift"],
            ([x.data_type, format_bytes(x.bytes), f"{x.drift:.3g}"] for x in curve if x.data_type),
        )

    return Picture(draw)


def _plot(chosen: Point, curve: Sequence[Point]) -> Text:
    """Both axes are logarithmic, and no drift at all is drawn on the lowest line."""
    marked = [(x, _MARKS[x.data_type]) for x in curve if x.drift < float("inf")] + [(chosen, "■")]
    sizes = [x.bytes for x, _ in marked]
    drifts = [x.drift for x, _ in marked if 0 < x.drift < float("inf")] or [0.0]
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]
    for point, mark in marked:
        grid[-1 - _place(point.drift, drifts, _HEIGHT)][_place(point.bytes, sizes, _WIDTH)] = mark
    labels = [f"{max(drifts):.2g}", *[""] * (_HEIGHT - 2), f"{min(drifts):.2g}"]
    labels[_HEIGHT // 2] = "drift"
    text = Text()
    for label, line in zip(labels, grid, strict=True):
        text.append(f"{label:>8} │", FAINT).append("".join(line) + "\n")
    least, most = format_bytes(min(sizes)), format_bytes(max(sizes))
    return text.append(f"{'':8} └{'─' * _WIDTH}\n{'':10}{least:<{_WIDTH - len(most)}}{most}", FAINT)


def _place(value: float, values: Sequence[float], cells: int) -> int:
    low, high = min(values), max(values)
    if value <= low or low == high:
        return 0
    return round((cells - 1) * log(min(value, high) / low) / log(high / low))
