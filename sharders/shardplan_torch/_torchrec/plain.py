"""torch's own `nn.Embedding` and `nn.EmbeddingBag`, each seen as a collection of one table."""

from typing import Any

import torch
from torch import Tensor, nn

from shardplan import BatchError, ModelError
from shardplan_torch._steps.padding import SkipPadding

PLAIN = nn.Embedding, nn.EmbeddingBag


def table_name(path: str) -> str:
    """The name of the one table, and of its feature. TorchRec allows no dot in it."""
    return path.replace(".", "_") or "table"


def plain_fields(path: str, module: Any) -> dict[str, Any]:
    """A plain embedding's table, and whether it is weighted, as fields of a `Module`."""
    table = {
        "name": table_name(path),
        "num_embeddings": module.num_embeddings,
        "embedding_dim": module.embedding_dim,
        "data_type": "FP16" if module.weight.dtype == torch.float16 else "FP32",
    }
    if isinstance(module, nn.Embedding):
        return {"kind": "embedding", "tables": [table]}
    if module.mode not in ("sum", "mean"):
        raise ModelError(f"module {path!r} has mode={module.mode!r}; sum and mean are supported")
    table["pooling"] = module.mode.upper()
    # Any call of a sum may bring per_sample_weights.
    return {"kind": "embedding_bag", "is_weighted": module.mode == "sum", "tables": [table]}


def plain_steps(path: str, module: Any) -> list[SkipPadding]:
    """The step that skips a bag's `padding_idx`, if it has one. An `nn.Embedding` reads its padding
    row like any other."""
    if isinstance(module, nn.Embedding) or module.padding_idx is None:
        return []
    row = module.padding_idx % module.num_embeddings
    return [SkipPadding(features=(table_name(path),), row=row)]


def sequences_of(input: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and the lengths in an `nn.Embedding`'s argument. Its first dimension is the batch."""
    _check_tensor(input, "input")
    samples = input.shape[:1] if input.dim() else (1,)
    return input.reshape(-1), input.new_full(samples, input.shape[1:].numel(), dtype=torch.int64)


def bags_of(input: Tensor, offsets: Tensor | None, has_last_offset: bool) -> tuple[Tensor, Tensor]:
    """The ids and the lengths in an `nn.EmbeddingBag`'s arguments."""
    _check_tensor(input, "input")
    if input.dim() == 2 and offsets is None:
        return sequences_of(input)
    if input.dim() != 1 or offsets is None:
        raise BatchError(
            "an EmbeddingBag takes an input of one dimension with offsets, or of two without. "
            f"This one has {input.dim()}, with{'out' if offsets is None else ''} offsets"
        )
    _check_tensor(offsets, "offsets")
    if offsets.dim() != 1:
        raise BatchError(f"offsets must have one dimension, not {offsets.dim()}")
    end = None if has_last_offset else offsets.new_full((1,), input.shape[0])
    return input, offsets.diff(append=end)


def _check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor) or value.is_nested:
        kind = "nested tensor" if isinstance(value, Tensor) else type(value).__name__
        raise BatchError(f"{name} must be a plain tensor, not a {kind}")
