"""Checks of the arguments that several public functions take."""

import operator
from contextlib import suppress
from typing import Any, Literal, get_args

from torch import nn

from shardplan import InvalidRequestError, ModelError, Plan
from shardplan._documents.messages import shown

OnBadId = Literal["raise", "zero", "clamp"]


def check_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        problem = f"must be a Plan, not a {type(plan).__name__}. Plan.load(path) reads one"
        raise InvalidRequestError.at("plan", problem)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ModelError(f"the model must be a torch.nn.Module, not {type(model).__name__}")


def checked_number(value: Any, name: str) -> int | None:
    """A step or a version, which may be left out."""
    if value is None:
        return None
    with suppress(TypeError):
        if not isinstance(value, bool) and 0 <= (number := operator.index(value)) < 2**63:
            return number
    raise InvalidRequestError.at(name, f"is a whole number from 0 on, not {shown(value)}")


def check_on_bad_id(on_bad_id: object) -> None:
    if on_bad_id not in get_args(OnBadId):
        problem = f"is 'raise', 'zero' or 'clamp', not {on_bad_id!r}"
        raise InvalidRequestError.at("on_bad_id", problem)
