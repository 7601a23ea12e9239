"""Finds the state of a module's steps, which a trainer saves beside the module's tables."""

import re

from shardplan_torch._sources.source import StateTensor
from shardplan_torch._sources.training.tensors import SavedState, SavedTensor
from shardplan_torch._steps.collision import IDENTITIES, RAW_IDS, ROWS

# What follows a module's own prefix in the key of one of its tables.
_TABLE = re.compile(
    r"(_embedding_module\.|_embedding_bag_collection\.)?embedding(_bag)?s\.[^.]+\.weight$"
)
# Managed collision also saves what only training needs, such as each id's count.
_COLLISIONS = re.compile(
    rf"_managed_collision_collection\._managed_collision_modules\."
    rf"([^.]+\.({RAW_IDS}|{ROWS}|{IDENTITIES}))"
)
_PROCESSORS = re.compile(r"(?:_feature_processors|feature_processor)\.(.+)")


def state_beside(saved: SavedState, table_key: str) -> dict[str, StateTensor]:
    """By name, the state of the module that has this table."""
    keys = _keys(saved, table_key, _COLLISIONS) | _keys(saved, table_key, _PROCESSORS)
    return {name: as_state(saved.intact(key, "a module's state")) for name, key in keys.items()}


def is_processed(saved: SavedState, table_key: str) -> bool:
    """Whether the module that has this table has feature processors, and so is weighted."""
    return bool(_keys(saved, table_key, _PROCESSORS))


def module_prefix(table_key: str) -> str:
    """What all keys of the module that has this table start with."""
    table = _TABLE.search(table_key)
    return table_key[: table.start()] if table else table_key.removesuffix("weight")


def _keys(saved: SavedState, table_key: str, pattern: re.Pattern[str]) -> dict[str, str]:
    if not _TABLE.search(table_key):
        return {}
    prefix = module_prefix(table_key)
    found = (pattern.fullmatch(key, len(prefix)) for key in saved.tensors if key.startswith(prefix))
    return {match[1]: match.string for match in found if match}


def as_state(tensor: SavedTensor) -> StateTensor:
    read = tensor.read if tensor.shape else lambda *_: tensor.read()
    return StateTensor(tensor.dtype, tensor.shape, read)
