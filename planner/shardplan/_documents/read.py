"""A file or a request's body as plain data, which can say on which line a field was."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardplan._documents.json_text import JsonText
from shardplan._documents.limits import MAX_TABLES, REQUEST_BUDGET, Budget, check_limit
from shardplan._documents.messages import Step, path_of, shown, steps_of
from shardplan._documents.yaml_text import YamlText
from shardplan._errors import InvalidRequestError, Problem

FilePath = str | os.PathLike[str]
YAML_SUFFIXES = (".yaml", ".yml")

_JSON_START = re.compile(r'\s*(?:\[|//|/\*|\{\s*["}/])')


@dataclass(frozen=True)
class Source:
    name: str
    data: Any
    text: JsonText | YamlText
    # The key that `data` has put around the text's own data, if any.
    wrapper: str | None = None

    def under(self, key: str) -> "Source":
        """This source, as if its text stood under `key`."""
        return replace(self, data={key: self.data}, wrapper=key)

    def line(self, steps: Sequence[Step]) -> int | None:
        return self.text.line(steps[1:] if self.wrapper else steps) if steps else None


def read_source(content: bytes | str, name: str, budget: Budget = REQUEST_BUDGET) -> Source:
    """Read a JSON or YAML document. `name` is what errors call it."""
    try:
        check_limit(len(content), budget.bytes, "bytes")
        parsed = _parse(_decode(content), name, budget)
        if parsed.data is None:
            raise InvalidRequestError.at("", "is empty")
    except InvalidRequestError as error:
        raise InvalidRequestError(replace(p, file=name) for p in error.problems) from None
    return Source(name, parsed.data, parsed)


def _decode(content: bytes | str) -> str:
    try:
        raw = content.encode() if isinstance(content, str) else content
        return raw.decode(json.detect_encoding(raw))
    except UnicodeError:
        raise InvalidRequestError.at(
            "", "is not text in UTF-8 or UTF-16: save it as UTF-8"
        ) from None


def _parse(text: str, name: str, budget: Budget) -> JsonText | YamlText:
    # Counting marks is far quicker than parsing, and allocates nothing.
    commas = text.count(",")
    listings = 2 if "format_version" in text else 1  # a plan as `previous` has the tables again
    check_limit(text.count("num_embeddings") // listings, MAX_TABLES, "tables", "model.modules")
    if _JSON_START.match(text):
        _check_values(commas + text.count("[") + text.count("{"), budget)
        try:
            return JsonText(text)
        except InvalidRequestError:
            if not name.lower().endswith(YAML_SUFFIXES):
                raise
    _check_values(commas + max(text.count("\n"), text.count("- ")), budget)
    return YamlText(text, budget.values)


def _check_values(count: int, budget: Budget) -> None:
    if count > budget.values:
        raise InvalidRequestError.at(
            "", f"about {count:,} values are over the limit of {budget.values:,}"
        )


def open_source(path: FilePath, budget: Budget = REQUEST_BUDGET) -> Source:
    name = file_name(path)
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            # A pipe or a device has no size, and may have no end.
            content = b"" if size > budget.bytes else file.read(size or budget.bytes + 1)
    except (OSError, ValueError) as error:
        raise file_error(name, "cannot be read", error) from None
    if size > budget.bytes:
        message = f"{size:,} bytes are over the limit of {budget.bytes:,}"
        raise InvalidRequestError([Problem("", message, name)])
    return read_source(content, name, budget)


def file_name(path: FilePath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequestError.at("", f"a file's path is needed, not {shown(path)}")
    return os.fsdecode(path)


def file_error(name: str, verdict: str, error: Exception) -> InvalidRequestError:
    cause = getattr(error, "strerror", None) or "not a valid path"
    return InvalidRequestError([Problem("", f"{verdict}: {cause}", name or "''")])


def merge(sources: Sequence[Source]) -> dict[str, Any]:
    """The sources' top-level keys together. Two that disagree on a key are an error."""
    owners: dict[str, Source] = {}
    for source in sources:
        if not isinstance(source.data, dict):
            message = f"must be a mapping of fields, not {shown(source.data)}"
            raise InvalidRequestError([Problem("", message, source.name)])
        for key, value in source.data.items():
            owner = owners.setdefault(key, source)
            if owner is not source and owner.data[key] != value:
                message = f"is also given in {owner.name!r}; keep it in one file"
                problem = Problem(path_of([key]), message, source.name, source.line([key]))
                raise InvalidRequestError([problem])
    return {key: owner.data[key] for key, owner in owners.items()}


def located(problems: Iterable[Problem], sources: Sequence[Source]) -> list[Problem]:
    """The problems, each with the file and the line that its path leads to."""
    return [_locate(problem, sources) for problem in problems]


def _locate(problem: Problem, sources: Sequence[Source]) -> Problem:
    steps = steps_of(problem.path)
    for source in sources:
        if steps and isinstance(source.data, dict) and steps[0] in source.data:
            return replace(problem, file=source.name, line=source.line(steps))
    return replace(problem, file=", ".join(source.name for source in sources))
