"""The base classes of requests, plans and their parts: frozen pydantic models."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from shardplan._documents.fields import problems_under
from shardplan._documents.limits import MAX_PROBLEMS, REQUEST_BUDGET, Budget
from shardplan._documents.messages import did_you_mean, nearest, path_of, shown
from shardplan._documents.read import (
    YAML_SUFFIXES,
    FilePath,
    Source,
    file_name,
    located,
    open_source,
    read_source,
)
from shardplan._documents.write import write_atomically
from shardplan._documents.yaml_text import to_yaml
from shardplan._errors import InvalidRequestError, Problem

__all__ = ["Document", "Value", "ignoring_unknown_fields", "read_source"]

_IGNORE_UNKNOWN = ContextVar("ignore_unknown", default=False)
# JSON lets these stand unescaped, but a terminal may act on them.
_CONTROLS = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@contextmanager
def ignoring_unknown_fields() -> Iterator[None]:
    """Drop unknown fields instead of refusing them: a later version may have added to a plan."""
    token = _IGNORE_UNKNOWN.set(True)
    try:
        yield
    finally:
        _IGNORE_UNKNOWN.reset(token)


class Value(BaseModel):
    """A frozen part of a request or a plan. Building a wrong one raises `InvalidRequestError`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        json_schema_serialization_defaults_required=True,
    )
    budget: ClassVar[Budget] = REQUEST_BUDGET

    if not TYPE_CHECKING:  # so that type checkers still see each model's own signature

        def __init__(self, /, **fields):
            try:
                self.__pydantic_validator__.validate_python(fields, self_instance=self)
            except ValidationError as error:
                raise InvalidRequestError(problems_under("", error)) from None

        # Without this mark, pydantic would build every nested value through `__init__`.
        __init__.__pydantic_base_init__ = True

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        try:
            value: Self = cls.__pydantic_validator__.validate_python(obj, **options)
        except ValidationError as error:
            raise InvalidRequestError(problems_under("", error)) from None
        return value

    @classmethod
    def model_validate_strings(cls, obj: Any, **options: Any) -> Self:
        return cls.model_validate(obj, **options)

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        if not isinstance(json_data, str | bytes | bytearray):
            raise InvalidRequestError.at("", f"JSON text is needed, not {shown(json_data)}")
        content = json_data if isinstance(json_data, str) else bytes(json_data)
        return cls.model_validate(read_source(content, "", cls.budget).data, **options)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        if type(data) is not dict:
            if not isinstance(data, Mapping):
                raise ValueError(f"must be a mapping of fields, not {shown(data)}")
            data = dict(data)
        fields = cls.__pydantic_fields__
        if data.keys() <= fields.keys():
            return data
        known = {key: value for key, value in data.items() if key in fields}
        if _IGNORE_UNKNOWN.get():
            return known
        raise InvalidRequestError(cls._misspellings(data, known))

    @classmethod
    def _misspellings(cls, data: dict[Any, Any], known: dict[str, Any]) -> list[Problem]:
        """A problem for each unknown field, then those that would remain with them corrected."""
        fields, problems, guessed = cls.__pydantic_fields__, [], {}
        for key in islice((key for key in data if key not in fields), MAX_PROBLEMS):
            if not isinstance(key, str):
                problems.append(Problem("", f"a field's name must be text, not {shown(key)}"))
                continue
            problems.append(Problem(path_of([key]), "unknown field" + did_you_mean(key, fields)))
            if (meant := nearest(key, fields)) and meant not in known:
                guessed[meant] = data[key]
        try:
            cls.model_validate(known | guessed)
        except InvalidRequestError as error:
            problems += [p for p in error.problems if not p.path.startswith(tuple(guessed))]
        return problems

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy. Unlike pydantic's own, it checks `update`, and works out the defaults anew."""
        copy = super().model_copy(deep=deep)
        if not update:
            return copy
        given = ((name, getattr(copy, name)) for name in copy.model_fields_set)
        parts = {name: value for name, value in given if isinstance(value, Value)}
        rest = copy.model_dump(exclude_unset=True, exclude={*parts, *update})
        return self.model_validate({**rest, **parts, **update})

    def given(self, field: str) -> Any:
        """A field's value, or None if it was left to its default."""
        return getattr(self, field) if field in self.model_fields_set else None

    def with_default(self, field: str, value: object) -> Self:
        """An unchecked copy, with a default that depends on what this value is a part of."""
        copy = super().model_copy()
        copy._default(field, value)
        return copy

    def _default(self, field: str, value: object) -> None:
        """Set a default that depends on other fields. For validators only."""
        self.__dict__[field] = value
        self.model_fields_set.discard(field)

    def _fill(self, field: str, value: object) -> None:
        """Put a field into its canonical form. For validators only."""
        self.__dict__[field] = value


class Document(Value):
    """A value that is loaded from and saved to a JSON or YAML file of its own."""

    @classmethod
    def parse(cls, data: Any, *sources: Source) -> Self:
        """Validate plain data. Errors get their file and line from the data's `sources`."""
        try:
            return cls.model_validate(data)
        except InvalidRequestError as error:
            raise InvalidRequestError(located(error.problems, sources)) from None

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read a JSON or YAML file."""
        source = open_source(path, cls.budget)
        return cls.parse(source.data, source)

    def to_json(self) -> str:
        text = self.model_dump_json(indent=1) + "\n"
        if text.isascii() and "\x7f" not in text:
            return text
        return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)

    def save(self, path: FilePath) -> None:
        """Write YAML if the name ends in `.yaml` or `.yml`, and JSON otherwise, atomically."""
        text = self.to_json()
        if file_name(path).lower().endswith(YAML_SUFFIXES):
            text = to_yaml(json.loads(text))
        write_atomically(path, text.encode())
