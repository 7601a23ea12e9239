"""Every use of TorchRec's private attributes. Check these first when TorchRec is upgraded."""

from collections.abc import Iterator
from typing import Any

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor, nn
from torchrec.sparse.jagged_tensor import JaggedTensor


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
    """A quantized collection regroups its tables: bags by pooling, and sequences by type."""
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
