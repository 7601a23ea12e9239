"""Which tables a constraint's key matches, without trying every key on every table."""

import fnmatch
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from shardplan._documents.limits import MAX_GLOB_TESTS
from shardplan._documents.messages import did_you_mean, shown
from shardplan._errors import InvalidRequestError
from shardplan._schema.model import Model

_WILDCARDS = re.compile(r"[*?]")
# What compiling a character of a glob, and scanning or comparing characters, cost in name tests.
_COMPILE_TESTS = 20
_SCANNED_PER_TEST = 250
_COMPARED_PER_TEST = 100
_FEW = 64


def is_glob(key: str) -> bool:
    return "*" in key or "?" in key


def specificity(key: str) -> tuple[bool, int]:
    """An exact name beats a glob, and more literal characters beat fewer."""
    return not is_glob(key), len(key) - key.count("*") - key.count("?")


class _Names:
    """One way of naming the tables, indexed by start, by end, and as one text to search."""

    def __init__(self, tables: dict[str, list[int]]) -> None:
        self.tables = tables

    @cached_property
    def forwards(self) -> list[str]:
        return sorted(self.tables)

    @cached_property
    def backwards(self) -> list[str]:
        return sorted(self.tables, key=lambda name: name[::-1])

    @cached_property
    def text(self) -> str:
        return "\0".join(self.forwards)

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate(len(name) + 1 for name in self.forwards))

    def starting(self, start: str) -> list[str]:
        def key(name: str) -> str:
            return name[: len(start)]

        names = self.forwards
        return names[bisect_left(names, start, key=key) : bisect_right(names, start, key=key)]

    def ending(self, end: str) -> list[str]:
        def key(name: str) -> str:
            return name[::-1][: len(end)]

        names, last = self.backwards, end[::-1]
        return names[bisect_left(names, last, key=key) : bisect_right(names, last, key=key)]

    def containing(self, part: str) -> list[str]:
        found, at = [], self.text.find(part)
        while at >= 0:
            index = bisect_right(self._ends, at)
            found.append(self.forwards[index])
            at = self.text.find(part, self._ends[index])
        return found


class Matcher:
    """A key with a colon is held against `name` and `module.path:name`, any other against `name`.

    So `*user*` does not take in every table of a module called `user_tower`.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tests = 0

    @cached_property
    def _bare(self) -> _Names:
        tables: dict[str, list[int]] = {}
        for index, (_, table) in enumerate(self._model.tables()):
            tables.setdefault(table.name, []).append(index)
        return _Names(tables)

    @cached_property
    def _all(self) -> _Names:
        tables = {name: list(found) for name, found in self._bare.tables.items() if ":" in name}
        for index, (module, table) in enumerate(self._model.tables()):
            tables.setdefault(f"{module.path}:{table.name}", []).append(index)
        return _Names(tables)

    def tables(self, key: str) -> Sequence[int]:
        """The indices in `model.tables()` of those that `key` matches."""
        names = self._all if ":" in key else self._bare
        if not is_glob(key):
            return names.tables.get(key, ())
        candidates = self._candidates(key, names)
        compared = len(names.text) // len(names.tables) * len(key)
        self._spend(
            len(key) * _COMPILE_TESTS + len(candidates) * (1 + compared // _COMPARED_PER_TEST)
        )
        # `fnmatch` writes a pattern that never backtracks over a `*`.
        matches = re.compile(fnmatch.translate(key.replace("[", "[[]"))).match
        found = {index for name in filter(matches, candidates) for index in names.tables[name]}
        self._spend(len(found))
        return sorted(found)

    def _candidates(self, key: str, names: _Names) -> list[str]:
        start, *middle, end = _WILDCARDS.split(key)
        fewest = min(names.starting(start), names.ending(end), key=len)
        if len(fewest) > _FEW and any(middle):
            inner = names.containing(max(middle, key=len))
            self._spend(len(names.text) // _SCANNED_PER_TEST + len(inner))
            return min(fewest, inner, key=len)
        return fewest

    def _spend(self, tests: int) -> None:
        self._tests += tests
        if self._tests > MAX_GLOB_TESTS:
            raise InvalidRequestError.at(
                "constraints",
                f"matching the globs is over the limit of {MAX_GLOB_TESTS:,} tests of a name: "
                "use fewer globs, or ones with a literal start or end",
            )

    def hint(self, key: str) -> str:
        """The end of a message about a key that matches nothing."""
        names = (self._all if ":" in key else self._bare).tables
        if not is_glob(key) and key not in {module.path for module in self._model.modules}:
            return did_you_mean(key, names)
        if ":" not in key and self.tables(f"{key}:*"):
            return f"; for all tables of a module, write {shown(key + ':*')}"
        if re.search(r"[\[\]{}|^$+\\]|\.\*", key):
            return "; in a glob only * and ? are special"
        return did_you_mean(key, names)
