"""A batch as checked arrays on the host, with its keys matched to a module's outputs.

Routing is in numpy, whose calls cost a fraction of torch's. The arrays are views of the caller's
tensors, and nothing writes to them.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardplan import BatchError
from shardplan_torch._counters import count
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._ranks.protocol import ZERO_ROW
from shardplan_torch._transfer import to_host

Array = NDArray[Any]

UNSIGNED: dict[int, np.dtype[Any]] = {4: np.dtype(np.uint32), 8: np.dtype(np.uint64)}
_KEY_ORDERS_KEPT = 64
# From this many ids, copying each key's is quicker than indexing every one.
_MANY_IDS = 2048
# Up to this many ids, comparing each is quicker than finding each key's largest.
_FEW_IDS = 2048


# The ids of some keys, one key after the other: values, weights, and each key's count and end.
Ids = tuple[Array, Array | None, Array, Array]


class KeyOrder(NamedTuple):
    """How one order of a batch's keys maps to a module's outputs."""

    key_of: Array  # each output's key
    limits: dict[int, Array]  # each key's smallest table, as unsigned ids of each size


class Batch(NamedTuple):
    """A batch as numpy arrays whose lengths have been checked."""

    size: int
    values: Array
    weights: Array | None
    lengths: Array  # [keys, samples]
    counts: Array  # each key's ids
    ends: Array  # where they end
    key_of: Array
    limits: Array | None  # None once the ids out of range have become `ZERO_ROW`

    def samples(self, start: int, stop: int) -> "Batch":
        if stop - start == self.size:
            return self
        lengths = self.lengths[:, start:stop]
        ends = self.ends - np.add.reduce(self.lengths[:, stop:], 1)
        counts = np.add.reduce(lengths, 1, np.int64)
        return self._replace(size=stop - start, lengths=lengths, counts=counts, ends=ends)

    def gather(self, keys: Array) -> Ids:
        _, values, weights, _, counts, old_ends, _, _ = self
        counts, old_ends = counts[keys], old_ends[keys]
        ends = np.add.accumulate(counts)
        total, shifts = ends.item(-1), old_ends - ends
        if total < _MANY_IDS:
            index = shifts.repeat(counts)
            index += np.arange(total)
            return values[index], None if weights is None else weights[index], counts, ends
        if (shifts != shifts[0]).any():
            return *self._permuted(keys, total), counts, ends
        run = slice(shifts.item(0), shifts.item(0) + total)
        weights = None if weights is None else weights[run]
        return np.ascontiguousarray(values[run]), weights, counts, ends

    def _permuted(self, keys: Array, total: int) -> tuple[Array, Array | None]:
        """FBGEMM copies each key's ids in one go. It is given the gap before each key too,
        which in a run of samples holds the other samples' ids."""
        segments = np.empty((2 * len(self.ends), 1), np.int64)
        segments[0::2, 0] = self.ends - self.counts
        segments[2::2, 0] -= self.ends[:-1]
        segments[1::2, 0] = self.counts
        _, values, weights = torch.ops.fbgemm.permute_2D_sparse_data.default(
            torch.from_numpy((2 * keys + 1).astype(np.int32)),
            torch.from_numpy(segments),
            torch.from_numpy(self.values),
            None if self.weights is None else torch.from_numpy(self.weights),
            total,
        )
        return values.numpy(), None if weights is None else weights.numpy()


class BatchReader:
    """Checks one module's raw batches, and turns each into a `Batch`."""

    def __init__(self, outputs: Outputs, zero_bad_ids: bool) -> None:
        self._outputs = outputs
        self._weighted = outputs.module.is_weighted
        self.zero_bad_ids = zero_bad_ids
        self._rows = np.array([output.table.num_embeddings for output in outputs.all])
        # A cache on a method would keep the module alive, and its weights with it.
        self.key_order = lru_cache(_KEY_ORDERS_KEPT)(lambda keys: _match(keys, outputs))

    def read(
        self,
        keys: Sequence[str],
        values: torch.Tensor,
        lengths: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> Batch:
        """The batch as it was given. Its ids are not checked yet."""
        key_of, limits = self.key_order(tuple(keys))
        weights = _checked_weights(values, weights) if self._weighted else None
        if not (values.is_cpu and lengths.is_cpu and (weights is None or weights.is_cpu)):
            if weights is None:
                values, lengths = to_host(values, lengths)
            else:
                values, lengths, weights = to_host(values, lengths, weights)
        ids, bags = _integers(values, "values"), _integers(lengths, "lengths")
        size, left_over = divmod(len(bags), len(keys))
        if left_over:
            raise BatchError(f"the batch has {len(bags)} lengths for {len(keys)} keys")
        # A length that is too large could make the sums below wrap round to the right total.
        worst = bags.view(UNSIGNED[bags.itemsize]).argmax() if size else 0
        if size and not 0 <= bags.item(worst) <= len(ids):
            raise BatchError(
                f"feature {keys[int(worst) // size]!r} has a bag of length {bags[worst]}, "
                f"in a batch of {len(ids)} ids"
            )
        by_key = bags.reshape(len(keys), size)
        counts = bags.astype(np.int64) if size == 1 else np.add.reduce(by_key, 1, np.int64)
        ends = np.add.accumulate(counts)
        if ends.item(-1) != len(ids):
            raise BatchError(f"the batch's lengths add up to {ends[-1]}, but it has {len(ids)} ids")
        factors = None if weights is None else weights.numpy()
        return Batch(size, ids, factors, by_key, counts, ends, key_of, limits[ids.itemsize])

    def in_range(self, batch: Batch) -> Batch:
        """The batch with no id that a kernel may not read."""
        _, values, _, _, counts, ends, _, limits = batch
        assert limits is not None
        # Read as unsigned, a negative id is a very large one, so one pass finds both faults.
        unsigned = values.view(limits.dtype)
        if len(values) < _FEW_IDS:
            bad = unsigned >= limits.repeat(counts)
        else:
            filled = counts.nonzero()
            bad = np.maximum.reduceat(unsigned, (ends - counts)[filled]) >= limits[filled]
        return self._without_bad_ids(batch) if bad.nonzero()[0].size else batch

    def _without_bad_ids(self, batch: Batch) -> Batch:
        # Tables that share a feature may differ in size, so each output gets ids of its own.
        values, weights, counts, ends = batch.gather(batch.key_of)
        bad = (values < 0) | (values >= self._rows.repeat(counts))
        if not bad.any():
            return batch
        if not self.zero_bad_ids:
            first = int(bad.argmax())
            _, table, feature = self._outputs.all[int(ends.searchsorted(first, "right"))]
            raise BatchError(
                f"feature {feature!r} has id {values[first]}, but table {table.name!r} has rows "
                f'0 to {table.num_embeddings - 1}. With on_bad_id="zero" such an id reads zeros'
            )
        count(bad_ids=int(bad.sum()))
        values, lengths = np.where(bad, ZERO_ROW, values), batch.lengths[batch.key_of]
        return Batch(batch.size, values, weights, lengths, counts, ends, np.arange(len(ends)), None)


def _match(keys: tuple[str, ...], outputs: Outputs) -> KeyOrder:
    position, given = {key: index for index, key in enumerate(keys)}, Counter(keys)
    features = dict.fromkeys(output.feature for output in outputs.all)
    if missing := [feature for feature in features if not given[feature]]:
        names = ", ".join(map(repr, missing))
        raise BatchError(f"the batch has no feature {names}, which the module looks up")
    if repeated := [feature for feature in features if given[feature] > 1]:
        raise BatchError(f"the batch has feature {repeated[0]!r} more than once")
    key_of = np.array([position[output.feature] for output in outputs.all])
    limits = np.full(len(keys), np.iinfo(np.uint64).max, np.uint64)  # for keys that are not read
    rows = np.array([output.table.num_embeddings for output in outputs.all], np.uint64)
    np.minimum.at(limits, key_of, rows)
    return KeyOrder(key_of, {8: limits, 4: np.minimum(limits, 2**31).astype(np.uint32)})


def _checked_weights(values: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    if weights is None or weights.shape != values.shape:
        found = "none" if weights is None else f"weights of shape {list(weights.shape)}"
        raise BatchError(
            f"the module is weighted, so the batch needs a weight for each of its "
            f"{values.numel()} ids, but it has {found}"
        )
    return weights.detach().float().contiguous()


def _integers(tensor: torch.Tensor, name: str) -> Array:
    dtype = tensor.dtype
    if dtype is not torch.int64 and dtype is not torch.int32:
        # `torch.tensor([])` is a float tensor, and a common way to write no ids.
        if tensor.numel() and dtype not in (torch.int16, torch.int8, torch.uint8):
            raise BatchError(f"the batch's {name} must be int32 or int64, not {dtype}")
        tensor = tensor.long()
    array = tensor.numpy()
    if array.ndim != 1:
        raise BatchError(f"the batch's {name} must have one dimension, not {array.ndim}")
    return array
