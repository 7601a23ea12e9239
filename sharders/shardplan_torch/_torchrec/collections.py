"""Finds the modules to plan in a model, and reads each one's shape as a `Module`.

They are all called collections here: TorchRec's own, those with steps in front, and torch's plain
embeddings.
"""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchrec.distributed.types import ShardedModule
from torchrec.modules import embedding_modules as floats
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.itep_embedding_modules import (
    ITEPEmbeddingBagCollection,
    ITEPEmbeddingCollection,
)
from torchrec.modules.mc_embedding_modules import (
    BaseManagedCollisionEmbeddingCollection,
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.quant import embedding_modules as quantized

from shardplan import InvalidRequestError, ModelError
from shardplan._schema import Module
from shardplan_torch._arguments import check_model
from shardplan_torch._steps.steps import needs, planned_steps, state_bytes
from shardplan_torch._torchrec.internals import (
    QUANTIZED_COLLISIONS,
    lookup_of,
    quantized_rows,
    quantized_table_order,
)
from shardplan_torch._torchrec.plain import PLAIN, plain_fields, table_name
from shardplan_torch._torchrec.stand_ins import WithSteps
from shardplan_torch._torchrec.steps import steps_of
from shardplan_torch._torchrec.subclasses import base_of

_FLOAT = (floats.EmbeddingBagCollection, floats.EmbeddingCollection)
_BARE: tuple[type, ...] = (*_FLOAT, quantized.EmbeddingBagCollection, quantized.EmbeddingCollection)
_QUANTIZED_WITH_STEPS = (quantized.FeatureProcessedEmbeddingBagCollection, *QUANTIZED_COLLISIONS)
# Each of these has a bare collection inside it, and steps.
_WRAPPERS = (
    BaseManagedCollisionEmbeddingCollection,
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
    FeatureProcessedEmbeddingBagCollection,
    WithSteps,
)
_COLLECTIONS = (floats.EmbeddingBagCollectionInterface, floats.EmbeddingCollectionInterface)
_UNSUPPORTED: dict[type, str] = {
    ITEPEmbeddingBagCollection: "pruning",
    ITEPEmbeddingCollection: "pruning",
    ShardedModule: "a module that TorchRec has already sharded",
}
_OUTPUT_TYPES = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


def find_collections(model: nn.Module) -> dict[str, nn.Module]:
    """What is planned by default, by path: every outermost collection, or if there is none, every
    plain embedding. That includes those that `module_spec` refuses."""
    found = outermost(model)
    return {path: m for path, m in found.items() if not isinstance(m, PLAIN)} or found


def outermost(model: nn.Module) -> dict[str, nn.Module]:
    """The collections and plain embeddings that are inside no other. One with no tables is left
    out, since it has nothing to place."""
    check_model(model)
    found: dict[str, nn.Module] = {}
    inside: set[nn.Module] = set()
    for path, module in model.named_modules():
        if _is_collection(module) and module not in inside and not is_empty(module):
            found[path] = module
            inside.update(module.modules())
    return found


def collection_at(model: nn.Module, path: str) -> nn.Module:
    """The supported collection at `path`, or an error that says what is there instead."""
    check_model(model)
    names = path.split(".") if path else []
    try:
        for depth in range(len(names) + 1):
            outer = ".".join(names[:depth])
            module = model.get_submodule(outer)
            if _is_collection(module):
                _refuse_unsupported(outer, module)
                if outer == path:
                    return module
                raise ModelError(
                    f"module {path!r} is a part of {outer!r}, a {type(module).__name__}. "
                    f"Name {outer!r} instead"
                )
    except AttributeError:
        problem = f"the model has no module {path!r}"
    else:
        problem = f"module {path!r} is a {type(module).__name__}, not an embedding collection"
    found = outermost(model)
    known = f"its collections are {', '.join(map(repr, found))}" if found else "it has none"
    raise ModelError(f"{problem}; {known}")


def is_float(module: nn.Module) -> bool:
    """Whether a collection holds floats. A float collection is quantized as it is sharded, to the
    types that the plan gives."""
    return isinstance(module, PLAIN) or isinstance(lookup_of(module), _FLOAT)


def is_sharded(module: nn.Module) -> bool:
    """Whether `shard` made it. Its class is not imported here, since it is built on this file."""
    return isinstance(getattr(module, "spec", None), Module) and hasattr(module, "read_rows")


def module_spec(path: str, module: nn.Module) -> Module:
    _refuse_unsupported(path, module)
    source: Any = module
    if is_sharded(module):
        # Where the outputs go belongs to the old plan's topology.
        return validated(source.spec.model_dump(exclude={"output_device"}) | {"path": path})
    fields: dict[str, Any] = {"path": path, "output_dtype": _output_type(path, module)}
    if state := needs(steps_of(path, module)):
        fields["state_bytes"] = f"{state_bytes({name: t.nbytes for name, t in state.items()})}B"
    if isinstance(module, PLAIN):
        return validated(fields | plain_fields(path, module))
    lookup = lookup_of(module)
    pooled = isinstance(lookup, floats.EmbeddingBagCollectionInterface)
    fields["kind"] = "embedding_bag" if pooled else "embedding"
    fields["is_weighted"] = pooled and lookup.is_weighted()
    fields["tables"] = [_table(path, lookup, config) for config in configs_of(lookup)]
    for table in fields["tables"] if state else ():
        table["steps"] = planned_steps(table["name"], state)
    return validated(fields)


def configs_of(module: Any) -> list[Any]:
    pooled = isinstance(module, floats.EmbeddingBagCollectionInterface)
    return list(module.embedding_bag_configs() if pooled else module.embedding_configs())


def validated(fields: dict[str, Any]) -> Module:
    """A `Module`, or an error that names tables as the model does and not by their index."""
    try:
        return Module.model_validate(fields)
    except InvalidRequestError as error:
        problem = error.problems[0]
    where = f"module {fields['path']!r}"
    if found := re.match(r"tables\[(\d+)\]\.?(.*)", problem.path):
        where = f"table {fields['tables'][int(found[1])]['name']!r} of {where}"
        problem = replace(problem, path=found[2])
    raise ModelError(f"{where}: {problem}")


def table_weights(path: str, module: nn.Module) -> dict[str, torch.Tensor]:
    """Each table of an unsharded collection: its float weights, or its quantized rows."""
    if isinstance(module, PLAIN):
        return {table_name(path): module.weight}
    if is_float(module):
        return {name: table.weight for name, table in float_tables(module).items()}
    return quantized_rows(lookup_of(module))


def table_order(path: str, module: nn.Module) -> list[str]:
    """The order of a collection's outputs, on which the layers after it were trained."""
    if isinstance(module, PLAIN):
        return [table_name(path)]
    return (
        list(float_tables(module)) if is_float(module) else quantized_table_order(lookup_of(module))
    )


def float_tables(module: Any) -> Any:
    lookup = lookup_of(module)
    pooled = isinstance(lookup, floats.EmbeddingBagCollection)
    return lookup.embedding_bags if pooled else lookup.embeddings


def _is_collection(module: nn.Module) -> bool:
    kinds = *_COLLECTIONS, *_WRAPPERS, *PLAIN, *_UNSUPPORTED
    return isinstance(module, kinds) or is_sharded(module)


def is_empty(module: nn.Module) -> bool:
    inner = [m for m in module.modules() if isinstance(m, _BARE)]
    return bool(inner) and not any(map(configs_of, inner))


def _refuse_unsupported(path: str, module: nn.Module) -> None:
    if base_of(module, _WRAPPERS):
        module = lookup_of(module)
        known, verb = _BARE, "wraps"
    else:
        known, verb = (*_BARE, *_QUANTIZED_WITH_STEPS, *PLAIN), "is"
    if base_of(module, known) or is_sharded(module):
        return
    features = [name for kind, name in _UNSUPPORTED.items() if isinstance(module, kind)]
    feature = (
        features[0]
        if features
        else "a subclass with methods or tensors of its own, which would be lost,"
    )
    raise ModelError(
        f"module {path!r} {verb} a {type(module).__name__}: {feature} is not supported. Only "
        "TorchRec's own collections are, float or quantized, and nn.Embedding and nn.EmbeddingBag"
    )


def _output_type(path: str, module: Any) -> str:
    if isinstance(module, PLAIN):
        dtype = module.weight.dtype
    else:
        dtype = torch.float32 if is_float(module) else lookup_of(module).output_dtype()
    if dtype not in _OUTPUT_TYPES:
        raise ModelError(
            f"module {path!r} has output dtype {dtype}; "
            f"{', '.join(map(str, _OUTPUT_TYPES))} are supported"
        )
    return _OUTPUT_TYPES[dtype]


def _table(path: str, module: nn.Module, config: Any) -> dict[str, Any]:
    pruned = getattr(
        module, quantized.MODULE_ATTR_EMB_CONFIG_NAME_TO_NUM_ROWS_POST_PRUNING_DICT, {}
    )
    where = f"table {config.name!r} of module {path!r}"
    if config.num_embeddings_post_pruning is not None or config.name in pruned:
        raise ModelError(f"{where} is pruned (num_embeddings_post_pruning), which is not supported")
    if config.use_virtual_table:
        raise ModelError(f"{where} is virtual (use_virtual_table), which is not supported")
    table = {
        "name": config.name,
        "num_embeddings": config.num_embeddings,
        "embedding_dim": config.embedding_dim,
        "data_type": _data_type(module, config),
        "feature_names": list(config.feature_names),
    }
    if isinstance(module, floats.EmbeddingBagCollectionInterface):
        table["pooling"] = config.pooling.name
    return table


def _data_type(module: nn.Module, config: Any) -> str:
    name: str = config.data_type.name
    if is_float(module) and not name.startswith("INT"):
        # `.half()` and `.float()` change the weights and leave the config behind.
        dtype = float_tables(module)[config.name].weight.dtype
        return "FP16" if dtype == torch.float16 else "FP32"
    return name
