"""Which tables a key matches: a table's name or a glob, as in constraints and `data_type`."""

import fnmatch
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from functools import cached_property

from shardplan._documents.limits import MAX_GLOB_TESTS
from shardplan._documents.messages import did_you_mean, shown
from shardplan._errors import InvalidRequestError
from shardplan._schema.model import Model

# The limit counts tests of one short name. These convert other work into such tests.
_TESTS_PER_COMPILED_CHARACTER = 20
_CHARACTERS_SEARCHED_PER_TEST = 250
_CHARACTERS_COMPARED_PER_TEST = 100
# This many names are quicker to test than to narrow down further.
_FEW_NAMES = 64


def is_glob(key: str) -> bool:
    return "*" in key or "?" in key


def specificity(key: str) -> tuple[bool, int]:
    """An exact name beats a glob, and more literal characters beat fewer."""
    return not is_glob(key), len(key) - key.count("*") - key.count("?")


def _starting_with(start: str, ordered: list[str]) -> list[str]:
    stop = bisect_right(ordered, start, key=lambda name: name[: len(start)])
    return ordered[bisect_left(ordered, start) : stop]


class _Names(dict[str, list[int]]):
    """The indices of the tables that go by each name, and quick searches for a glob's literals.

    `fnmatch` decides what matches. On its own it would need 200,000,000 tests at the limits of
    tables and globs, so the searches first narrow down the names.
    """

    @cached_property
    def _sorted(self) -> tuple[list[str], list[str]]:
        return sorted(self), sorted(name[::-1] for name in self)

    @cached_property
    def text(self) -> str:
        return "\0".join(self) + "\0"

    def with_start_or_end(self, start: str, end: str) -> list[str]:
        """The names that have this start, or those that have this end if they are fewer."""
        forwards, backwards = self._sorted
        by_start, by_end = _starting_with(start, forwards), _starting_with(end[::-1], backwards)
        return by_start if len(by_start) <= len(by_end) else [name[::-1] for name in by_end]

    def containing(self, part: str) -> list[str]:
        found, at = [], self.text.find(part)
        while at >= 0:
            start, stop = self.text.rfind("\0", 0, at) + 1, self.text.index("\0", at)
            found.append(self.text[start:stop])
            at = self.text.find(part, stop)
        return found


class Matcher:
    """Matches keys against a model's tables, within the limit on the work that globs may take.

    Only a key with a colon is matched against `module.path:name`, so `*user*` does not take in
    every table of a module called `user_tower`.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tests = 0

    @cached_property
    def _bare(self) -> _Names:
        names = _Names()
        for index, (_, table) in enumerate(self._model.tables()):
            names.setdefault(table.name, []).append(index)
        return names

    @cached_property
    def _qualified(self) -> _Names:
        names = _Names({name: list(found) for name, found in self._bare.items() if ":" in name})
        for index, (module, table) in enumerate(self._model.tables()):
            names.setdefault(f"{module.path}:{table.name}", []).append(index)
        return names

    def tables(self, key: str) -> list[int]:
        """The indices in `model.tables()` of those that `key` matches."""
        names = self._qualified if ":" in key else self._bare
        if not is_glob(key):
            return names.get(key, [])
        start, *middle, end = re.split(r"[*?]", key)
        candidates = names.with_start_or_end(start, end)
        if len(candidates) > _FEW_NAMES and any(middle):
            containing = names.containing(max(middle, key=len))
            self._spend(len(names.text) // _CHARACTERS_SEARCHED_PER_TEST + len(containing))
            candidates = min(candidates, containing, key=len)
        test_cost = 1 + len(names.text) // len(names) * len(key) // _CHARACTERS_COMPARED_PER_TEST
        self._spend(len(key) * _TESTS_PER_COMPILED_CHARACTER + len(candidates) * test_cost)
        # Unlike `fnmatch.filter`, this is case-sensitive everywhere. It never backtracks over `*`.
        matches = re.compile(fnmatch.translate(key.replace("[", "[[]"))).match
        found = {index for name in filter(matches, candidates) for index in names[name]}
        self._spend(len(found))
        return sorted(found)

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
        names = self._qualified if ":" in key else self._bare
        if not is_glob(key) and key not in {module.path for module in self._model.modules}:
            return did_you_mean(key, names)
        if ":" not in key and self.tables(f"{key}:*"):
            return f"; for all tables of a module, write {shown(key + ':*')}"
        if re.search(r"[\[\]{}|^$+\\]|\.\*", key):
            return "; in a glob only * and ? are special"
        return did_you_mean(key, names)


def most_specific(model: Model, values: Mapping[str, object], field: str) -> dict[int, object]:
    """The value of the most specific key that matches each table, by index in `model.tables()`."""
    matcher, chosen = Matcher(model), dict[int, str]()
    for key in sorted(values, key=lambda key: specificity(str(key)), reverse=True):
        indices = matcher.tables(key) if is_glob(str(key)) else [model.find(key)]
        if not indices:
            raise InvalidRequestError.at(field, f"{shown(key)} matches no table{matcher.hint(key)}")
        for index in indices:
            best = chosen.setdefault(index, key)
            if values[best] != values[key] and specificity(best) == specificity(key):
                raise InvalidRequestError.at(
                    field,
                    f"{shown(best)} and {shown(key)} both match table "
                    f"{shown(model.labels()[index])}, are equally specific, and disagree",
                )
    return {index: values[key] for index, key in chosen.items()}
