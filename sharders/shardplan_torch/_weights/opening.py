"""From a `weights` argument to the source that reads it."""

import os

from shardplan_torch._weights.checkpoint import Checkpoint
from shardplan_torch._weights.source import WeightSource

Weights = str | os.PathLike[str]


def open_weights(weights: Weights | WeightSource) -> WeightSource:
    return weights if isinstance(weights, WeightSource) else Checkpoint(weights)
