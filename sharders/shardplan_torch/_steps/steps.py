"""A module's steps together with their state."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import Field

from shardplan_torch._fused.id_map import homes_for
from shardplan_torch._steps.collision import RAW_IDS, HashedRemap, SortedRemap
from shardplan_torch._steps.padding import SkipPadding
from shardplan_torch._steps.processing import OwnProcessors, PositionWeights
from shardplan_torch._steps.step import Features, State, Step

AnyStep = Annotated[
    SortedRemap | HashedRemap | PositionWeights | OwnProcessors | SkipPadding,
    Field(discriminator="kind"),
]


class Steps:
    """Everything in front of one module's lookup. It never changes: new weights bring a new one.

    It takes over `state`, which has the tensors that `needs` lists, on the host.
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


def needs(steps: Iterable[Step]) -> State:
    """The shapes and types of all these steps' state, as tensors on the meta device."""
    return {name: tensor for step in steps for name, tensor in step.needs().items()}


def state_bytes(sizes: Mapping[str, int]) -> int:
    """What steps hold at most, from the bytes of their state by name. MCH adds a map to its own."""
    maps = (16 * homes_for(size // 8) for name, size in sizes.items() if name.endswith(RAW_IDS))
    return sum(sizes.values()) + sum(maps)
