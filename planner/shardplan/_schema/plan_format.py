"""The plan file's version and its id."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from shardplan._documents.messages import shown
from shardplan._errors import InvalidRequestError

#: Every new plan has this format. Format 1 is the same without disk shards, so one reader has both.
FORMAT_VERSION = 2


def check_format(version: object) -> None:
    if type(version) is not int or version < 1:
        message = f"must be a number from 1 to {FORMAT_VERSION}, not {shown(version)}"
        raise InvalidRequestError.at("format_version", message)
    if version > FORMAT_VERSION:
        raise InvalidRequestError.at(
            "format_version",
            f"this plan has format {shown(version)}, which is newer than format {FORMAT_VERSION} "
            "that this version of shardplan reads: upgrade shardplan",
        )


def plan_id(stored: Mapping[str, Any]) -> str:
    """SHA-256 of the JSON without its id, with sorted keys, no spaces, and only ASCII."""
    content = {key: value for key, value in stored.items() if key != "id"}
    with _only_json():
        text = json.dumps(
            content, sort_keys=True, separators=(",", ":"), allow_nan=False, default=_plain
        )
    return hashlib.sha256(text.encode()).hexdigest()


def stored_json(plan: object) -> bytes:
    """A plan, or its data, with the keys in their own order."""
    with _only_json():
        return to_json(plan, fallback=_plain)


@contextmanager
def _only_json() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError.at("", f"a plan must be JSON data: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {shown(value)}")
