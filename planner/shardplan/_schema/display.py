"""The hook through which a plan or a diff draws itself, without importing what draws it."""

from functools import singledispatch
from typing import Any


@singledispatch
def picture_of(subject: object) -> Any:
    """The subject's `Picture`. `shardplan._pictures` registers a function for each type."""
    raise TypeError(f"there is no picture of a {type(subject).__name__}")
