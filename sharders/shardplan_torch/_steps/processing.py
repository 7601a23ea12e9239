"""Feature processing: the steps that give each id of a bag its weight."""

from copy import deepcopy
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor

from shardplan import BatchError, WeightsError
from shardplan_torch._steps.step import Array, Feature, Features, Run, State, Step, form
from shardplan_torch._transfer import HOST


class PositionWeights(Step):
    """TorchRec's position weights: an id's weight depends on its place in its bag."""

    kind: Literal["positions"] = "positions"
    #: By feature, the name and the length of its weights. A feature that has none gets ones.
    tensors: dict[str, tuple[str, int]]

    def needs(self) -> State:
        return {name: form(length, dtype=torch.float32) for name, length in self.tensors.values()}

    def bind(self, state: State) -> Run:
        own = {feature: state[name].numpy() for feature, (name, _) in self.tensors.items()}
        learned = [own.get(name, np.ones(1, np.float32)) for name in self.features]
        # All features are weighted in one pass, from one array.
        every, sizes = np.concatenate(learned), np.array([len(weights) for weights in learned])
        lasts, limited = sizes.cumsum() - 1, np.array([name in own for name in self.features])

        def run(features: Features, strict: bool) -> None:
            read = [features[name] for name in self.features]
            counts = [len(feature.ids) for feature in read]
            lengths = np.concatenate([feature.lengths for feature in read])
            positions = np.arange(sum(counts)) - (lengths.cumsum() - lengths).repeat(lengths)
            places, ends = positions + (lasts + 1 - sizes).repeat(counts), lasts.repeat(counts)
            if ((places > ends) & limited.repeat(counts)).any():
                _refuse_long_bags(features, own)
            weights, done = every[np.minimum(places, ends)], 0
            for name, (ids, bags, _) in zip(self.features, read, strict=True):
                features[name] = Feature(ids, bags, weights[done : done + len(ids)])
                done += len(ids)

        return run


def _refuse_long_bags(features: Features, weights: dict[str, Array]) -> None:
    for name, feature in features.items():
        if name in weights and (longest := feature.lengths.max(initial=0)) > len(weights[name]):
            raise BatchError(
                f"feature {name!r} has a bag of {longest} ids, but only {len(weights[name])} "
                "position weights"
            )


class OwnProcessors(Step):
    """The step for any other feature processors. A copy of them is called, on the host and in eval
    mode."""

    kind: Literal["processors"] = "processors"
    #: A `FeatureProcessorsCollection`, or a `ModuleDict` of a `FeatureProcessor` by feature.
    processors: nn.Module = Field(exclude=True)

    def needs(self) -> State:
        return {name: form(*t.shape, dtype=t.dtype) for name, t in self._tensors().items()}

    def code(self) -> object:
        return self.processors

    def bind(self, state: State) -> Run:
        # Through the memo, every reference to a tensor is replaced, even one in a plain dict.
        memo: dict[int, Any] = {
            id(old): nn.Parameter(state[name], False)
            if isinstance(old, nn.Parameter)
            else state[name]
            for name, old in self._tensors().items()
        }
        processors = deepcopy(self.processors, memo).eval()
        for name, buffer in processors.named_buffers():
            if buffer.is_meta:
                raise WeightsError(
                    f"buffer {name!r} of a feature processor is on the meta device, and no "
                    "checkpoint has it, since it is not persistent. Make it on the CPU"
                )
        processors.to(HOST)

        @torch.no_grad()
        def run(features: Features, strict: bool) -> None:
            if isinstance(processors, nn.ModuleDict):
                made = {name: processors[name](_jagged(features[name])) for name in self.features}
            else:
                made = processors(_keyed(features)).to_dict()
            features.clear()
            features.update({name: Feature.of(jagged) for name, jagged in made.items()})

        return run

    def _tensors(self) -> State:
        entries = self.processors.state_dict(keep_vars=True).items()
        return {name: value for name, value in entries if isinstance(value, torch.Tensor)}


def _jagged(feature: Feature) -> JaggedTensor:
    ids, lengths, weights = (None if a is None else torch.from_numpy(a.copy()) for a in feature)
    return JaggedTensor(ids, weights, lengths)


def _keyed(features: Features) -> KeyedJaggedTensor:
    ids, lengths, weights = (
        None if parts[0] is None else torch.from_numpy(np.concatenate(parts))
        for parts in zip(*features.values(), strict=True)
    )
    sizes = [len(feature.lengths) for feature in features.values()]
    strides = [[size] for size in sizes] if len(set(sizes)) > 1 else None
    return KeyedJaggedTensor(list(features), ids, weights, lengths, stride_per_key_per_rank=strides)
