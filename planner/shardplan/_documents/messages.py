"""How messages spell things: a user's value, a size, a field's path, and the nearest valid word."""

import difflib
import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping

Step = str | int

_SHOWN_LENGTH = 80
_NEIGHBOURS = 50
_SIMPLE_KEY = re.compile(r"[\w*?:<-]+")
_STEP = re.compile(r'\[(\d+)\]|\[("(?:[^"\\]|\\.)*")\]|([^.\[]+)')


def shown(value: object) -> str:
    """A value for a message: short, and with nothing that a terminal would act on."""
    if isinstance(value, str):
        return repr(_clipped(str(value)))
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int):
        return f"{value:d}" if abs(value) < 10**30 else "a number of over 30 digits"
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, Mapping):
        return "a mapping"
    return "a list" if isinstance(value, list | tuple) else f"a Python {type(value).__name__}"


def _clipped(text: str) -> str:
    return text if len(text) <= _SHOWN_LENGTH else text[:_SHOWN_LENGTH] + "..."


def format_bytes(count: int) -> str:
    """`1536` as `1.50 KiB`."""
    for power, unit in ((50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(count) >= 1 << power:
            return f"{count / (1 << power):.2f} {unit}"
    return f"{count} B"


def path_of(steps: Iterable[Step]) -> str:
    """`("constraints", "a.b", "ranks", 0)` as `constraints["a.b"].ranks[0]`."""
    return "".join(map(_spelt, steps)).removeprefix(".")


def _spelt(step: Step) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    key = _clipped(step)
    if _SIMPLE_KEY.fullmatch(key):
        return f".{key}"
    return f"[{json.dumps(key, ensure_ascii=not key.isprintable())}]"


def steps_of(path: str) -> list[Step]:
    """The reverse of `path_of`."""
    return [
        int(index) if index else json.loads(quoted) if quoted else key
        for index, quoted, key in _STEP.findall(path)
    ]


def joined(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner and inner[0] != "[" else outer + inner


def nearest(word: str, choices: Collection[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    if len(choices) > 4 * _NEIGHBOURS:
        # difflib is too slow for thousands of tables. A slip leaves the start or the end intact.
        backwards = _neighbours(word[::-1], [choice[::-1] for choice in choices])
        choices = _neighbours(word, choices) + [choice[::-1] for choice in backwards]
    folded = {_folded(choice): choice for choice in choices}
    close = difflib.get_close_matches(_folded(word), folded, n=1)
    return folded[close[0]] if close else None


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word[-_SHOWN_LENGTH:]).casefold()


def _neighbours(word: str, choices: Iterable[str]) -> list[str]:
    ordered = sorted(choices)
    middle = bisect_left(ordered, word)
    return ordered[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS]


def did_you_mean(word: str, choices: Collection[str]) -> str:
    """The end of a message about `word`: the nearest choice, or else all of a few."""
    if (close := nearest(word, choices)) is not None:
        return f"; did you mean {shown(close)}?"
    return f"; the choices are {', '.join(map(shown, choices))}" if 0 < len(choices) <= 16 else ""
