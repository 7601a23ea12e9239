"""A table or a tensor as a grid of tiles, in proportion to their offsets."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.cells import cell_len
from rich.console import RenderableType
from rich.text import Text

from shardplan._pictures.bars import apportion
from shardplan._pictures.picture import FAINT, and_more, columns, noted
from shardplan._pictures.words import counted, percent, places, runs
from shardplan._schema import format_bytes

_FILLS = ("#2b5f94", "#8f5a12", "#1f6f56", "#6f4794", "#94406a", "#566b20", "#1f6b7a", "#7a5238")
_MOST_ROWS, _MOST_LINES, _MOST_LISTED = 16, 36, 16
# With its border, a tile takes at least so many columns and lines.
_LEAST_WIDTH, _LEAST_HEIGHT = 4, 2


@dataclass(frozen=True)
class GridTile:
    """A part of a table or a tensor on one rank, with what its label says."""

    group: str
    rank: int
    slices: Sequence[tuple[int, int]]
    host: int | None = None
    bytes: int | None = None
    lookups: float | None = None
    on_disk: bool = False

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in self.slices]


class Grid:
    """The drawing of tiles that cut `shape` along whole lines.

    Equal tiles are copies, unless the grid is `partial`, where they add up. Unless it is
    `sized`, `shape` counts tiles and not elements.
    """

    def __init__(
        self,
        shape: Sequence[int],
        tiles: Sequence[GridTile],
        partial: bool = False,
        sized: bool = True,
    ) -> None:
        self.shape, self.tiles, self.partial, self.sized = shape, tiles, partial, sized
        self.held = [tile for tile in tiles if all(tile.sizes)]
        dims = range(len(shape))
        self.cut = [d for d in dims if any(tile.sizes[d] != shape[d] for tile in tiles)]
        # Of more than two dimensions, the first two that are cut are drawn.
        drawn = sorted([*self.cut, *(d for d in dims if d not in self.cut)][:2])
        self.down, self.across = [None, None, *drawn][-2:]

    def draw(self, width: int, everything: bool) -> Iterator[RenderableType]:
        if not self.held:
            yield Text("It has no elements, so there is nothing to draw.", FAINT)
            return
        ys, xs, cells = self.cells((width - 1) // _LEAST_WIDTH)
        widths = _lengths(xs, width - 1, _LEAST_WIDTH)
        labels = [
            [_wrap(self.label(cell), w) for cell, w in zip(row, widths, strict=True)]
            for row in cells
        ]
        heights = _heights(ys, max(len(label) for row in labels for label in row))
        listed: list[list[GridTile]] = []
        for row, row_labels, height in zip(cells, labels, heights, strict=True):
            for x, cell in enumerate(row):
                if not 0 < len(row_labels[x]) <= height:
                    listed.append(cell)
                    row_labels[x] = self._brief(cell, len(listed), widths[x], height)
        yield noted(_boxes(cells, labels, widths, heights), self._note(ys, xs, widths, heights))
        if everything:
            yield self._list([[tile] for tile in self.tiles], len(self.tiles), numbered=False)
        elif listed:
            numbered = any(label[0].startswith("#") for row in labels for label in row)
            yield self._list(listed[:_MOST_LISTED], len(listed), numbered)

    def cells(self, most_across: int) -> tuple[list[int], list[int], list[list[list[GridTile]]]]:
        """The edges down and across, and the tiles in each cell between them, by rows."""
        ys, xs = self._edges(self.down, _MOST_ROWS), self._edges(self.across, most_across)
        cells: list[list[list[GridTile]]] = [[[] for _ in xs[1:]] for _ in ys[1:]]
        for tile in self.held:
            cells[_band(ys, tile, self.down)][_band(xs, tile, self.across)].append(tile)
        return ys, xs, cells

    def _edges(self, dim: int | None, most: int) -> list[int]:
        """Where the bands of tiles start, and the last one stops. Too many are joined in runs."""
        if dim is None:
            return [0, 1]
        starts = sorted({tile.slices[dim][0] for tile in self.held})
        step = 1 if len(starts) <= most else math.ceil(len(starts) / (most // 2))
        return [*starts[::step], self.shape[dim]]

    def label(self, cell: Sequence[GridTile]) -> list[str]:
        hosts = [tile.host for tile in cell if tile.host is not None]
        parts = [_place(cell), *([f"host {runs(hosts)}"] if hosts else [])]
        for dim in self.cut or range(len(self.shape)):
            start = min(tile.slices[dim][0] for tile in cell)
            stop = max(tile.slices[dim][1] for tile in cell)
            span = f"{start:,}-{stop - 1:,}" if stop > start + 1 else f"{start:,}"
            parts.append(f"{self._name(dim)} {span if stop > start else 'none'}")
        parts.append(self._size(cell) + (" on disk" if all(t.on_disk for t in cell) else ""))
        if cell[0].lookups is not None:
            parts.append(f"{percent(sum(tile.lookups or 0 for tile in cell))} of ids")
        return parts

    def _brief(self, cell: Sequence[GridTile], number: int, width: int, height: int) -> list[str]:
        """As much of a label as fits, or its number in the list under the grid."""
        parts = self.label(cell)
        for count in range(len(parts) - 1, 0, -1):
            if 0 < len(lines := _wrap(parts[:count], width)) <= height:
                return lines
        ranks = f":{runs(tile.rank for tile in cell)}"
        if len(ranks) <= width and len({tile.group for tile in self.held}) == 1:
            return [ranks]
        return [f"#{number}" if len(str(number)) < width else "…"]

    def _name(self, dim: int) -> str:
        return ("rows", "cols")[dim] if len(self.shape) == 2 and self.sized else f"dim{dim}"

    def _size(self, cell: Sequence[GridTile]) -> str:
        first = cell[0]
        distinct = len({tuple(tile.slices) for tile in cell})
        if not self.sized:
            one, total = "1 tile", counted(len(cell), "piece")
        elif first.bytes is None:
            total = counted(sum(math.prod(tile.sizes) for tile in cell), "value")
            one = "×".join(map(str, first.sizes)) or "1 value"  # noqa: RUF001
        else:
            one = format_bytes(first.bytes)
            total = format_bytes(sum(tile.bytes or 0 for tile in cell))
        if len(cell) == 1:
            return one
        if self.partial:
            return f"{total} in {len(cell):,} partial pieces"
        return (
            f"{total} in {len(cell):,} tiles" if distinct > 1 else f"{len(cell):,} copies of {one}"
        )

    def _note(self, ys: list[int], xs: list[int], widths: list[int], heights: list[int]) -> str:
        notes = []
        if len(self.shape) > 2:
            notes.append(f"Dimension {self.down} runs down, and {self.across} across.")
        for edges, lengths in ((ys, heights), (xs, widths)):
            total = sum(lengths) + len(lengths)
            spans = zip(pairwise(edges), lengths, strict=True)
            if any((b - a) / edges[-1] * total < (length + 1) / 2 for (a, b), length in spans):
                notes.append("The thinnest tiles are drawn larger than they are.")
        if empty := [tile for tile in self.tiles if not all(tile.sizes)]:
            notes.append(f"Empty tiles: {_place(empty)}.")
        return " ".join(dict.fromkeys(notes))

    def _list(
        self, cells: Sequence[Sequence[GridTile]], count: int, numbered: bool
    ) -> RenderableType:
        rows = [
            [*([f"#{number}"] if numbered else []), *self.label(cell)]
            for number, cell in enumerate(cells, 1)
        ]
        table = columns(["~"] * len(rows[0]), rows)
        return noted(table, and_more(len(cells), count))


def _band(edges: list[int], tile: GridTile, dim: int | None) -> int:
    return 0 if dim is None else bisect_right(edges, tile.slices[dim][0]) - 1


def _place(cell: Sequence[GridTile]) -> str:
    return places((tile.group, tile.rank) for tile in cell)


def _even(edges: list[int]) -> bool:
    sizes = [b - a for a, b in pairwise(edges)]
    return max(sizes) <= 1.05 * min(sizes)


def _lengths(edges: list[int], total: int, least: int) -> list[int]:
    """Each band's length inside its border. Equal bands are drawn equal."""
    sizes = [b - a for a, b in pairwise(edges)]
    if _even(edges):
        return [total // len(sizes) - 1] * len(sizes)
    return [length - 1 for length in apportion(sizes, total, least)]


def _heights(edges: list[int], label_lines: int) -> list[int]:
    bands = len(edges) - 1
    wanted = bands * (max(label_lines, 1) + 1)
    total = max(wanted, min(4 * bands, 12)) if _even(edges) else max(wanted + 8, 18)
    return _lengths(edges, min(total, _MOST_LINES), _LEAST_HEIGHT)


def _wrap(parts: Sequence[str], width: int) -> list[str]:
    """The label's lines, or none if a word is wider than the tile. Parts stay whole if they can."""
    room = width - 2 if width > 12 else width
    lines: list[str] = []
    for part in parts:
        if lines and cell_len(f"{lines[-1]} · {part}") <= room:
            lines[-1] += f" · {part}"
            continue
        first, *words = [part] if cell_len(part) <= room else part.split(" ")
        lines.append(first)
        for word in words:
            if cell_len(f"{lines[-1]} {word}") <= room:
                lines[-1] += f" {word}"
            else:
                lines.append(word)
    return lines if max(map(cell_len, lines)) <= width else []


def _boxes(
    cells: list[list[list[GridTile]]],
    labels: list[list[list[str]]],
    widths: list[int],
    heights: list[int],
) -> Text:
    def rule(left: str, middle: str, right: str) -> Text:
        return Text.assemble((left + middle.join("─" * w for w in widths) + right, FAINT))

    fills: dict[tuple[str, int], str] = {}
    lines: list[Text] = []
    for row, row_labels, height in zip(cells, labels, heights, strict=True):
        lines.append(rule(*"├┼┤") if lines else rule(*"┌┬┐"))
        for y in range(height):
            line = Text.assemble(("│", FAINT))
            for cell, label, width in zip(row, row_labels, widths, strict=True):
                fill = fills.setdefault((cell[0].group, cell[0].rank), _FILLS[len(fills) % 8])
                at = y - (height - len(label)) // 2
                text = label[at] if 0 <= at < len(label) else ""
                spare = width - cell_len(text)
                centred = " " * (spare // 2) + text + " " * (spare - spare // 2)
                line.append(centred, f"#ffffff on {fill}").append("│", FAINT)
            lines.append(line)
    return Text("\n", no_wrap=True).join([*lines, rule(*"└┴┘")])
