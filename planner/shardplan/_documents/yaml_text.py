"""Reading and writing YAML, without YAML 1.1's guesses: `no` is not false, `010` is not eight.

A bare word becomes a number only if it is spelt as JSON would spell that number. Everything else
stays text, and the field that receives it decides what it means.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import yaml

from shardplan._documents.limits import MAX_NESTING, TOO_DEEP, check_nesting
from shardplan._documents.messages import PathStep, path_of, shown
from shardplan._errors import InvalidRequestError, Problem

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_Dumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

# Under these keys even `7` and `true` are names.
_NAME_KEYS = frozenset(
    {"name", "path", "feature_names", "device_group", "colocate", "module", "table", "id", "preset"}
)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_FLAGS = {"true": True, "false": False}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(\.[0-9]+)?(e[-+][0-9]+)?\Z")
_BEFORE_COMMA = re.compile(r"[0-9][0-9_.,]{0,100}\Z")
_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = frozenset({"!", _TAG + "str"})
_KNOWN_TAGS = _TEXT_TAGS | {_TAG + t for t in ("int", "float", "bool", "null", "seq", "map")}
_QUOTE_HINT = "; a glob or name that starts with * needs quotes"
# What to advise when one of these stands near a syntax error.
_SYNTAX_HINTS = {
    "```": "remove the Markdown fence (```)",
    "\t": "indent with spaces, not tabs",
    "\xa0": "this line or the one before has a no-break space, where YAML needs a plain one",
    "// ": "a comment starts with '#', and only YAML has them",
}


def _scalar(event: Any, is_name: bool) -> Any:
    text: str = event.value
    if event.tag in _TEXT_TAGS or (event.style and event.tag is None):
        return text
    if text in _NULLS:
        return None
    if is_name:
        return text
    if number := _NUMBER.match(text):
        if number.lastindex is None:
            return int(text)
        return float(text) if repr(float(text)) == text else text
    return _FLAGS.get(text, text)


class YamlText:
    """A parsed YAML document, with the line of each of its values.

    The values are built from libyaml's events, so that limits are checked as the text is read.
    `yaml.load` with a `CSafeLoader` first composes a tree of nodes: on large requests it takes two
    to five times as long, and four times the memory.
    """

    def __init__(self, text: str, max_values: int) -> None:
        self._max_values = max_values
        self._values = 0
        self._steps: list[PathStep] = []
        # By anchor: its list or mapping (or its scalar's event), and how many values that holds.
        self._anchors: dict[str, tuple[Any, int]] = {}
        # By the `id` of a list or a mapping: the line of each member, from 0.
        self._lines: dict[int, Any] = {}
        self._events: Iterator[Any] = yaml.parse(text, _Loader)
        try:
            self.data = self._document()
        except yaml.YAMLError as error:
            raise InvalidRequestError([_syntax_problem(error, text)]) from None
        if self._anchors:
            check_nesting(self.data)

    def line(self, steps: Sequence[PathStep]) -> int | None:
        """The line of the deepest of `steps` that the text has."""
        node, line = self.data, None
        for step in steps:
            try:
                node, line = node[step], self._lines[id(node)][step] + 1
            except (LookupError, TypeError):
                break
        return line

    def _document(self) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                if data is not None and getattr(event, "value", None) != "":
                    self._fail(event, "a second YAML document starts here; a file holds only one")
                value = self._node(event, False)
                data = data if value is None else value
        return data

    def _fail(self, event: Any, message: str, *steps: PathStep) -> NoReturn:
        path = path_of([*self._steps, *steps])
        raise InvalidRequestError([Problem(path, message, line=event.start_mark.line + 1)])

    def _node(self, event: Any, is_name: bool) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent:
            value = self._aliased(event)
            return _scalar(value, is_name) if isinstance(value, yaml.ScalarEvent) else value
        if event.tag is not None and event.tag not in _KNOWN_TAGS:
            self._fail(event, f"the YAML tag {shown(event.tag)} is not supported")
        before = self._values
        self._values += 1
        if kind is yaml.ScalarEvent:
            value, anchored = _scalar(event, is_name), event
        else:
            if len(self._steps) >= MAX_NESTING:
                self._steps.clear()
                self._fail(event, TOO_DEEP)
            is_list = kind is yaml.SequenceStartEvent
            value = anchored = self._list(is_name) if is_list else self._mapping(event.flow_style)
        if event.anchor is not None:
            self._anchors[event.anchor] = anchored, self._values - before
        if self._values > self._max_values:
            self._fail(event, f"the values are over the limit of {self._max_values:,}")
        return value

    def _aliased(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            alias = shown("*" + event.anchor)
            self._fail(event, f"the alias {alias} has no finished anchor before it{_QUOTE_HINT}")
        value, size = self._anchors[event.anchor]
        self._values += size
        if self._values > self._max_values:
            self._fail(
                event, f"YAML aliases expand to over the limit of {self._max_values:,} values"
            )
        return value

    def _list(self, is_name: bool) -> list[Any]:
        items: list[Any] = []
        lines = self._lines[id(items)] = []
        for event in self._events:
            if type(event) is yaml.SequenceEndEvent:
                break
            lines.append(event.start_mark.line)
            self._steps.append(len(items))
            items.append(self._node(event, is_name))
            self._steps.pop()
        return items

    def _mapping(self, in_braces: bool) -> dict[str, Any]:
        found: dict[str, Any] = {}
        lines: dict[str, int] = {}
        merge = None
        for event in self._events:
            if type(event) is yaml.MappingEndEvent:
                break
            key = self._key(event)
            self._steps.append(key)
            value = self._node(next(self._events), key in _NAME_KEYS)
            self._steps.pop()
            if value is None and in_braces and key[:1].isdigit() and _ends_in_digits(found):
                # Between braces, YAML reads `rows: 1,000` as `rows: 1` and a key `000`. Joined
                # again, it is refused by its field, along with the document's other faults.
                found[next(reversed(found))] = f"{next(reversed(found.values()))},{key}"
                continue
            if key in lines:
                first = lines[key] + 1
                self._fail(
                    event, f"the key {shown(key)} is given twice, first on line {first}", key
                )
            found[key], lines[key] = value, event.start_mark.line
            if key == "<<" and not getattr(event, "style", None):
                merge = event
        if merge is not None:
            self._merge(merge, found, lines)
        self._lines[id(found)] = lines
        return found

    def _key(self, event: Any) -> str:
        if type(event) is not yaml.ScalarEvent or event.anchor is not None:
            key = self._node(event, True)
            if not isinstance(key, str):
                self._fail(event, f"a key must be text, not {shown(key)}")
            return key
        text: str = event.value
        return text

    def _merge(self, event: Any, found: dict[str, Any], lines: dict[str, int]) -> None:
        merged = found.pop("<<")
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                self._fail(event, f"'<<' merges mappings, not {shown(source)}")
            for key, value in source.items():
                if key not in found:
                    found[key], lines[key] = value, self._lines[id(source)][key]


def _ends_in_digits(mapping: dict[str, Any]) -> bool:
    """Whether the last value could be the part of a number in front of a comma."""
    key, value = next(reversed(mapping.items()), ("", None))
    is_scalar = isinstance(value, int | float | str)
    return is_scalar and key not in _NAME_KEYS and bool(_BEFORE_COMMA.match(str(value)))


def _syntax_problem(error: yaml.YAMLError, text: str) -> Problem:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return Problem("", "not a JSON or YAML file: it has control characters")
    mark, opened = error.problem_mark, error.context_mark
    if "nesting depth" in (error.problem or ""):  # libyaml's own limit, met while it looks ahead
        return Problem("", TOO_DEEP, line=mark.line + 1)
    message = f"not valid YAML at column {mark.column + 1}: {error.problem}"
    if opened is not None and opened.line != mark.line:
        message += f" ({error.context} from line {opened.line + 1})"
    if "alias" in (error.context or ""):
        return Problem("", message + _QUOTE_HINT, line=mark.line + 1)
    # What goes wrong on one line is often only noticed on the next.
    near = "\n".join(text.split("\n", mark.line + 1)[max(0, mark.line - 1) : mark.line + 1])
    hint = next((f"; {hint}" for sign, hint in _SYNTAX_HINTS.items() if sign in near), "")
    return Problem("", message + hint, line=mark.line + 1)


class _Writer(_Dumper):  # type: ignore[misc]
    """A YAML dumper that spells floats as JSON does, and quotes text that would read as one."""

    def ignore_aliases(self, data: object) -> bool:
        return True


_Writer.add_implicit_resolver(_TAG + "float", re.compile(r"-?[0-9.]+e[-+][0-9]+\Z"), "-0123456789")
_Writer.add_representer(float, lambda w, number: w.represent_scalar(_TAG + "float", repr(number)))


def nodes_of(text: str) -> Any:
    """The tree of a text's nodes, each with its place in the text."""
    return yaml.compose(text, _Loader)


def to_yaml(data: Any, *, one_line: bool = False) -> str:
    text: str = yaml.dump(
        data,
        Dumper=_Writer,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=one_line or None,
        width=2**30 if one_line else 100,
    )
    return text
