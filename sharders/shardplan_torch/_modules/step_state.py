"""Loads the state of a module's steps from the same weights as its rows."""

from collections.abc import Sequence

from shardplan import WeightsError
from shardplan_torch._steps.steps import AnyStep, Steps, needs
from shardplan_torch._weights.source import WeightSource


def load_steps(path: str, steps: Sequence[AnyStep], weights: WeightSource) -> Steps:
    """These steps, ready to run. Nothing is installed: that is one assignment to `module.steps`."""
    state = {}
    for name, needed in needs(steps).items():
        found = weights.read_state(path, name)
        floats = found.is_floating_point() and needed.is_floating_point()
        if found.shape != needed.shape or not (floats or found.dtype == needed.dtype):
            raise WeightsError(
                f"the weights have {name!r} of module {path!r} as {found.dtype} of shape "
                f"{list(found.shape)}, but the model has {needed.dtype} of {list(needed.shape)}"
            )
        state[name] = found.to(needed.dtype).contiguous()
    return Steps(steps, state)
