"""How messages spell things: a user's value, a size, a field's path, and the nearest valid word."""

import difflib
import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping

PathStep = str | int

_SHOWN_LENGTH = 80
_NEIGHBOURS = 50
# A slip for a word has this difflib ratio to it, or the higher one if its first letter differs.
_ALIKE, _NEARLY_EQUAL = 0.6, 0.8
_WORD, _HUMP = re.compile(r"[^\W\d_]+|\d+"), re.compile("(?<=[a-z])(?=[A-Z])")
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


def path_of(steps: Iterable[PathStep]) -> str:
    """`("constraints", "a.b", "ranks", 0)` as `constraints["a.b"].ranks[0]`."""
    return "".join(map(_spelt, steps)).removeprefix(".")


def _spelt(step: PathStep) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    key = _clipped(step)
    if _SIMPLE_KEY.fullmatch(key):
        return f".{key}"
    return f"[{json.dumps(key, ensure_ascii=not key.isprintable())}]"


def steps_of(path: str) -> list[PathStep]:
    """The reverse of `path_of`."""
    return [
        int(index) if index else json.loads(quoted) if quoted else key
        for index, quoted, key in _STEP.findall(path)
    ]


def joined(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner and inner[0] != "[" else outer + inner


def nearest(word: str, choices: Collection[str]) -> str | None:
    """The choice that `word` is a misspelling of, if there is one.

    Looking alike is not enough: `cpu` is not a slip for `gpu`, nor `min_ids` for `max_ids`.
    """
    if len(choices) > 4 * _NEIGHBOURS:
        # difflib is too slow for thousands of tables. A slip leaves the start or the end intact.
        backwards = _neighbours(word[::-1], [choice[::-1] for choice in choices])
        choices = _neighbours(word, choices) + [choice[::-1] for choice in backwards]
    folded = {_folded(choice): choice for choice in choices}
    close = difflib.get_close_matches(_folded(word), folded, n=_NEIGHBOURS)
    return next((folded[c] for c in close if _misspells(_words(word), _words(folded[c]))), None)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text[-_SHOWN_LENGTH:]).casefold()


def _words(text: str) -> list[str]:
    return _WORD.findall(_folded(_HUMP.sub("_", text)))


def _misspells(written: list[str], meant: list[str]) -> bool:
    """Whether each word that is written is one that is meant, or a slip for one that is missing."""
    missing = [word for word in meant if word not in written]
    return "".join(written) == "".join(meant) or all(
        word in meant or any(_is_slip(word, other) for other in missing) for word in written
    )


def _is_slip(word: str, meant: str) -> bool:
    if meant.isdigit():  # A wrong number, or a letter for a digit.
        return word.isdigit() or len(word) == 1
    likeness = difflib.SequenceMatcher(None, word, meant).ratio()
    if word[0] == meant[0]:
        return likeness >= _ALIKE
    return likeness >= _NEARLY_EQUAL and abs(len(word) - len(meant)) <= 1


def _neighbours(word: str, choices: Iterable[str]) -> list[str]:
    ordered = sorted(choices)
    middle = bisect_left(ordered, word)
    return ordered[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS]


def did_you_mean(
    word: str, choices: Collection[str], hints: Mapping[str, str] | None = None
) -> str:
    """The end of a message about `word`: the nearest choice, or else all of a few.

    `hints` has other words that people write, each with the choice that it stands for.
    """
    hints = hints or {}
    if (close := nearest(word, [*choices, *hints])) is not None:
        close = hints.get(close, close)
        return f"; did you mean {shown(close)}?"
    return f"; the choices are {', '.join(map(shown, choices))}" if 0 < len(choices) <= 16 else ""
