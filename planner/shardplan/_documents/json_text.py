"""JSON, with duplicate keys refused."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shardplan._documents.limits import MAX_NESTING
from shardplan._documents.messages import Step, path_of, shown
from shardplan._documents.scalars import comma_fault
from shardplan._errors import InvalidRequestError, Problem

TOO_DEEP = f"the nesting is over the limit of {MAX_NESTING} levels"

_GAP = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class _Repeating(dict[str, Any]):
    """An object in which `key` came twice."""

    key: str


class JsonText:
    def __init__(self, text: str) -> None:
        self._text = text
        self._members: dict[int, dict[Step, int]] = {}
        self._repeats = False
        try:
            self.data = json.loads(text, object_pairs_hook=self._object)
        except json.JSONDecodeError as error:
            raise InvalidRequestError([_syntax_problem(error)]) from None
        except RecursionError:
            raise InvalidRequestError.at("", TOO_DEEP) from None
        except ValueError:
            raise InvalidRequestError.at("", "a number has thousands of digits") from None
        check_nesting(self.data)
        if self._repeats:
            steps = next(_repeated_keys(self.data))
            message = f"the key {shown(steps[-1])} is given twice"
            raise InvalidRequestError([Problem(path_of(steps), message, line=self.line(steps))])

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            found = _Repeating(found)
            found.key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            self._repeats = True
        return found

    def line(self, steps: Sequence[Step]) -> int:
        """The line of the deepest of `steps` that the text has."""
        start = self._skip_gap(0)
        for step in steps:
            if start not in self._members:
                self._members[start] = dict(self._scan(start))
            if step not in self._members[start]:
                break
            start = self._members[start][step]
        return self._text.count("\n", 0, start) + 1

    def _scan(self, start: int) -> Iterator[tuple[Step, int]]:
        """Where each member of the value at `start` begins."""
        opening = self._text[start]
        if opening not in "[{":
            return
        at, index = self._skip_gap(start + 1), 0
        while self._text[at] not in "]}":
            step: Step = index
            if opening == "{":
                step, end = _DECODER.raw_decode(self._text, at)
                at = self._skip_gap(end)
            yield step, at
            at, index = self._skip_gap(_DECODER.raw_decode(self._text, at)[1]), index + 1

    def _skip_gap(self, at: int) -> int:
        gap = _GAP.match(self._text, at)
        return gap.end() if gap else at


def _syntax_problem(error: json.JSONDecodeError) -> Problem:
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


def _repeated_keys(node: Any) -> Iterator[list[Step]]:
    if isinstance(node, _Repeating):
        yield [node.key]
    for step, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, dict | list):
            yield from ([step, *rest] for rest in _repeated_keys(child))


def check_nesting(data: Any) -> None:
    level, nested = [[data]], {dict, list, _Repeating}
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if type(child) in nested
        ]
    if level:
        raise InvalidRequestError.at("", TOO_DEEP)
