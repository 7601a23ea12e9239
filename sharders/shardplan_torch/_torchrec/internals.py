"""Every use of TorchRec's private attributes. Check these first when TorchRec is upgraded."""

from typing import Any

from torch import Tensor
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


def jagged_tensor(values: Tensor, weights: Tensor | None, lengths: Tensor) -> JaggedTensor:
    # JaggedTensor() spends 6 µs on checks and on looking for fx proxies: for a few hundred
    # features, several times the rest of a small lookup. A test holds these fields against it.
    jagged = object.__new__(JaggedTensor)
    jagged._values = values
    jagged._weights = weights
    jagged._lengths = lengths
    jagged._offsets = None
    return jagged
