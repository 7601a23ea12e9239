"""Checks of the arguments that several public functions take."""

from torch import nn

from shardplan import InvalidRequestError, ModelError, Plan


def check_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        problem = f"must be a Plan, not a {type(plan).__name__}. Plan.load(path) reads one"
        raise InvalidRequestError.at("plan", problem)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ModelError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
