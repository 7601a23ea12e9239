"""A picture, and its way to a terminal, a pipe or a notebook."""

import html
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from shardplan._schema import ShardingType

# Middle tones, which show on a light background and on a dark one.
PALETTE = ("#3d8bd9", "#d98a1f", "#2fa37f", "#a870d6", "#d9629b", "#7f9f2f", "#2fa3b8", "#b8805a")
COLOURS = dict(zip(ShardingType, PALETTE, strict=False))
ALERT = "bold #e0564a"
FAINT = "dim"

_NARROWEST, _WIDEST = 60, 120
_PLAIN_WIDTH = 80
_ASCII = str.maketrans(
    "▇░·■◀→…×µ│─┌┐└┘├┤┬┴┼▁▂▃▄▅▆█",  # noqa: RUF001
    "#:.#<>~xu|-+++++++++_.-=+*#",
)


@dataclass(frozen=True)
class Picture:
    """A drawing that can be shown at any width, as text or as HTML.

    `draw` gives its sections for a width. They hold `Text`, as rich would read markup in `str`.
    """

    draw: Callable[[int], Iterable[RenderableType]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segments]:
        yield Segments(self._segments(console, options.max_width))

    def __str__(self) -> str:
        return "".join(segment.text for segment in self._segments(_offline(), _PLAIN_WIDTH))

    def display(self) -> None:
        console = Console()
        if console.is_jupyter:
            import_module("IPython.display").display_html(self.html(), raw=True)
            return
        # A pipe gets the same text whatever terminal its command was typed in.
        width = console.width if console.file.isatty() else _PLAIN_WIDTH
        segments = [
            Segment(_encodable(text, console.encoding), style)
            for text, style, _ in self._segments(console, width)
        ]
        console.print(Segments(segments), crop=False)

    def html(self) -> str:
        """A fragment with no script, which takes its text and background colours from the page."""
        spans = []
        for text, style, _ in Segment.simplify(self._segments(_offline(), 100)):
            rules = []
            if style and style.color:
                rules.append(f"color:{style.color.get_truecolor().hex}")
            if style and style.bgcolor:
                rules.append(f"background:{style.bgcolor.get_truecolor().hex}")
            if style and (style.bold or style.dim):
                rules.append("font-weight:bold" if style.bold else "opacity:.65")
            text = html.escape(text)
            spans.append(f'<span style="{";".join(rules)}">{text}</span>' if rules else text)
        font = "13px/1.15 Menlo,Consolas,'DejaVu Sans Mono',monospace"
        return f'<pre style="font:{font};white-space:pre;overflow-x:auto">{"".join(spans)}</pre>'

    def _segments(self, console: Console, width: int) -> Iterator[Segment]:
        width = max(_NARROWEST, min(width, _WIDEST))
        options = console.options.update(width=width, height=None)
        for index, section in enumerate(self.draw(width)):
            if index:
                yield Segment.line()
            for line in console.render_lines(section, options, pad=False):
                while line and not line[-1].text.strip():
                    line.pop()
                if line:
                    line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
                yield from line
                yield Segment.line()


def columns(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A table with no rules. A header that starts with `>` is right-aligned; with `~`, it wraps."""
    named = any(header.lstrip(">~") for header in headers)
    table = Table(box=None, pad_edge=False, header_style=FAINT, show_header=named)
    for header in headers:
        table.add_column(
            Text(header.lstrip(">~")),
            justify="right" if header.startswith(">") else "left",
            no_wrap=not header.startswith("~"),
            overflow="fold" if header.startswith("~") else "ellipsis",
        )
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def captioned(rows: Sequence[Sequence[str]]) -> Table:
    """Each row is a caption, any figures, and a sentence."""
    cells = (
        [Text(caption, FAINT), *(Text(figure, "bold") for figure in figures), Text(sentence)]
        for caption, *figures, sentence in rows
    )
    return columns([*[""] * (len(rows[0]) - 1), "~"], cells)


def titled(title: str, *details: str) -> Text:
    return Text.assemble((title, "bold"), *(f" · {detail}" for detail in details))


def noted(section: RenderableType, note: str) -> RenderableType:
    return Group(section, Text(note, FAINT)) if note else section


def and_more(shown: int, count: int) -> str:
    return f"… and {count - shown:,} more; --all lists them" if count > shown else ""


def type_text(sharding_type: str) -> Text:
    return Text(sharding_type, COLOURS[ShardingType(sharding_type)])


def type_first(cells: Sequence[str]) -> list[Text]:
    """A row that starts with a sharding type."""
    return [type_text(cells[0]), *map(Text, cells[1:])]


def _offline() -> Console:
    return Console(file=io.StringIO(), force_jupyter=False)


def _encodable(text: str, encoding: str) -> str:
    if encoding.startswith("utf"):
        return text
    return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
