"""Changes made by hand to a collection, so that it answers other than its class and configs say.

A sharded module is built from those two alone, and would drop such a change without a word.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from shardplan import ModelError
from shardplan_torch._torchrec.collections import configs_of, float_tables, is_float
from shardplan_torch._torchrec.internals import (
    float_features,
    kernel_tables,
    lookup_of,
    quantized_features,
)
from shardplan_torch._torchrec.patches import patches, replaced_methods
from shardplan_torch._torchrec.plain import PLAIN


def refuse_alterations(path: str, collection: nn.Module) -> None:
    for alteration in _alterations(collection):
        raise ModelError(f"module {path!r} cannot be sharded: {alteration}")


def _alterations(module: Any) -> Iterator[str]:
    yield from replaced_methods("it", module)
    if isinstance(module, PLAIN):
        yield from _max_norm("it", module)
        return
    if (collection := lookup_of(module)) is not module:
        yield from patches("the collection inside it", collection)
    configs = {config.name: config for config in configs_of(collection)}
    features = (
        dict(zip(float_tables(collection), float_features(collection), strict=False))
        if is_float(collection)
        else quantized_features(collection)
    )
    for name, config in configs.items():
        if features.get(name) != list(config.feature_names):
            yield f"the feature names of table {name!r} were changed. Build the collection again"
    if is_float(collection):
        for name, table in float_tables(collection).items():
            yield from patches(f"table {name!r}", table)
            yield from _float_table(f"table {name!r}", table, configs.get(name))
        return
    for kernel, name, built, pruned in kernel_tables(collection):
        yield from patches(f"the kernel of table {name!r}", kernel)
        if type(kernel).__module__.partition(".")[0] not in ("fbgemm_gpu", "torchrec"):
            yield f"the kernel of table {name!r} is a {type(kernel).__name__}. Use TorchRec's own"
        if pruned:
            yield f"table {name!r} has an index remapping. Pruned tables are not supported"
        config = configs[name]
        pooling = config.pooling.name if hasattr(config, "pooling") else "NONE"
        shape = config.num_embeddings, config.embedding_dim, config.data_type.name
        if built != (said := (*shape, pooling, collection.output_dtype())):
            yield f"table {name!r} is looked up as {built}, but its config says {said}. Mend either"


def _float_table(what: str, table: Any, config: Any) -> Iterator[str]:
    if config is None:
        yield f"{what} has no config. Build the collection again, with one"
        return
    pooled = hasattr(config, "pooling")
    if not isinstance(table, kind := nn.EmbeddingBag if pooled else nn.Embedding) or (
        (type(table).forward, type(table).__call__) != (kind.forward, kind.__call__)
    ):
        yield f"{what} is a {type(table).__name__}. Copy its rows into a plain {kind.__name__}"
        return
    yield from _max_norm(what, table)
    if not pooled:
        return
    if table.mode != config.pooling.name.lower() or not table.include_last_offset:
        yield (
            f"{what} has mode={table.mode!r} and include_last_offset={table.include_last_offset}, "
            f"but its config says {config.pooling.name}. Build the collection from the right config"
        )
    if table.padding_idx is not None and table.mode != "sum":
        yield (
            f"{what} has padding_idx={table.padding_idx}, which a sharded lookup would not skip. "
            "Leave that id out of the batches, and set padding_idx to None"
        )


def _max_norm(what: str, table: Any) -> Iterator[str]:
    if table.max_norm is not None:
        yield f"{what} has a max_norm. Renormalize its rows once, and set max_norm to None"
