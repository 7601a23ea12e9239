"""The fields in which two requests differ, which is the cause of what their plans do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from shardplan._documents.document import Value
from shardplan._documents.yaml_text import to_yaml
from shardplan._pictures.words import printable, short
from shardplan._schema import DeviceGroup, Request, concise

_LONGEST_VALUE = 160
# A group keeps None in these fields by default. Each of these properties has what that stands for.
_IN_EFFECT = {"cores": "host_cores", "local_world_size": "ranks_per_host"}


class _Field(NamedTuple):
    """One field of one request."""

    #: As `concise` writes it, or None for a default.
    written: Any
    #: With its defaults filled in.
    value: Any

    def members(self) -> dict[str, Any]:
        """The members that are written. A preset's name is short for a mapping."""
        if isinstance(self.written, str):
            return {"preset": self.written}
        members: dict[str, Any] = _by_name(self.written or {})
        return members

    def spelt(self) -> str:
        if self.value is None:
            return ""
        data = to_jsonable_python(self.value) if self.written is None else self.written
        if isinstance(data, float) and data.is_integer():
            data = int(data)
        return short(to_yaml([data], one_line=True).strip()[1:-1], _LONGEST_VALUE)


def request_changes(before: Request, after: Request) -> list[tuple[str, str, str]]:
    """Each field that either request sets: its place, its old value and its new one.

    A default is given as its value. What a request does not have at all is an empty text.
    """
    changes = list(_differences((), _whole(before), _whole(after)))
    old, new = (request.previous.id[:12] if request.previous else "" for request in (before, after))
    return changes if old == new else [*changes, ("previous", printable(old), printable(new))]


def _whole(request: Request) -> _Field:
    return _Field({**concise(request), "previous": None}, request)


def _differences(
    steps: tuple[str, ...], old: _Field, new: _Field
) -> Iterator[tuple[str, str, str]]:
    if old.written == new.written:
        return
    are_presets = isinstance(old.written, str) and isinstance(new.written, str)
    if not are_presets and all(isinstance(field.value, Value | dict) for field in (old, new)):
        sides = [(field.members(), field.value) for field in (old, new)]
        for key in sides[0][0] | sides[1][0]:
            yield from _differences((*steps, key), *(_member(*side, key) for side in sides))
    elif old.value != new.value:
        yield printable(".".join(filter(None, steps))), old.spelt(), new.spelt()


def _member(written: dict[str, Any], value: Value | dict[str, Any], key: str) -> _Field:
    if isinstance(value, dict):
        return _Field(written.get(key), value.get(key))
    name = _IN_EFFECT.get(key, key) if isinstance(value, DeviceGroup) else key
    return _Field(written.get(key), _by_name(getattr(value, name)))


def _by_name(value: Any) -> Any:
    """Modules, tables and device groups are matched by their names, not by their positions."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], Value | dict):
        fields = (item if isinstance(item, dict) else vars(item) for item in value)
        return {
            each.get("name", each.get("path", "")): item
            for each, item in zip(fields, value, strict=True)
        }
    return value
