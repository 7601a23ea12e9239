"""Finds the state of a module's steps, which a trainer saves beside the module's tables."""

import re
from collections import defaultdict

from shardplan_torch._sources.source import StateTensor
from shardplan_torch._sources.training.tensors import SavedState, SavedTensor
from shardplan_torch._steps.collision import BUCKETS, IDENTITIES, RAW_IDS, ROWS, SEGMENTS

# What follows a module's own prefix in the key of one of its tables.
_TABLE = re.compile(
    r"(_embedding_module\.|_embedding_bag_collection\.)?embedding(_bag)?s\.[^.]+\.weight$"
)
# Managed collision also saves what only training needs, such as each id's count.
_COLLISIONS = re.compile(
    rf"(|.*\.)_managed_collision_collection\._managed_collision_modules\."
    rf"([^.]+\.({RAW_IDS}|{ROWS}|{SEGMENTS}|{IDENTITIES}|{BUCKETS}))"
)
_PROCESSORS = re.compile(r"(|.*?\.)(?:_feature_processors|feature_processor)\.(.+)")


class StepKeys:
    """The keys of all such state in a checkpoint, by the prefix of their module."""

    def __init__(self, saved: SavedState) -> None:
        self._saved, self._keys = saved, defaultdict[str, dict[str, str]](dict)
        self.processed: set[str] = set()  # the modules with feature processors, which are weighted
        for key in saved.tensors:
            if found := _COLLISIONS.fullmatch(key) or _PROCESSORS.fullmatch(key):
                self._keys[found[1]][found[2]] = key
                if found.re is _PROCESSORS:
                    self.processed.add(found[1])

    def state_beside(self, table_key: str) -> dict[str, StateTensor]:
        """The state of the module that has this table, by name."""
        keys = self._keys[module_prefix(table_key)] if _TABLE.search(table_key) else {}
        return {x: as_state(self._saved.intact(key, "a module's state")) for x, key in keys.items()}


def module_prefix(table_key: str) -> str:
    """What all keys of the module that has this table start with."""
    table = _TABLE.search(table_key)
    return table_key[: table.start()] if table else table_key.removesuffix("weight")


def as_state(tensor: SavedTensor) -> StateTensor:
    read = tensor.read if tensor.shape else lambda *_: tensor.read()
    return StateTensor(tensor.dtype, tensor.shape, read)
