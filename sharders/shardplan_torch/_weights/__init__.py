"""Table weights on their way into shards: from modules, or through a checkpoint."""

from shardplan_torch._weights.checkpoint import Checkpoint
from shardplan_torch._weights.from_modules import ModuleWeights
from shardplan_torch._weights.quantize import copy_columns, quantize_rows, whole_row_bytes
from shardplan_torch._weights.save import save_weights
from shardplan_torch._weights.source import WeightSource

__all__ = [
    "Checkpoint",
    "ModuleWeights",
    "WeightSource",
    "copy_columns",
    "quantize_rows",
    "save_weights",
    "whole_row_bytes",
]
