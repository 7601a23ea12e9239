"""A model that TorchRec has sharded for training, as it was before, but with no rows."""

from copy import copy
from functools import cache
from typing import Any

import torch
import torchrec
from torch import nn
from torchrec.distributed.types import ShardedModule

from shardplan_torch._torchrec import internals
from shardplan_torch._torchrec.stand_ins import WithSteps
from shardplan_torch._torchrec.steps import processing_step

_META = torch.device("meta")


def unsharded(model: nn.Module) -> nn.Module:
    """A copy of a trainer's sharded model, with its collections unsharded and empty. It shares all
    other modules with `model`, which stays as it is. A sharded module of a kind that is not
    supported stays too, and is refused by its name later."""

    @cache  # a module may be registered under several paths
    def twin_of(module: nn.Module) -> nn.Module:
        if isinstance(module, ShardedModule):
            return _stand_in(module) or module
        children = {name: x if x is None else twin_of(x) for name, x in module._modules.items()}
        if children == module._modules:
            return module
        twin = copy(module)
        twin._modules = children
        return twin

    twin = twin_of(model)
    twin_of.cache_clear()  # or its cycle would keep the model
    return twin


def _stand_in(module: Any) -> nn.Module | None:
    lookup, remaps, processors = internals.parts_of_sharded(module)
    if (found := internals.configs_of_sharded(lookup)) is None:
        return None
    configs, is_weighted = found
    collection: nn.Module = (
        torchrec.EmbeddingCollection(configs, _META)
        if is_weighted is None
        else torchrec.EmbeddingBagCollection(configs, is_weighted, _META)
    )
    if remaps is not None:
        return WithSteps(collection, [internals.remap_step(x, remaps[x.name]) for x in configs])
    if processors is not None:
        return WithSteps(collection, [processing_step(processors, configs)])
    return collection
