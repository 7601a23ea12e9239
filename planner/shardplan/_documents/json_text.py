"""Parsing JSON with duplicate keys refused, and finding the line of a field in it."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shardplan._documents.limits import TOO_DEEP, check_nesting
from shardplan._documents.messages import PathStep, path_of, shown
from shardplan._documents.scalars import comma_fault
from shardplan._errors import InvalidRequestError, Problem

_GAP = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class JsonText:
    """A parsed JSON document. Text that is not JSON raises `json.JSONDecodeError`.

    Lines are found only for an error, by skipping over values with `raw_decode`. `yaml.compose`
    takes seconds on a large request, and refuses valid JSON such as an escaped emoji.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        # Where the members of each scanned list or object start, by where it starts itself.
        self._members: dict[int, dict[PathStep, int]] = {}
        self._duplicate: tuple[dict[str, Any], str] | None = None
        try:
            self.data = json.loads(text, object_pairs_hook=self._object)
        except json.JSONDecodeError:
            raise
        except RecursionError:
            raise InvalidRequestError.at("", TOO_DEEP) from None
        except ValueError:
            raise InvalidRequestError.at("", "a number has thousands of digits") from None
        check_nesting(self.data)
        if self._duplicate:
            owner, key = self._duplicate
            steps = [*next(_steps_to(owner, self.data)), key]
            message = f"the key {shown(key)} is given twice"
            raise InvalidRequestError([Problem(path_of(steps), message, line=self.line(steps))])

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            # The last such object is kept: an earlier one may be dropped by an outer duplicate.
            self._duplicate = found, Counter(key for key, _ in pairs).most_common(1)[0][0]
        return found

    def line(self, steps: Sequence[PathStep]) -> int:
        """The line of the deepest of `steps` that the text has."""
        start = self._skip_gap(0)
        for step in steps:
            if start not in self._members:
                self._members[start] = dict(self._scan(start))
            if step not in self._members[start]:
                break
            start = self._members[start][step]
        return self._text.count("\n", 0, start) + 1

    def _scan(self, start: int) -> Iterator[tuple[PathStep, int]]:
        """Where each member of the value at `start` begins."""
        opening = self._text[start]
        if opening not in "[{":
            return
        at, index = self._skip_gap(start + 1), 0
        while self._text[at] not in "]}":
            step: PathStep = index
            if opening == "{":
                step, end = _DECODER.raw_decode(self._text, at)
                at = self._skip_gap(end)
            yield step, at
            at, index = self._skip_gap(_DECODER.raw_decode(self._text, at)[1]), index + 1

    def _skip_gap(self, at: int) -> int:
        gap = _GAP.match(self._text, at)
        return gap.end() if gap else at


def json_problem(error: json.JSONDecodeError) -> Problem:
    """A syntax error, with the likely cause where there is a common one."""
    before, after = error.doc[max(0, error.pos - 40) : error.pos], error.doc[error.pos :][:40]
    head, tail = re.search(r"[0-9.]+,$", before), re.match(r"[0-9][0-9,.]*(?<!,)", after)
    if head and tail:
        cause = comma_fault(head[0] + tail[0])
    elif not after or error.msg.startswith("Unterminated"):
        cause = "the JSON ends too early: it was cut short, or a bracket or quote is left open"
    elif after[0] in "]}" and before.rstrip().endswith(","):
        cause = f"JSON allows no comma before {after[0]!r}"
    elif after[0] in "/#":
        cause = "JSON has no comments; a .yaml file may have them, after '#'"
    else:
        cause = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
    return Problem("", cause, line=error.lineno)


def _steps_to(target: object, node: Any) -> Iterator[list[PathStep]]:
    if node is target:
        yield []
    for step, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, dict | list):
            yield from ([step, *rest] for rest in _steps_to(target, child))
