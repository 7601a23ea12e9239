"""The fields in which two requests differ, which is the cause of what their plans do."""

from collections.abc import Iterator
from typing import Any

from shardplan._documents.yaml_text import to_yaml
from shardplan._pictures.words import printable, short
from shardplan._schema import Request, concise

_LONGEST_VALUE = 160


def request_changes(before: Request, after: Request) -> list[tuple[str, str, str]]:
    """Each field's place, its old value and its new one. One that is left out has an empty text."""
    return list(_differences((), _fields(before), _fields(after)))


def _fields(request: Request) -> dict[str, Any]:
    data = concise(request)
    if request.previous:
        data["previous"] = request.previous.id[:12]
    return {"constraints": {}, **data, "batch_size": request.batch_size}


def _differences(steps: tuple[str, ...], old: Any, new: Any) -> Iterator[tuple[str, str, str]]:
    old, new = _by_name(old), _by_name(new)
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences((*steps, key), old.get(key), new.get(key))
    elif old != new:
        yield printable(".".join(filter(None, steps))), _spelt(old), _spelt(new)


def _by_name(value: Any) -> Any:
    """Modules, tables and device groups are matched by their names, not by their positions."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return {item.get("name", item.get("path", "")): item for item in value}
    return value


def _spelt(value: Any) -> str:
    if value is None:
        return ""
    return short(to_yaml([value], one_line=True).strip()[1:-1], _LONGEST_VALUE)
