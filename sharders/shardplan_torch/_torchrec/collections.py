"""Finds TorchRec's collections in a model, and reads each one's shape as a `Module`."""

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
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.quant import embedding_modules as quantized

from shardplan import InvalidRequestError, ModelError
from shardplan._schema import Module
from shardplan_torch._arguments import check_model
from shardplan_torch._torchrec.internals import quantized_rows, quantized_table_order

_FLOAT = (floats.EmbeddingBagCollection, floats.EmbeddingCollection)
_QUANTIZED = (quantized.EmbeddingBagCollection, quantized.EmbeddingCollection)
_COLLECTIONS = (floats.EmbeddingBagCollectionInterface, floats.EmbeddingCollectionInterface)
# Each of these changes ids or weights before the lookup, which a sharded module would not do.
_UNSUPPORTED: dict[type, str] = {
    BaseManagedCollisionEmbeddingCollection: "managed collision",
    quantized.QuantManagedCollisionEmbeddingBagCollection: "managed collision",
    quantized.QuantManagedCollisionEmbeddingCollection: "managed collision",
    FeatureProcessedEmbeddingBagCollection: "feature processing",
    quantized.FeatureProcessedEmbeddingBagCollection: "feature processing",
    ITEPEmbeddingBagCollection: "pruning",
    ITEPEmbeddingCollection: "pruning",
    ShardedModule: "a module that TorchRec has already sharded",
}
_OUTPUT_TYPES = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


def find_collections(model: nn.Module) -> dict[str, nn.Module]:
    """Every outermost collection by its path, those that `module_spec` refuses included.

    One with no tables is left out, since it has nothing to place.
    """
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
    except AttributeError:
        problem = f"the model has no module {path!r}"
    else:
        if _is_collection(module):
            return module
        problem = f"module {path!r} is a {type(module).__name__}, not an embedding collection"
    found = find_collections(model)
    known = f"its collections are {', '.join(map(repr, found))}" if found else "it has none"
    raise ModelError(f"{problem}; {known}")


def is_float(module: nn.Module) -> bool:
    """A float collection is quantized as it is sharded, to the types that the plan gives."""
    return type(module) in _FLOAT


def is_sharded(module: nn.Module) -> bool:
    """Whether `shard` made it. Its class is not imported here, since it is built on this file."""
    return isinstance(getattr(module, "spec", None), Module) and hasattr(module, "read_rows")


def module_spec(path: str, module: nn.Module) -> Module:
    _refuse_unsupported(path, module)
    source: Any = module
    if is_sharded(module):
        # Where the outputs go belongs to the old plan's topology.
        return validated(source.spec.model_dump(exclude={"output_device"}) | {"path": path})
    pooled = isinstance(module, floats.EmbeddingBagCollectionInterface)
    return validated(
        {
            "path": path,
            "kind": "embedding_bag" if pooled else "embedding",
            "is_weighted": pooled and source.is_weighted(),
            "output_dtype": _output_type(path, module),
            "tables": [_table(path, module, config) for config in configs_of(module)],
        }
    )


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


def table_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Each table of an unsharded collection: its float weights, or its quantized rows."""
    if is_float(module):
        return {name: table.weight for name, table in float_tables(module).items()}
    return quantized_rows(module)


def table_order(module: nn.Module) -> list[str]:
    """The order of a collection's outputs, on which the layers after it were trained."""
    return list(float_tables(module)) if is_float(module) else quantized_table_order(module)


def float_tables(module: Any) -> Any:
    pooled = isinstance(module, floats.EmbeddingBagCollection)
    return module.embedding_bags if pooled else module.embeddings


def _is_collection(module: nn.Module) -> bool:
    return isinstance(module, (*_COLLECTIONS, *_UNSUPPORTED)) or is_sharded(module)


def is_empty(module: nn.Module) -> bool:
    inner = [m for m in module.modules() if isinstance(m, (*_FLOAT, *_QUANTIZED))]
    return bool(inner) and not any(map(configs_of, inner))


def _refuse_unsupported(path: str, module: nn.Module) -> None:
    if type(module) in (*_FLOAT, *_QUANTIZED) or is_sharded(module):
        return
    features = [name for kind, name in _UNSUPPORTED.items() if isinstance(module, kind)]
    feature = features[0] if features else "a subclass, whose own behaviour would be lost,"
    raise ModelError(
        f"module {path!r} is a {type(module).__name__}: {feature} is not supported. "
        "Only TorchRec's own EmbeddingCollection and EmbeddingBagCollection are, float or quantized"
    )


def _output_type(path: str, module: Any) -> str:
    dtype = torch.float32 if is_float(module) else module.output_dtype()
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
