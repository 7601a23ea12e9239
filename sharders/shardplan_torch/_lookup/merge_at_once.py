"""Joins pooled answers that are all on the host, in fewer calls or passes than one by one."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from shardplan_torch._lookup.batch import Array
from shardplan_torch._lookup.columns import CACHE_BYTES, Run, as_units, common_unit, target_units

_BATCH_SIZES_KEPT = 16


class Interleaver:
    """Copies the first columns of several answers to their places. It finishes a few samples
    before the next, so that the output crosses the bus once."""

    def __init__(self, runs: Sequence[Sequence[Run]], width: int, dtype: torch.dtype) -> None:
        """`runs` has each answer's runs, from its first column on. No two have one target."""
        self._width = width
        self._unit = common_unit([run for mine in runs for run in mine], width)
        self.few_samples = max(1, CACHE_BYTES // (width * dtype.itemsize))
        starts = np.arange(self.few_samples)[:, None] * (width // self._unit)
        self._indexes = {
            answer: starts + target_units(mine, self._unit)
            for answer, mine in enumerate(runs)
            if mine
        }

    def __call__(self, samples: int, answers: Sequence[torch.Tensor]) -> torch.Tensor:
        out = answers[0].new_empty(samples, self._width)
        target, step = as_units(out, self._unit), self.few_samples
        sources = [
            (index, as_units(answers[answer].narrow(1, 0, index.shape[1] * self._unit), self._unit))
            for answer, index in self._indexes.items()
        ]
        for first in range(0, samples, step):
            flat = target[first : first + step].reshape(-1)
            for index, source in sources:
                flat[index[: samples - first]] = source[first : first + step]
        return out


class AtOnce:
    """Merges all answers by one concatenation and at most one indexed call."""

    def __init__(self, runs: Sequence[Sequence[Run]], width: int, dtype: torch.dtype) -> None:
        """`runs` has each answer's runs. Together they cover the output, some perhaps again."""
        self._unit = common_unit([run for mine in runs for run in mine], width)
        targets = np.concatenate([target_units(mine, self._unit) for mine in runs])
        self._adds = len(targets) * self._unit > width
        self._in_order = not self._adds and bool((np.diff(targets) > 0).all())
        self._few_samples = max(1, CACHE_BYTES // (len(targets) * self._unit * dtype.itemsize))
        # The cache is on a function, since one on a method would make a cycle.
        self._sources = lru_cache(_BATCH_SIZES_KEPT)(partial(_sources, targets))

    def suits(self, samples: int) -> bool:
        return samples > 0 and (samples <= self._few_samples or self._in_order)

    def __call__(self, samples: int, answers: list[torch.Tensor]) -> torch.Tensor:
        if self._in_order:
            return torch.cat(answers, 1)
        units = torch.cat(answers, 1).view(-1, self._unit)
        sources, bags = self._sources(samples)
        if self._adds:
            return torch.embedding_bag(units, sources, bags)[0].view(samples, -1)
        return units.index_select(0, sources).view(samples, -1)


def _sources(targets: Array, samples: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The answers' units in the order of the output's, and where each of those starts."""
    order = targets.argsort(kind="stable")
    firsts = np.unique(targets[order], return_index=True)[1]
    starts = np.arange(samples)[:, None] * len(targets)
    return torch.from_numpy((starts + order).ravel()), torch.from_numpy((starts + firsts).ravel())
