"""From a `weights` argument to the source that reads it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from shardplan._schema import Module
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._sources.training.formats import is_training_checkpoint, open_state
from shardplan_torch._sources.training.source import TrainingWeights
from shardplan_torch._store.checkpoint import Checkpoint

#: The path of our checkpoint or of a trainer's, or a state dict.
Weights = str | os.PathLike[str] | Mapping[str, Any]


def open_weights(weights: Weights | WeightSource, modules: Iterable[Module] = ()) -> WeightSource:
    """`modules` are all that will be read. Together they tell a training checkpoint's prefix."""
    if isinstance(weights, WeightSource):
        return weights
    if isinstance(weights, Mapping) or is_training_checkpoint(weights):
        return TrainingWeights(open_state(weights), modules)
    return Checkpoint(weights)
