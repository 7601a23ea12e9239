"""Reading a file or an HTTP body into plain data that can say on which line a field was."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from shardplan._documents.json_text import JsonText, json_problem
from shardplan._documents.limits import MAX_TABLES, REQUEST_BUDGET, Budget, check_limit
from shardplan._documents.messages import PathStep, path_of, shown, steps_of
from shardplan._documents.yaml_text import YamlText
from shardplan._errors import InvalidRequestError, Problem

FilePath = str | os.PathLike[str]
YAML_SUFFIXES = (".yaml", ".yml")

_JSON_START = re.compile(r'\s*(?:\[|//|/\*|\{\s*["}/])')


@dataclass(frozen=True)
class Source:
    """One parsed file or body: its name for messages, its data, and the text for finding lines."""

    name: str
    data: Any
    text: JsonText | YamlText
    # The key that `under` added around the data. The text does not have it.
    wrapper: str | None = None

    def under(self, key: str) -> "Source":
        """This source, as if its text stood under `key`."""
        return replace(self, data={key: self.data}, wrapper=key)

    def line(self, steps: Sequence[PathStep]) -> int | None:
        return self.text.line(steps[1:] if self.wrapper else steps) if steps else None


def read_source(content: bytes | str, name: str, budget: Budget = REQUEST_BUDGET) -> Source:
    """Read a JSON or YAML document. `name` is what errors call it."""
    with _errors_in(name):
        check_limit(len(content), budget.bytes, "bytes")
        try:
            text = _parse(content.encode() if isinstance(content, str) else content, name, budget)
        except UnicodeError:
            message = "is not text in UTF-8 or UTF-16: save it as UTF-8"
            raise InvalidRequestError.at("", message) from None
        if text.data is None:
            raise InvalidRequestError.at("", "is empty")
    return Source(name, text.data, text)


@contextmanager
def _errors_in(file: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(replace(p, file=file) for p in error.problems) from None


def _parse(content: bytes, name: str, budget: Budget) -> JsonText | YamlText:
    """The content as JSON if it is JSON, and otherwise as YAML. A body or a pipe has no suffix."""
    # Counting punctuation refuses an oversized document before a parser allocates anything.
    commas = content.count(b",")
    listings = 2 if b"format_version" in content else 1  # `previous` may list the tables again
    check_limit(content.count(b"num_embeddings") // listings, MAX_TABLES, "tables", "model.modules")
    _check_values(commas + content.count(b"[") + content.count(b"{"), budget)
    text = content.decode(json.detect_encoding(content), "surrogatepass")  # as `json.loads` does
    try:
        return JsonText(text)
    except json.JSONDecodeError as error:
        if _JSON_START.match(text) and not name.lower().endswith(YAML_SUFFIXES):
            raise InvalidRequestError([json_problem(error)]) from None
    _check_values(commas + max(text.count("\n"), text.count("- ")), budget)
    return YamlText(text, budget.values)


def _check_values(count: int, budget: Budget) -> None:
    if count > budget.values:
        raise InvalidRequestError.at(
            "", f"about {count:,} values are over the limit of {budget.values:,}"
        )


def open_source(path: FilePath, budget: Budget = REQUEST_BUDGET) -> Source:
    return read_source(read_file(path, budget), file_name(path), budget)


def read_file(path: FilePath, budget: Budget = REQUEST_BUDGET) -> bytes:
    name = file_name(path)
    with file_errors(name, "cannot be read"), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe or a device has no size, and may have no end.
        content = b"" if size > budget.bytes else file.read(size or budget.bytes + 1)
    with _errors_in(name):
        check_limit(size, budget.bytes, "bytes")
    return content


def file_name(path: FilePath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequestError.at("", f"a file's path is needed, not {shown(path)}")
    return os.fsdecode(path)


@contextmanager
def file_errors(name: str, verdict: str) -> Iterator[None]:
    """Turn the system's refusal of a file into an `InvalidRequestError` that names it."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a valid path"
        raise InvalidRequestError([Problem("", f"{verdict}: {cause}", name or "''")]) from None


def merge(sources: Sequence[Source]) -> dict[str, Any]:
    """The sources' top-level keys together. Two that disagree on a key are an error."""
    owners: dict[str, Source] = {}
    for source in sources:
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
