"""A batch as checked arrays on the host, with its keys matched to a module's outputs.

The arrays are views of the caller's tensors where they can be, and nothing writes to them.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NoReturn

import numpy as np
import torch

from shardplan import BatchError
from shardplan_torch._fused.batch_loops import compiled_scan
from shardplan_torch._fused.slots import Array, Bags
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._transfer import to_host

_KEY_ORDERS_KEPT = 64


class BatchReader:
    """Checks one module's raw batches. Their ids are checked later, as they are looked up."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._weighted = outputs.module.is_weighted
        self._rows = np.array([output.table.num_embeddings for output in outputs.all])
        # A cache on a method would keep the module alive, and its weights with it.
        self.key_of = lru_cache(_KEY_ORDERS_KEPT)(lambda keys: _match(keys, outputs))
        self._scan = compiled_scan()

    def read(
        self,
        keys: Sequence[str],
        values: torch.Tensor,
        lengths: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> tuple[Bags, Array, int]:
        """The batch, its lengths, and the number of ids that its outputs look up."""
        key_of = self.key_of(tuple(keys))
        weights = _checked_weights(values, weights) if self._weighted else None
        if not (values.is_cpu and lengths.is_cpu and (weights is None or weights.is_cpu)):
            if weights is None:
                values, lengths = to_host(values, lengths)
            else:
                values, lengths, weights = to_host(values, lengths, weights)
        ids, bags = integers_of(values, "values"), integers_of(lengths, "lengths")
        size, left_over = divmod(len(bags), len(keys))
        offsets = np.empty(len(bags) + 1, np.int64)
        if left_over or (count := self._scan(bags, len(ids), offsets, key_of, size)) < 0:
            _refuse_lengths(keys, bags, len(ids))
        factors = None if weights is None else _contiguous(weights.numpy())
        return Bags(size, ids, factors, offsets, key_of), bags, count

    def bad_ids_by_table(self, batch: Bags) -> list[tuple[str, int]]:
        """The table and the number of ids out of range, for each output that has some."""
        ids, counts = np.concatenate(ids_by_output(batch)), id_counts(batch)
        bad = np.flatnonzero((ids < 0) | (ids >= self._rows.repeat(counts)))
        found = np.diff(np.searchsorted(bad, counts.cumsum()), prepend=0)
        return [(self._outputs.all[i].table.name, int(found[i])) for i in np.flatnonzero(found)]

    def refuse_bad_ids(self, batch: Bags) -> NoReturn:
        """Raises for the first id out of range, which is the same under every plan."""
        for (_, table, feature), ids in zip(self._outputs.all, ids_by_output(batch), strict=True):
            if len(bad := ids[(ids < 0) | (ids >= table.num_embeddings)]):
                raise BatchError(
                    f"feature {feature!r} has id {bad[0]}, but table {table.name!r} has rows 0 to "
                    f'{table.num_embeddings - 1}. With on_bad_id="zero" such an id reads zeros, '
                    'and with "clamp" the nearest row'
                )
        raise BatchError("the batch's ids were changed while they were being looked up")


def id_counts(batch: Bags) -> Array:
    """How many ids each output has."""
    first_bags = batch.key_of * batch.size
    counts: Array = batch.offsets[batch.size :][first_bags] - batch.offsets[first_bags]
    return counts


def ids_by_output(batch: Bags) -> list[Array]:
    starts = batch.offsets[batch.key_of * batch.size]
    spans = zip(starts.tolist(), (starts + id_counts(batch)).tolist(), strict=True)
    return [batch.ids[start:stop] for start, stop in spans]


def bag_lengths(batch: Bags) -> Array:
    """`[outputs, samples]`: the length of each bag."""
    bags = batch.key_of[:, None] * batch.size + np.arange(batch.size)
    lengths: Array = np.diff(batch.offsets)[bags]
    return lengths


def _match(keys: tuple[str, ...], outputs: Outputs) -> Array:
    position, given = {key: index for index, key in enumerate(keys)}, Counter(keys)
    features = dict.fromkeys(output.feature for output in outputs.all)
    if missing := [feature for feature in features if not given[feature]]:
        names = ", ".join(map(repr, missing))
        raise BatchError(f"the batch has no feature {names}, which the module looks up")
    if repeated := [feature for feature in features if given[feature] > 1]:
        raise BatchError(f"the batch has feature {repeated[0]!r} more than once")
    return np.array([position[output.feature] for output in outputs.all])


def _refuse_lengths(keys: Sequence[str], lengths: Array, ids: int) -> NoReturn:
    size, left_over = divmod(len(lengths), len(keys))
    if left_over:
        raise BatchError(f"the batch has {len(lengths)} lengths for {len(keys)} keys")
    if len(wrong := np.flatnonzero((lengths < 0) | (lengths > ids))):
        raise BatchError(
            f"feature {keys[wrong[0] // size]!r} has a bag of length {lengths[wrong[0]]}, "
            f"in a batch of {ids} ids"
        )
    raise BatchError(f"the batch's lengths add up to {lengths.sum()}, but it has {ids} ids")


def _checked_weights(values: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    if weights is None or weights.shape != values.shape:
        found = "none" if weights is None else f"weights of shape {list(weights.shape)}"
        raise BatchError(
            f"the module is weighted, so the batch needs a weight for each of its "
            f"{values.numel()} ids, but it has {found}"
        )
    return weights.detach().float()


def integers_of(tensor: torch.Tensor, name: str) -> Array:
    dtype = tensor.dtype
    if dtype is not torch.int64 and dtype is not torch.int32:
        # `torch.tensor([])` is a float tensor, and a common way to write no ids.
        if tensor.numel() and dtype not in (torch.int16, torch.int8, torch.uint8):
            raise BatchError(f"the batch's {name} must be int32 or int64, not {dtype}")
        tensor = tensor.long()
    array = tensor.numpy()
    if array.ndim != 1:
        raise BatchError(f"the batch's {name} must have one dimension, not {array.ndim}")
    return _contiguous(array)


def _contiguous(array: Array) -> Array:
    return array if array.flags.carray else array.copy()
