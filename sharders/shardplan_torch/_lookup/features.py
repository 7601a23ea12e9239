"""A batch taken apart by key, as steps need it, and as keys with different batch sizes do.

An engine takes one batch size, so a key with fewer bags is filled up with empty ones.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardplan import BatchError
from shardplan_torch._lookup.batch import integers_of
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._lookup.results import LookupResult
from shardplan_torch._steps.step import Array, Feature, Features
from shardplan_torch._transfer import move, to_host


class RawBatch(NamedTuple):
    """A `KeyedJaggedTensor`'s fields, unchecked and on any device."""

    keys: Sequence[str]
    values: Tensor
    lengths: Tensor
    weights: Tensor | None = None
    strides: Tensor | None = None  # `[keys, ranks]`, if the keys may have different numbers of bags
    inverse_keys: Sequence[str] = ()
    inverse: Tensor | None = None  # `[inverse keys, samples]`: which of a key's bags a sample has


def split(batch: RawBatch, needed: Sequence[str]) -> Features:
    """Every key's part of the batch, with checked lengths. A needed key may not be repeated."""
    keys = batch.keys
    if len(set(keys)) < len(keys) and (repeated := [key for key in needed if keys.count(key) > 1]):
        raise BatchError(f"the batch has feature {repeated[0]!r} more than once")
    given = [] if batch.weights is None else [batch.weights.detach().float()]
    values, bags, *factors = to_host(batch.values, batch.lengths, *given)
    ids, lengths = integers_of(values, "values"), integers_of(bags, "lengths")
    weights = factors[0].numpy() if factors else None
    if weights is not None and weights.shape != ids.shape:
        raise BatchError(
            f"the batch has {len(ids)} ids, and weights of shape {list(weights.shape)}"
        )
    first_bags = [0, *accumulate(_bag_counts(batch, len(lengths)))]
    if len(wrong := lengths[(lengths < 0) | (lengths > len(ids))]):
        raise BatchError(f"the batch has {len(ids)} ids, and a bag of length {wrong[0]}")
    first_ids = np.concatenate(([0], lengths.cumsum()))[first_bags].tolist()
    if first_ids[-1] != len(ids):
        raise BatchError(
            f"the batch's lengths add up to {first_ids[-1]}, but it has {len(ids)} ids"
        )
    return Features(
        (key, Feature(ids[a:b], lengths[c:d], None if weights is None else weights[a:b]))
        for key, (a, b), (c, d) in zip(keys, pairwise(first_ids), pairwise(first_bags), strict=True)
    )


def look_up_batch(
    engine: Engine, given: tuple[RawBatch, bool]
) -> tuple[LookupResult, list[Tensor]]:
    """The lookup after any steps, and if the flag is set, the joined features that those made."""
    batch, remapped = given
    keys, values, lengths, weights, strides, inverse_keys, inverse = batch
    if not (steps := engine.steps).all:
        if strides is None and inverse is None:
            return engine(keys, values, lengths, weights), []
        if engine.one_call and inverse is not None and inverse.dim() == 2 and inverse_keys == keys:
            counts = _bag_counts(batch, lengths.numel())
            if result := engine.one_call.keyed(keys, values, lengths, weights, counts, inverse):
                return result, []
    features = split(batch, [output.feature for output in engine.outputs.all])
    steps(features, engine.on_bad_id == "raise")
    result = _look_up(engine, features, batch)
    return result, join([features[name] for name in steps.features]) if remapped else []


def _bag_counts(batch: RawBatch, bags: int) -> list[int]:
    keys = len(batch.keys)
    if batch.strides is None:
        if bags and (not keys or bags % keys):
            raise BatchError(f"the batch has {bags} lengths for {keys} keys")
        return [bags // keys for _ in batch.keys]
    counts: list[int] = list(map(sum, batch.strides.tolist())) if batch.strides.dim() == 2 else []
    if len(counts) != keys or sum(counts) != bags or min(counts, default=0) < 0:
        raise BatchError(
            f"the batch has {bags} lengths for {keys} keys, and strides {batch.strides.tolist()}"
        )
    return counts


def join(features: Sequence[Feature]) -> list[Tensor]:
    """Joins features into their ids, their lengths and, if they all have some, their weights. All
    are new tensors."""
    fields = (parts for parts in zip(*features, strict=True) if all(p is not None for p in parts))
    return [torch.from_numpy(np.concatenate(parts)) for parts in fields]


def _look_up(engine: Engine, features: Features, batch: RawBatch) -> LookupResult:
    """Looks up the features that were split from `batch`, and applies its inverse indices."""
    outputs = engine.outputs
    read = {output.feature: features[output.feature] for output in outputs.all}
    sizes = {name: len(feature.lengths) for name, feature in read.items()}
    if not outputs.module.pooled:
        return _trimmed(_filled_up(engine, read), [sizes[output.feature] for output in outputs.all])
    if batch.inverse is None:
        if len(set(sizes.values())) > 1:
            raise BatchError(
                f"the features have different numbers of bags, {sizes}, so the batch needs "
                "inverse_indices, which say what bag each sample has"
            )
        return _filled_up(engine, read)
    chosen = _chosen_bags(batch.inverse_keys, batch.inverse, sizes)
    if engine.sharded_layouts:
        # The pieces stay where they are made, so each must be made with a row for every sample.
        return _filled_up(engine, {name: read[name].bags(chosen[name]) for name in read})
    (pooled,) = _filled_up(engine, read).values
    rows = [chosen[output.feature] for output in outputs.all]
    return LookupResult([_expanded(pooled, rows, outputs.first_columns)])


def _filled_up(engine: Engine, features: Mapping[str, Feature]) -> LookupResult:
    size = max(len(feature.lengths) for feature in features.values())
    values, lengths, *weights = join([_with_bags(f, size) for f in features.values()])
    return engine(tuple(features), values, lengths, weights[0] if weights else None)


def _with_bags(feature: Feature, size: int) -> Feature:
    if not (missing := size - len(feature.lengths)):
        return feature
    empty = np.zeros(missing, feature.lengths.dtype)
    return feature._replace(lengths=np.concatenate([feature.lengths, empty]))


def _trimmed(result: LookupResult, sizes: Sequence[int]) -> LookupResult:
    """Sequences without the empty bags that filled them up."""
    if len(set(sizes)) == 1:
        return result
    lengths = [every[:size] for every, size in zip(result.lengths, sizes, strict=True)]
    for value, its_lengths in zip(result.sharded, lengths, strict=False):
        value.lengths = its_lengths
    return result._replace(lengths=lengths)


def _chosen_bags(
    keys: Sequence[str], inverse: Tensor, sizes: Mapping[str, int]
) -> dict[str, Array]:
    """For each feature, the number of every sample's bag."""
    if inverse.dim() != 2 or len(inverse) != len(keys):
        raise BatchError(
            f"the batch's inverse_indices have {len(keys)} keys, and shape {list(inverse.shape)}"
        )
    indices = integers_of(to_host(inverse)[0].flatten(), "inverse_indices").reshape(inverse.shape)
    chosen = dict(zip(keys, indices, strict=True))
    lows, highs = indices.min(1, initial=0).tolist(), indices.max(1, initial=-1).tolist()
    extremes = dict(zip(keys, zip(lows, highs, strict=True), strict=True))
    for name, size in sizes.items():
        if name not in chosen:
            raise BatchError(f"the batch's inverse_indices have no feature {name!r}")
        low, high = extremes[name]
        if low < 0 or high >= size:
            raise BatchError(
                f"feature {name!r} has {size} bags, and the inverse index {low or high}"
            )
    return chosen


def _expanded(pooled: Tensor, rows: Sequence[Array], first_columns: Sequence[int]) -> Tensor:
    """Each output's columns from its own `rows`. Neighbours with the same rows are copied together.

    Where some feature has a bag for every sample, as candidates do, `pooled` is changed in place.
    """
    in_order = np.arange(len(rows[0]))
    fits = len(pooled) == len(in_order)
    out = pooled if fits else pooled.new_empty(len(in_order), pooled.shape[1])
    for _, run in groupby(range(len(rows)), lambda output: rows[output].tobytes()):
        outputs = list(run)
        if fits and np.array_equal(rows[outputs[0]], in_order):
            continue
        columns = slice(first_columns[outputs[0]], first_columns[outputs[-1] + 1])
        index = move(torch.from_numpy(rows[outputs[0]]), pooled.device)
        bags = pooled[: rows[outputs[0]].max(initial=-1) + 1, columns].contiguous()
        # One bag is the usual case, and needs no temporary of the full height.
        out[:, columns] = bags.clone() if len(bags) == 1 else bags.index_select(0, index)
    return out
