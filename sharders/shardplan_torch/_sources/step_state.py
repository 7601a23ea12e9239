"""Loads the state of a module's steps from the same weights as its rows."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import nn

from shardplan import WeightsError
from shardplan_torch._sources.source import StateTensor, WeightSource
from shardplan_torch._steps.collision import rows_name
from shardplan_torch._steps.known_ids import FREE
from shardplan_torch._steps.step import Array, State
from shardplan_torch._steps.steps import AnyStep, Steps, needs
from shardplan_torch._torchrec.steps import steps_of

_IDS_AT_ONCE = 1 << 16


def load_steps(path: str, steps: Sequence[AnyStep], weights: WeightSource) -> Steps:
    """Loads the state of these steps, and gives them ready to run. Nothing is installed: that is
    one assignment to `module.steps`."""
    found = find_state(path, steps, weights)
    state = {name: found[name].whole().to(t.dtype) for name, t in needs(steps).items()}
    return Steps(steps, state | {k: x for step in steps for k, x in _extras(step, found).items()})


def steps_from(weights: WeightSource, modules: Mapping[str, nn.Module]) -> dict[str, Steps]:
    """The steps of a model's modules, by path, with the state that these weights have."""
    return {path: load_steps(path, steps_of(path, m), weights) for path, m in modules.items()}


def find_state(
    path: str, steps: Sequence[AnyStep], weights: WeightSource
) -> dict[str, StateTensor]:
    """A module's state, or an error if it is not what these steps need. It reads only extras."""
    needed = needs(steps)
    if (state := weights.step_state(path)) and not needed:
        raise WeightsError(
            f"the weights of module {path!r} were trained behind managed collision or feature "
            f"processors, and have {min(state)!r}. The model's module has none, and would read "
            "other rows or weigh them otherwise. Build it as the trainer did"
        )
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
    for step in steps:
        if fault := step.fault(_extras(step, state)):
            raise WeightsError(f"the weights of module {path!r} {fault}")
    return state


def owners_in(
    state: Mapping[str, StateTensor], name: str, rows: range | None = None, is_apart: bool = False
) -> Array:
    """An id map as it is published: the owner of each of these rows, or of all, as 8 bytes.
    `is_apart` says that MCH lists these rows by themselves, as a trainer's rank does."""
    tensor, listed = state[name], rows_name(name)
    rows = rows or range(tensor.shape[0])
    owners = np.full(len(rows), FREE)
    places = range(tensor.shape[0]) if listed and not is_apart else rows
    for start in places[::_IDS_AT_ONCE]:
        stop = min(start + _IDS_AT_ONCE, places.stop)
        at = _integers(state[listed], start, stop) if listed else np.arange(start, stop)
        is_asked = (at >= rows.start) & (at < rows.stop)
        owners[at[is_asked] - rows.start] = _integers(tensor, start, stop)[is_asked]
    return owners.view(np.uint8).reshape(-1, 8)


def _integers(tensor: StateTensor, start: int, stop: int) -> Array:
    return tensor.read(start, stop).cpu().flatten().contiguous().numpy().view(np.int64)


def _extras(step: AnyStep, state: Mapping[str, StateTensor]) -> State:
    return {name: state[name].whole() for name in step.extras() if name in state}
