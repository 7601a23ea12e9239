"""Checks of the arguments that several public functions take."""

from typing import Literal, get_args

from torch import nn

from shardplan import InvalidRequestError, ModelError, Plan

OnBadId = Literal["raise", "zero", "clamp"]


def check_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        problem = f"must be a Plan, not a {type(plan).__name__}. Plan.load(path) reads one"
        raise InvalidRequestError.at("plan", problem)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ModelError(f"the model must be a torch.nn.Module, not {type(model).__name__}")


def check_on_bad_id(on_bad_id: object) -> None:
    if on_bad_id not in get_args(OnBadId):
        problem = f"is 'raise', 'zero' or 'clamp', not {on_bad_id!r}"
        raise InvalidRequestError.at("on_bad_id", problem)
