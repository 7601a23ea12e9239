"""A module's steps together with their state."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated

from pydantic import Field

from shardplan_torch._fused.id_map import homes_for
from shardplan_torch._steps.collision import (
    BUCKETS,
    IDENTITIES,
    MAPS,
    RAW_IDS,
    SEGMENTS,
    HashedRemap,
    Remap,
    SortedRemap,
)
from shardplan_torch._steps.padding import SkipPadding
from shardplan_torch._steps.processing import OwnProcessors, PositionWeights
from shardplan_torch._steps.step import Array, Features, State, Step

AnyStep = Annotated[
    SortedRemap | HashedRemap | PositionWeights | OwnProcessors | SkipPadding,
    Field(discriminator="kind"),
]


class Steps:
    """Everything in front of one module's lookup. New weights bring a new one.

    It takes over `state`, which has the tensors that `needs` lists and any extras, on the host.
    """

    def __init__(self, steps: Iterable[AnyStep], state: State) -> None:
        self.all = tuple(steps)
        self.state = state
        self.features = [name for step in self.all for name in step.features]
        self._runs = [step.bind(state) for step in self.all]

    def __call__(self, features: Features, strict: bool) -> None:
        """Changes `features` into what the tables are looked up with."""
        for run in self._runs:
            run(features, strict)

    def prepare(
        self, tensors: State, owners: Mapping[str, tuple[Array, Array]]
    ) -> Callable[[], None]:
        """Does the slow part of a change, and gives the rest, which must run between two calls.

        `tensors` replace those of the state. `owners` has rising rows and their raw ids, by map.
        """
        state = {name: tensors.get(name, old).to(old.dtype) for name, old in self.state.items()}
        runs = list(self._runs)
        for index, step in enumerate(self.all):
            if isinstance(step, Remap) and step.map_name in owners:
                runs[index] = step.rebind(runs[index], state, *owners[step.map_name])
            elif tensors.keys() & step.needs().keys():
                runs[index] = step.bind(state)

        def commit() -> None:
            for name, (rows, ids) in owners.items():
                state[name].numpy().reshape(-1)[rows] = ids
            self.state, self._runs = state, runs

        return commit


def needs(steps: Iterable[Step]) -> State:
    """The shapes and types of all these steps' state, as tensors on the meta device."""
    return {name: tensor for step in steps for name, tensor in step.needs().items()}


def planned_steps(table: str, state: Collection[str]) -> list[str]:
    """A table's `steps` in a request, from the names of its module's state."""
    kinds = {"mch": RAW_IDS, "mpzch": IDENTITIES}
    if any(name.endswith(MAPS) for name in state):
        return [kind for kind, name in kinds.items() if f"{table}.{name}" in state]
    return ["processor"] if state else []


def state_bytes(sizes: Mapping[str, int]) -> int:
    """What steps hold at most, from the bytes of their state by name. MCH adds a map to its own."""
    maps = (16 * homes_for(size // 8) for name, size in sizes.items() if name.endswith(RAW_IDS))
    return sum(x for name, x in sizes.items() if not name.endswith((SEGMENTS, BUCKETS))) + sum(maps)
