"""The forms that a field may be written in: each is a reader with the JSON Schema of what it takes.

A form goes into `Annotated[type, form]`. Its reader gives a value of that type in its one
canonical spelling, so pydantic never tries the branches of a union, and paths stay clean.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from shardplan._documents.limits import MAX_PROBLEMS, check_limit
from shardplan._documents.messages import Step, did_you_mean, joined, path_of, shown
from shardplan._documents.scalars import NUMBER_PATTERN, any_case, read_integer, read_real
from shardplan._errors import InvalidRequestError, Problem

Reader = Callable[[Any], Any]
NULL = {"type": "null"}


@dataclass(frozen=True, eq=False)
class Form:
    read: Reader
    accepts: JsonSchemaValue
    # Whether the items are models: `accepts` then only adds to the annotated type's own schema.
    nested: bool = False

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        inner, read = handler(source), self.read
        # A wrap validator can leave out pydantic's second pass over a list; the other is quicker.
        if self.nested:
            return core_schema.no_info_wrap_validator_function(lambda v, _: read(v), inner)
        return core_schema.no_info_before_validator_function(read, inner)

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        if handler.mode == "serialization":
            return handler(schema)
        return (handler(schema) if self.nested else {}) | deepcopy(self.accepts)


def any_of(*schemas: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": [one for s in schemas for one in s.get("anyOf", [s])]}


def _numeric(kind: str, low: float, high: float) -> JsonSchemaValue:
    quoted = {"type": "string", "pattern": NUMBER_PATTERN}
    return any_of({"type": kind, "minimum": low, "maximum": high}, quoted)


def integer(low: int, high: int) -> Form:
    def read(value: object) -> int:
        if type(value) is int and low <= value <= high:
            return value
        return read_integer(value, low, high)

    return Form(read, _numeric("integer", low, high))


def real(low: float, high: float) -> Form:
    def read(value: object) -> float:
        if (type(value) is float or type(value) is int) and low <= value <= high:
            return value + 0.0  # also makes -0.0 plain
        return read_real(value, low, high)

    return Form(read, _numeric("number", low, high))


def word(choices: Iterable[str], prefix: str = "", others: Mapping[str, str] | None = None) -> Form:
    """One of `choices`, in any case, or TorchRec's enum member, also spelt `prefix.CHOICE`.

    `others` has further words for a choice.
    """
    exact = {str(choice): choice for choice in choices}
    spellings = exact | {other: exact[choice] for other, choice in (others or {}).items()}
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
        hint = did_you_mean(text.rpartition(".")[2] or text, exact)
        raise ValueError(f"{shown(text)} is not known{hint}")

    spelt = {"type": "string", "pattern": pattern.pattern}
    return Form(read, any_of({"type": "string", "enum": list(exact)}, spelt))


def read_each(items: Iterable[tuple[Step, Any]], read: Reader) -> list[Any]:
    """Read the items of a list or a mapping, and report the first few faults together."""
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


def problems_under(path: str, error: Exception) -> list[Problem]:
    if isinstance(error, InvalidRequestError):
        return [Problem(joined(path, inner.path), inner.message) for inner in error.problems]
    return [Problem(path, str(error))]


def read_list(value: Any, read: Reader, low: int, high: int, what: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"must be a list of {what}, not {shown(value)}")
    check_limit(len(value), high, what)
    if len(value) < low:
        raise ValueError("must not be empty")
    return tuple(read_each(enumerate(value), read))


def each(read: Reader, high: int, what: str, low: int = 0) -> Form:
    """A list of values that have a schema of their own."""
    bounds = {"minItems": low, "maxItems": high}
    return Form(lambda value: read_list(value, read, low, high, what), bounds, nested=True)


def pair(first: Form, second: Form, meaning: str) -> Form:
    def read(value: Any) -> tuple[Any, Any]:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise ValueError(f"must be two numbers, {meaning}")
        return first.read(value[0]), second.read(value[1])

    items = [first.accepts, second.accepts]
    return Form(read, {"type": "array", "prefixItems": items, "minItems": 2, "maxItems": 2})


def list_of(item: Form, high: int, what: str, low: int = 0) -> Form:
    schema = {"type": "array", "items": item.accepts, "minItems": low, "maxItems": high}
    return Form(lambda value: read_list(value, item.read, low, high, what), schema)


def one_or_list(item: Form, high: int, what: str, low: int = 1) -> Form:
    """One item, which stays one, or a list of them."""
    listed = list_of(item, high, what, low)

    def read(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return listed.read(value)
        try:
            return item.read(value)
        except ValueError as error:
            hint = "; a list goes in [brackets]" if isinstance(value, str) and "," in value else ""
            raise ValueError(f"{error}{hint}") from None

    return Form(read, any_of(item.accepts, listed.accepts))


def then(form: Form, settle: Reader) -> Form:
    """`form`, with its value put into the canonical spelling."""
    return Form(lambda value: settle(form.read(value)), form.accepts)


def optional(form: Form) -> Form:
    return Form(lambda v: None if v is None else form.read(v), any_of(form.accepts, NULL))


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def collapsed(value: Any) -> Any:
    """One item for a list whose items are all the same."""
    return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value
