"""A sealed document: an answer of ours, with a format version and an id that is its hash."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self, cast

from pydantic import (
    BaseModel,
    Field,
    GetJsonSchemaHandler,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, to_json

from shardplan._documents.document import Document, ignoring_unknown_fields
from shardplan._documents.limits import PLAN_BUDGET, Budget
from shardplan._documents.messages import shown
from shardplan._errors import InvalidRequestError
from shardplan._schema.display import picture_of

#: What every new one has. A plan of format 1 is one without disk shards, so one reader has both.
FORMATS = {"plan": 2, "fleet": 1}
_COMMANDS = {"plan": "shardplan plan", "fleet": "shardplan size"}
_TO_CHANGE = {
    "plan": "To change a placement, give its groups to `evaluate`",
    "fleet": "To change a fleet, change its request and size it again",
}


class Sealed(Document):
    """The base of plans and fleets. One that is read and written again keeps its id, even if a
    later version wrote it with fields that this one does not know."""

    budget: ClassVar[Budget] = PLAN_BUDGET
    kind: ClassVar[str]

    format_version: int = Field(
        default=1, description="Within one, readers ignore fields that they don't know."
    )
    id: str = Field(description="SHA-256 of this JSON without its id, keys sorted and no spaces.")

    # The JSON as it was read, if this version would write other fields and so break the id.
    _stored: bytes | None = PrivateAttr(default=None)

    @classmethod
    def sealed(cls, **fields: Any) -> Self:
        """One of these already valid fields, with its id."""
        draft = cast(Self, cls.model_construct(format_version=FORMATS[cls.kind], id="", **fields))
        return draft.model_copy(update={"id": id_of(draft.model_dump(mode="json"))})

    @model_validator(mode="wrap")
    @classmethod
    def _open(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, Mapping):
            return validate(data)
        _check_id(data, cls.kind)
        with ignoring_unknown_fields():
            value = validate(data)
        value._check_parts()
        stored = _stored_json(data)
        if stored != _stored_json(value) and id_of(value.model_dump(mode="json")) != value.id:
            value._stored = stored
        return value

    def _check_parts(self) -> None:
        """Raises if the fields of one that was read do not agree with each other."""

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        trimmed = info.exclude_none or info.exclude_unset or info.exclude_defaults
        if trimmed or info.include is not None or info.exclude:
            return dump(self)
        # The fields as they are: `dump` would first copy every shard into a dict.
        return dict(self) if self._stored is None else json.loads(self._stored)

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        """The schema of the fields, which `_dump` would otherwise hide."""
        inner: Any = schema
        while inner["type"] != "model":
            inner = inner["schema"]
        found = handler({key: value for key, value in inner.items() if key != "serialization"})
        handler.resolve_ref_schema(found)["additionalProperties"] = True
        return found

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """An unchecked copy, since a changed one would not match its id."""
        copy = BaseModel.model_copy(self, update=update, deep=deep)
        if update:
            copy._stored = None
        return copy

    def _repr_html_(self) -> str:
        """The overview, for a notebook."""
        return str(picture_of(self).html())


def is_fleet(stored: object) -> bool:
    return isinstance(stored, Mapping) and "pools" in stored and "plan" in stored


def check_format(version: object, kind: str = "plan") -> None:
    newest = FORMATS[kind]
    if type(version) is not int or version < 1:
        message = f"must be a number from 1 to {newest}, not {shown(version)}"
        raise InvalidRequestError.at("format_version", message)
    if version > newest:
        raise InvalidRequestError.at(
            "format_version",
            f"this {kind} has format {shown(version)}, which is newer than format {newest} "
            "that this version of shardplan reads: upgrade shardplan",
        )


def id_of(stored: Mapping[str, Any]) -> str:
    """SHA-256 of the JSON without its id, with sorted keys, no spaces, and only ASCII."""
    content = {key: value for key, value in stored.items() if key != "id"}
    with _only_json():
        text = json.dumps(
            content, sort_keys=True, separators=(",", ":"), allow_nan=False, default=_plain
        )
    return hashlib.sha256(text.encode()).hexdigest()


def _check_id(stored: Mapping[str, Any], kind: str) -> None:
    if "id" not in stored and "format_version" not in stored:
        hint = f"; this looks like a request, which `{_COMMANDS[kind]}` makes a {kind} of"
        message = f"not a {kind}: it has no format_version and no id"
        raise InvalidRequestError.at("", message + hint * ("model" in stored))
    if (found := "fleet" if is_fleet(stored) else "plan") != kind:
        raise InvalidRequestError.at("", f"is a {found}, not a {kind}")
    check_format(stored.get("format_version", 1), kind)
    if not isinstance(claimed := stored.get("id"), str) or claimed != id_of(stored):
        raise InvalidRequestError.at(
            "id",
            f"does not match the {kind}'s content: the {kind} was edited, cut short or rewritten. "
            + _TO_CHANGE[kind],
        )


def _stored_json(value: object) -> bytes:
    """A document, or its data, with the keys in their own order."""
    with _only_json():
        return to_json(value, fallback=_plain)


@contextmanager
def _only_json() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError.at("", f"must be JSON data: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {shown(value)}")
