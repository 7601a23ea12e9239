"""Every use of TorchRec's private attributes. Check these first when TorchRec is upgraded."""

from collections.abc import Iterator
from typing import Any

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor, nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.fp_embeddingbag import ShardedFeatureProcessedEmbeddingBagCollection
from torchrec.distributed.mc_embedding_modules import BaseShardedManagedCollisionEmbeddingCollection
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import MCHManagedCollisionModule
from torchrec.quant import embedding_modules as quantized
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from shardplan_torch._steps.collision import HashedRemap, SortedRemap
from shardplan_torch._torchrec.stand_ins import WithSteps

QUANTIZED_COLLISIONS = (
    quantized.QuantManagedCollisionEmbeddingBagCollection,
    quantized.QuantManagedCollisionEmbeddingCollection,
)


def lookup_of(module: Any) -> Any:
    """The module that has the tables. A float one with steps wraps it, and any other is it."""
    if isinstance(module, BaseManagedCollisionEmbeddingCollection):
        return module._embedding_module
    if isinstance(module, FeatureProcessedEmbeddingBagCollection):
        return module._embedding_bag_collection
    return module.collection if isinstance(module, WithSteps) else module


def processors_of(module: Any) -> Any:
    """A module's feature processors, or None."""
    if isinstance(module, FeatureProcessedEmbeddingBagCollection):
        return module._feature_processors
    if isinstance(module, quantized.FeatureProcessedEmbeddingBagCollection):
        return module.feature_processor
    return None


def reads_positions_from_weights(processor: Any) -> bool:
    """Whether position weights read each id's position from the batch's weights, as a training
    pipeline may have told them to."""
    return bool(processor._pre_processed)


def collisions_of(module: Any) -> Any:
    """A module's `ManagedCollisionCollection`, or None."""
    managed = isinstance(module, (BaseManagedCollisionEmbeddingCollection, *QUANTIZED_COLLISIONS))
    return module._managed_collision_collection if managed else None


def remaps_in(collisions: Any) -> Any:
    """The `ModuleDict` with each table's managed collision module."""
    return collisions._managed_collision_modules


def returns_rows(module: Any) -> bool:
    """Whether a managed collision module also gives the remapped batch. A quantized one always
    does, whatever it was told."""
    return isinstance(module, QUANTIZED_COLLISIONS) or bool(module._return_remapped_features)


def remap_fault(module: Any) -> str | None:
    """What an MCH or MPZCH module has that its step cannot do."""
    is_sorted = isinstance(module, MCHManagedCollisionModule)
    if module._output_global_offset if is_sorted else module.is_sharded:
        return "is one rank's part of a sharded one"
    if not is_sorted and module._no_bag and module.disable_fallback:
        return "has no_bag=True"
    return None


def remap_step(config: Any, module: Any) -> SortedRemap | HashedRemap:
    """The step of a table's MCH or MPZCH module, or of one rank's part of it."""
    make = _sorted_remap if isinstance(module, MCHManagedCollisionModule) else _hashed_remap
    fields = {"table": config.name, "rows": config.num_embeddings}
    return make(module, **fields, features=config.feature_names)


def _sorted_remap(module: Any, **fields: Any) -> SortedRemap:
    function, size = module._input_hash_func, module.input_size()
    return SortedRemap(
        **fields, input_size=size, hash_ids=function and (lambda ids: function(ids, size))
    )


def _hashed_remap(module: Any, **fields: Any) -> HashedRemap:
    return HashedRemap(
        **fields,
        edges=module._output_segments,
        block=-(-module.input_size() // module.buckets()),
        within_bucket=module.input_mapper._inference_dispatch_div_train_world_size,
        max_probe=module.max_probe,
        drop_unknown=module.disable_fallback,
        opt_in_percent=module._opt_in_prob,
        reserved_rows=module.get_reserved_slots_per_bucket(),
    )


def process_group_of(module: Any) -> Any:
    """The ranks over which a trainer has sharded this module. None for any other module."""
    env = (
        getattr(module, "_env", None)
        if isinstance(module, ShardedModule | DistributedModelParallel)
        else None
    )
    return getattr(env, "process_group", None)


def parts_of_sharded(module: Any) -> tuple[Any, Any, Any]:
    """The lookup of a module that a trainer has sharded, and its remaps and processors or None."""
    if isinstance(module, BaseShardedManagedCollisionEmbeddingCollection):
        return module._embedding_module, remaps_in(module._managed_collision_collection), None
    if isinstance(module, ShardedFeatureProcessedEmbeddingBagCollection):
        return module._embedding_bag_collection, None, module._feature_processors
    return module, None, None


def configs_of_sharded(lookup: Any) -> tuple[list[Any], bool | None] | None:
    """A sharded lookup's tables, and whether its bags are weighted, or None for sequences."""
    if isinstance(lookup, ShardedEmbeddingBagCollection):
        return lookup._embedding_bag_configs, lookup._is_weighted
    if isinstance(lookup, ShardedEmbeddingCollection):
        return lookup._embedding_configs, None
    return None


def fields_of(batch: KeyedJaggedTensor) -> tuple[Any, ...]:
    """A batch's keys, values, lengths, weights, strides and inverse indices, with no method
    called."""
    return (
        batch._keys,
        batch._values,
        batch._lengths,
        batch._weights,
        batch._stride_per_key_per_rank,
        batch._inverse_indices,
    )


def leaves_of(batch: KeyedJaggedTensor) -> tuple[Any, ...]:
    """A batch's leaves, as pytree flattens it."""
    return (
        batch._values,
        batch._weights,
        batch._lengths,
        batch._offsets,
        batch._stride_per_key_per_rank,
        batch._inverse_indices and batch._inverse_indices[1],
    )


def strides_of(batch: KeyedJaggedTensor) -> Tensor | None:
    """`[keys, ranks]`: a variable batch's bags. The public methods give lists, which cost a
    compiled graph its shapes."""
    strides: Tensor | None = batch._stride_per_key_per_rank
    return strides


def quantized_rows(collection: Any) -> dict[str, Tensor]:
    """A quantized collection's padded rows, by table."""
    # The kernels' own buffers are what the module answers from, and they have one layout
    # whether or not the state dict splits scale and bias off.
    return {
        name: rows
        for kernel in collection._emb_modules
        for (name, *_), (rows, _) in zip(
            kernel.embedding_specs,
            kernel.split_embedding_weights(split_scale_shifts=False),
            strict=True,
        )
    }


def quantized_table_order(collection: Any) -> list[str]:
    """The order of a quantized collection's tables. A quantized collection regroups its tables:
    bags by pooling, and sequences by type."""
    return [table.name for tables in collection._key_to_tables.values() for table in tables]


def kernel_tables(collection: Any) -> Iterator[tuple[nn.Module, str, tuple[object, ...], bool]]:
    """What a quantized collection's kernels hold of each table: the kernel, the table's name, its
    rows, columns, data type, pooling and output type, and whether its ids are remapped."""
    for kernel in collection._emb_modules:
        remapped = bool(
            kernel.index_remappings_array.numel() + kernel.index_remapping_hash_table.numel()
        )
        pooling = PoolingMode(kernel.pooling_mode).name
        output = SparseType.from_int(kernel.output_dtype).as_dtype()
        for name, rows, columns, data_type, _ in kernel.embedding_specs:
            yield kernel, name, (rows, columns, data_type.name, pooling, output), remapped


def float_features(collection: Any) -> list[list[str]]:
    """The features that a float collection's `forward` reads from each table, in turn."""
    return list(collection._feature_names)


def quantized_features(collection: Any) -> dict[str, list[str]]:
    """The features that a quantized collection's `forward` reads from each table."""
    found: dict[str, list[str]] = {}
    features = iter(collection._feature_names)
    for kernel in collection._emb_modules:
        for index in kernel.feature_table_map:
            found.setdefault(kernel.embedding_specs[index][0], []).append(next(features))
    return found


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def jagged_tensor(values: Tensor, weights: Tensor | None, lengths: Tensor) -> JaggedTensor:
    # JaggedTensor() spends 6 µs on checks and on looking for fx proxies: for a few hundred
    # features, several times the rest of a small lookup. A test holds these fields against it.
    jagged = object.__new__(JaggedTensor)
    jagged._values = values
    jagged._weights = weights
    jagged._lengths = lengths
    jagged._offsets = None
    return jagged
