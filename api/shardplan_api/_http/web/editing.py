"""The changes that the editor makes to a request's text: a remedy, a topology, or opened files.

They run in a worker. Each keeps the comments and the layout of what it does not change.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from shardplan import InvalidRequestError, Request, Topology
from shardplan._documents.fields import problems_under
from shardplan._documents.read import Source, merge
from shardplan._documents.rewrite import rewritten
from shardplan._documents.yaml_text import YamlText, to_yaml
from shardplan._errors import Remedy
from shardplan._schema import concise, read_part
from shardplan_api._planning.topologies import parse_request

_WHOLE = {"model", "topology"}


class _File(BaseModel):
    """A file that the user opened."""

    name: str
    text: str


class _Change(BaseModel):
    """The editor's text, and one change to make to it."""

    text: str
    remedy: Remedy | None = None
    topology: str | None = None
    files: list[_File] = []


def edit(body: bytes, topologies: Mapping[str, Topology]) -> dict[str, Any]:
    """The new `text`. For files, `kept` has the top-level keys that stay from the old one."""
    try:
        change = _Change.model_validate_json(body)
    except ValidationError as error:
        raise InvalidRequestError(problems_under("", error)) from None
    if change.remedy:
        return {"text": _with_remedy(change.text, change.remedy, topologies)}
    if change.topology is not None:
        return {"text": _with_topology(change.text, change.topology)}
    if change.files:
        return _with_files(change.text, change.files)
    raise InvalidRequestError.at("", "a remedy, a topology or files are needed")


def _with_topology(text: str, name: str) -> str:
    if not text.strip():
        return to_yaml({"model": {"modules": []}, "topology": name})
    return rewritten(text, {**_read(text).data, "topology": name})


def _with_files(text: str, files: list[_File]) -> dict[str, Any]:
    """The files, merged as by `shardplan plan`. If they are not whole, the text has the rest."""
    try:
        parts = [(file.text, _read(file.text, file.name)) for file in files]
    except InvalidRequestError:
        if files[1:]:
            raise
        return {"text": files[0].text, "kept": []}  # to be mended in the editor
    data, kept = merge([source for _, source in parts]), {}
    with contextlib.suppress(InvalidRequestError):
        if not data.keys() >= _WHOLE:
            kept = {key: value for key, value in _read(text).data.items() if key not in data}
        if kept:
            rest = rewritten(text, kept)
            parts.append((rest, _read(rest)))
    return {"text": _joined(parts, data | kept), "kept": list(kept)}


def _joined(parts: list[tuple[str, Source]], data: dict[str, Any]) -> str:
    """One text for `data`: the parts that are YAML as they were written, and then the others."""
    whole = [(text, source) for text, source in parts if not source.wrapper]
    if len(whole) == len(parts) == 1:
        return whole[0][0]
    whole.sort(key=lambda part: "model" not in part[1].data)
    texts = [text.rstrip() + "\n" for text, source in whole if isinstance(source.text, YamlText)]
    with contextlib.suppress(InvalidRequestError):
        return rewritten("".join(texts), data)
    return to_yaml(data)


def _with_remedy(text: str, remedy: Remedy, topologies: Mapping[str, Topology]) -> str:
    """A text that reads as the very request that the remedy was tried on."""
    source = _read(text)

    def filled(data: Any) -> dict[str, Any]:
        return parse_request(data, [source], lambda: topologies).model_dump(mode="json")

    try:
        remedied = remedy.apply(Request.parse(filled(source.data)))
    except (LookupError, TypeError, ValueError):
        raise InvalidRequestError.at("", "the remedy is not one for this request") from None
    wanted, spelling = remedied.model_dump(mode="json"), concise(remedied)
    data = source.data
    with contextlib.suppress(InvalidRequestError):
        # A second pass pins what followed from the first, such as a reserve that is a share.
        for _ in range(2):
            data = _carried(data, filled(data), wanted, spelling)
            if filled(data) == wanted:
                return rewritten(text, data)
    return rewritten(text, spelling)


def _carried(written: Any, old: Any, new: Any, spelling: Any) -> Any:
    """`written`, with `spelling`'s value wherever the filled-in `old` and `new` differ."""
    if old == new:
        return written
    forms = written, old, new, spelling
    if all(isinstance(form, dict) for form in forms):
        result = dict(written)
        for key in (key for key in old | new if old.get(key) != new.get(key)):
            if key in spelling:
                result[key] = _carried(*(form.get(key) for form in forms))
            else:
                result.pop(key, None)
        return result
    if all(isinstance(form, list) for form in forms) and isinstance(spelling[0], dict):
        return [*map(_carried, *forms), *spelling[len(written) :]]
    return spelling


def _read(text: str, name: str = "request") -> Source:
    return read_part(text.encode(), name)
