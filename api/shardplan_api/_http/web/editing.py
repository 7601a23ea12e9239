"""The changes that the editor makes to a request's text: a remedy, a topology, or opened files.

They run in a worker. Each keeps the comments and the layout of what it does not change.
"""

import contextlib
import re
from typing import Any

from pydantic import BaseModel, ValidationError

from shardplan import InvalidRequestError, Plan, Request
from shardplan._documents.document import ignoring_unknown_fields
from shardplan._documents.fields import problems_under
from shardplan._documents.read import Source, merge, read_source
from shardplan._documents.rewrite import rewritten
from shardplan._documents.yaml_text import YamlText, to_yaml
from shardplan._errors import Remedy
from shardplan._schema import concise, concise_topology, is_fleet, read_part
from shardplan_api._planning.topologies import Named, parse_request, topology_named

_WHOLE = {"model", "topology"}
_PLAN_KEY = "format_version"
_MODEL_KEY = re.compile(r"""\b(?:model|modules)["']?\s*:""")
# A comment in the first column is about the whole request, or is a field that was put aside.
_OUTER_COMMENT = re.compile(r"^#.*\n?", re.MULTILINE)


class _File(BaseModel):
    """A file that the user opened."""

    name: str
    text: str


class _EditorRequest(BaseModel):
    """The editor's text, and one change to make to it."""

    text: str
    remedy: Remedy | None = None
    topology: str | None = None
    #: Whether to replace the name of its topology by the device groups.
    write_out: bool = False
    files: list[_File] = []


def edit(body: bytes, topologies: Named) -> dict[str, Any]:
    """The new `text`. For files, `kept` has the top-level keys that stay from the old one.

    Only the errors of the editor's own text have a `line`.
    """
    try:
        change = _EditorRequest.model_validate_json(body)
    except ValidationError as error:
        raise InvalidRequestError(problems_under("", error)) from None
    if change.remedy:
        return {"text": _with_remedy(change.text, change.remedy, topologies)}
    if change.topology is not None:
        return {"text": _with_topology(change.text, change.topology)}
    if change.write_out:
        return {"text": _written_out(change.text, topologies)}
    if change.files:
        return _with_files(change.text, change.files)
    raise InvalidRequestError.at("", "a remedy, a topology or files are needed")


def topology_name(body: bytes, names: list[str]) -> str | None:
    """The one of `names` that a text gives as its `topology`, if it can be read and gives one."""
    with contextlib.suppress(InvalidRequestError):
        if (name := read_part(body, "request").data.get("topology")) in names:
            return str(name)
    return None


def _with_topology(text: str, topology: str | dict[str, Any]) -> str:
    if _is_blank(text):
        return to_yaml({"model": {"modules": []}, "topology": topology})
    return rewritten(text, {**_read(text).data, "topology": topology})


def _written_out(text: str, topologies: Named) -> str:
    if not isinstance(name := _read(text).data.get("topology"), str):
        return text
    return _with_topology(text, concise_topology(topology_named(name, topologies)))


def _with_files(text: str, files: list[_File]) -> dict[str, Any]:
    """The files, merged as by `shardplan plan`. If they are not whole, the text has the rest."""
    try:
        parts = [_opened(file) for file in files]
        data = merge([source for _, source in parts])
    except InvalidRequestError as error:
        # A file with a slip is opened to be mended, unless that would cost the text its model.
        has_model = _MODEL_KEY.search(files[0].text) and _PLAN_KEY not in files[0].text
        if not files[1:] and (has_model or _is_blank(text)):
            return {"text": files[0].text, "kept": []}
        raise InvalidRequestError.at("", str(error)) from None
    if data.keys() >= _WHOLE or _is_blank(text):
        return {"text": _joined(parts, data), "kept": []}
    kept = {key: value for key, value in _read(text).data.items() if key not in data}
    if "model" in data:
        # The constraints, the batch size and the comments were about another model.
        kept = {key: value for key, value in kept.items() if key == "topology"}
        text = _OUTER_COMMENT.sub("", text)
    if kept:
        rest = rewritten(text, kept)
        parts.append((rest, read_source(rest, "request")))
    return {"text": _joined(parts, data | kept), "kept": list(kept)}


def _opened(file: _File) -> tuple[str, Source]:
    """A file's text and what it reads as. A plan's or a fleet's stands for the plan's request."""
    text = file.text
    if _PLAN_KEY in text:
        source = read_source(text, file.name, Plan.budget)
        plan = source.data["plan"] if is_fleet(source.data) else source.data
        if isinstance(plan, dict) and plan.keys() >= {_PLAN_KEY, "request"}:
            with ignoring_unknown_fields():
                text = to_yaml(concise(Request.parse(plan["request"], source)))
    return text, _read(text, file.name)


def _is_blank(text: str) -> bool:
    return not _OUTER_COMMENT.sub("", text).strip()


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


def _with_remedy(text: str, remedy: Remedy, topologies: Named) -> str:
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
