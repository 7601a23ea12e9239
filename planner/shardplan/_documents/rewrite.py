"""Changing the data of a JSON or YAML text in place, so that its comments and layout stay.

ruamel.yaml keeps comments too, but it indents the whole text anew, and reads the name `007` as 7.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from shardplan._documents.json_text import JsonText
from shardplan._documents.read import read_source
from shardplan._documents.yaml_text import nodes_of, to_yaml
from shardplan._errors import InvalidRequestError


def rewritten(text: str, data: dict[str, Any]) -> str:
    """A text that reads as `data`, and differs from `text` only where their data differ.

    Where that cannot be done, as when one use of a YAML alias changes, all is written anew.
    """
    source = read_source(text, "")
    is_json = isinstance(source.text, JsonText)
    with contextlib.suppress(yaml.YAMLError, InvalidRequestError):
        if _same_shape(root := nodes_of(text), source.data, data):
            result = _applied(text, _Editor(text, is_json).edits(root, source.data, data))
            if read_source(result, "").data == data:
                return result
    return json.dumps(data, indent=1, ensure_ascii=False) + "\n" if is_json else to_yaml(data)


class _Edit(NamedTuple):
    """What replaces the characters from `start` up to `end`."""

    start: int
    end: int
    text: str


def _applied(text: str, edits: Iterator[_Edit]) -> str:
    pieces, done = [], 0
    for edit in edits:
        pieces += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join([*pieces, text[done:]])


class _Editor:
    """The finder of one text's edits. JSON is YAML in flow style, so both have YAML's nodes."""

    def __init__(self, text: str, is_json: bool) -> None:
        self._text, self._is_json = text, is_json

    def edits(self, node: Any, old: Any, new: Any) -> Iterator[_Edit]:
        """The edits inside a list or a mapping, in the order of the text."""
        if _same_shape(node, old, new):
            yield from (self._mapping if isinstance(new, dict) else self._list)(node, old, new)
        else:
            yield _Edit(node.start_mark.index, _end(node), self._one_line(new))

    def _list(self, node: Any, old: list[Any], new: list[Any]) -> Iterator[_Edit]:
        for item, before, after in zip(node.value, old, new, strict=False):
            if before != after:
                yield from self.edits(item, before, after)
        for added in new[len(old) :]:
            dash = "" if node.flow_style else "- "
            yield self._append(node, node.value[-1], dash + self._one_line(added))

    def _mapping(self, node: Any, old: dict[str, Any], new: dict[str, Any]) -> Iterator[_Edit]:
        kept = None
        for at, (key, value) in enumerate(node.value):
            name, start = key.value, key.start_mark.index
            if name in old and name not in new:
                if kept is None:
                    yield _Edit(start, node.value[at + 1][0].start_mark.index, "")
                else:
                    yield _Edit(self._after(node, kept), self._after(node, value), "")
                continue
            kept = value
            if old.get(name) == new.get(name):
                continue
            if _same_shape(value, old[name], new[name]):
                yield from self.edits(value, old[name], new[name])
            else:
                yield _Edit(start, _end(value), self._entry(node, name, new[name]))
        for name in (name for name in new if name not in old):
            yield self._append(node, node.value[-1][1], self._entry(node, name, new[name]))

    def _append(self, parent: Any, last: Any, member: str) -> _Edit:
        at = self._after(parent, last)
        return _Edit(at, at, (", " if parent.flow_style else _new_line(parent)) + member)

    def _after(self, parent: Any, member: Any) -> int:
        """Where a member ends. One with a line of its own includes its comment."""
        end = _end(member)
        return end if parent.flow_style else (self._text + "\n").index("\n", end)

    def _entry(self, parent: Any, name: str, value: Any) -> str:
        if parent.flow_style or not isinstance(value, dict | list):
            return self._one_line({name: value})[1:-1]
        return to_yaml({name: value}).rstrip("\n").replace("\n", _new_line(parent))

    def _one_line(self, value: Any) -> str:
        if self._is_json:
            return json.dumps(value, ensure_ascii=False)
        return to_yaml([value], one_line=True).strip()[1:-1]


def _same_shape(node: Any, old: Any, new: Any) -> bool:
    """Whether `new` is `old` with some members changed, and not something else altogether."""
    if isinstance(node, yaml.MappingNode) and isinstance(new, dict):
        return any(key.value in old and key.value in new for key, _ in node.value)
    return isinstance(old, list) and isinstance(new, list) and 0 < len(old) <= len(new)


def _end(node: Any) -> int:
    """Where a value's text ends. A block's own mark lies beyond the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _new_line(parent: Any) -> str:
    return "\n" + " " * int(parent.start_mark.column)
