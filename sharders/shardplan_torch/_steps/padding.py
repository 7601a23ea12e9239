"""The step of an `nn.EmbeddingBag` that has a `padding_idx`."""

from typing import Literal

from shardplan_torch._steps.step import Features, Run, State, Step


class SkipPadding(Step):
    """Leaves one id out of its bags, and so out of the length that a mean divides by."""

    kind: Literal["padding"] = "padding"
    row: int

    def bind(self, state: State) -> Run:
        def run(features: Features, strict: bool) -> None:
            for name in self.features:
                features[name] = features[name].only(features[name].ids != self.row)

        return run
