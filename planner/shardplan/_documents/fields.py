"""Pydantic validators for the spellings of a field, for use in `Annotated[type, validator]`.

Each gives the value in its one canonical spelling, and tells the JSON Schema what it accepts.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from string import digits
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, WrapValidator

from shardplan._documents.limits import MAX_PROBLEMS, check_limit
from shardplan._documents.messages import PathStep, did_you_mean, joined, path_of, shown
from shardplan._documents.scalars import NUMBER_PATTERN, any_case, read_integer, read_real
from shardplan._errors import InvalidRequestError, Problem

Reader = Callable[[Any], Any]

_QuotedNumber = Annotated[str, Field(pattern=NUMBER_PATTERN)]


def problems_under(path: str, error: Exception) -> list[Problem]:
    """The first faults in pydantic's error or in ours, with `path` before each one's own path."""
    if isinstance(error, InvalidRequestError):
        return [Problem(joined(path, inner.path), inner.message) for inner in error.problems]
    if not isinstance(error, ValidationError):
        return [Problem(path, str(error))]
    problems: list[Problem] = []
    for item in error.errors(include_url=False, include_input=False)[:MAX_PROBLEMS]:
        message = "is required" if item["type"] == "missing" else item["msg"]
        cause = item.get("ctx", {}).get("error") or ValueError(message)
        problems += problems_under(joined(path, path_of(item["loc"])), cause)
    return problems[:MAX_PROBLEMS]


def integer(low: int, high: int) -> BeforeValidator:
    accepted = Annotated[int, Field(ge=low, le=high)] | _QuotedNumber
    return BeforeValidator(partial(read_integer, low, high), accepted)


def real(low: float, high: float) -> BeforeValidator:
    accepted = Annotated[float, Field(ge=low, le=high)] | _QuotedNumber
    return BeforeValidator(partial(read_real, low, high), accepted)


def one_of(
    choices: Iterable[str],
    prefix: str = "",
    synonyms: Mapping[str, str] | None = None,
    hints: Mapping[str, str] | None = None,
) -> BeforeValidator:
    """One of `choices`, in any case, or TorchRec's enum member, also spelt `prefix.CHOICE`.

    `synonyms` are read as their choices. `hints` are refused, with the choice that comes closest.
    """
    exact = {str(choice): choice for choice in choices}
    spellings = exact | {other: exact[choice] for other, choice in (synonyms or {}).items()}
    folded = {text.lower().replace("_", ""): choice for text, choice in spellings.items()}
    words = "|".join(any_case(text).replace("_", "[-_ ]?") for text in spellings)
    qualifier = rf"(?:{any_case(prefix)}\.)?" if prefix else ""
    pattern = re.compile(rf"^\s*{qualifier}({words})\s*$")

    def read(value: object) -> str:
        text = value.name if isinstance(value, Enum) else value
        if not isinstance(text, str):
            raise ValueError(f"must be one of {', '.join(exact)}, not {shown(value)}")
        if text in exact:
            return exact[text]
        if match := pattern.match(text):
            return folded[re.sub("[-_ ]", "", match[1].lower())]
        word = text.rpartition(".")[2] or text
        hint = did_you_mean(word, exact, hints)
        stem = word.strip().rstrip(digits).lower()
        if sum(choice.rstrip(digits).lower() == stem for choice in exact) > 1:
            hint = did_you_mean("", exact)  # INT32 is another type, and no slip for INT2
        raise ValueError(f"{shown(text)} is not known{hint}")

    canonical = Annotated[str, Field(json_schema_extra={"enum": list(exact)})]
    return BeforeValidator(read, canonical | Annotated[str, Field(pattern=pattern.pattern)])


def two_numbers(meaning: str) -> BeforeValidator:
    def check(value: object) -> object:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise ValueError(f"must be two numbers, {meaning}")
        return value

    return BeforeValidator(check)


def read_each(items: Iterable[tuple[PathStep, Any]], read: Reader) -> list[Any]:
    """Read the items of a list or a mapping, and stop once there are enough faults to report.

    Pydantic's own loop stops at the first fault or collects them all, and there may be millions.
    """
    values, problems = [], list[Problem]()
    for step, item in items:
        try:
            values.append(read(item))
        except ValueError as error:
            problems += problems_under(path_of([step]), error)
            if len(problems) >= MAX_PROBLEMS:
                break
    if problems:
        raise InvalidRequestError(problems)
    return values


def read_list(value: Any, read: Reader, low: int, high: int, what: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"must be a list of {what}, not {shown(value)}")
    check_limit(len(value), high, what)
    if len(value) < low:
        raise ValueError("must not be empty")
    return tuple(read_each(enumerate(value), read))


def list_of(item: Any, high: int, what: str, low: int = 0) -> WrapValidator:
    """A list of `low` to `high` values of the type `item`. Messages call them `what`."""
    read = TypeAdapter(item).validator.validate_python
    accepted = Annotated[list[item], Field(min_length=low, max_length=high)]
    # Unlike a `PlainValidator`, a wrapper leaves pydantic's quick serializer in place.
    return WrapValidator(lambda value, _: read_list(value, read, low, high, what), accepted)


def one_or_list(item: Any, high: int, what: str, low: int = 1) -> WrapValidator:
    """One value or a list of them. A plain union would report each fault once for each branch."""
    read = TypeAdapter(item).validator.validate_python

    def read_either(value: object, _: object) -> Any:
        if isinstance(value, list | tuple):
            return read_list(value, read, low, high, what)
        try:
            return read(value)
        except ValidationError as error:
            hint = "; a list goes in [brackets]" if isinstance(value, str) and "," in value else ""
            raise ValueError(problems_under("", error)[0].message + hint) from None

    listed = Annotated[list[item], Field(min_length=low, max_length=high)]
    return WrapValidator(read_either, item | listed)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def collapsed(value: Any) -> Any:
    """One item for a list whose items are all the same."""
    return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value
