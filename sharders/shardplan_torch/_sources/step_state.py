"""Loads the state of a module's steps from the same weights as its rows."""

from collections.abc import Mapping, Sequence

from torch import nn

from shardplan import WeightsError
from shardplan_torch._sources.source import StateTensor, WeightSource
from shardplan_torch._steps.steps import AnyStep, Steps, needs
from shardplan_torch._torchrec.steps import steps_of


def load_steps(path: str, steps: Sequence[AnyStep], weights: WeightSource) -> Steps:
    """These steps, ready to run. Nothing is installed: that is one assignment to `module.steps`."""
    found = find_state(path, steps, weights)
    return Steps(steps, {name: found[name].whole().to(t.dtype) for name, t in needs(steps).items()})


def steps_from(weights: WeightSource, modules: Mapping[str, nn.Module]) -> dict[str, Steps]:
    """The steps of a model's modules, by path, with the state that these weights have."""
    return {path: load_steps(path, steps_of(path, m), weights) for path, m in modules.items()}


def find_state(
    path: str, steps: Sequence[AnyStep], weights: WeightSource
) -> dict[str, StateTensor]:
    """A module's state, or an error if it is not what these steps need. Reads no values."""
    needed = needs(steps)
    state = weights.step_state(path) if needed else {}
    for name, form in needed.items():
        if (found := state.get(name)) is None:
            raise WeightsError(
                f"the weights have the tables of module {path!r}, but not {name!r}, which it needs "
                f"in front of them. Of such state they have {sorted(state)[:6] or 'none'}. Use a "
                "checkpoint of this very model"
            )
        floats = found.dtype.is_floating_point and form.is_floating_point()
        if found.shape != form.shape or not (floats or found.dtype == form.dtype):
            raise WeightsError(
                f"the weights have {name!r} of module {path!r} as {found.dtype} of shape "
                f"{list(found.shape)}, but the model has {form.dtype} of {list(form.shape)}"
            )
    return state
