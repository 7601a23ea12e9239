"""A sample of the ids that a model has looked up lately, from which `metrics` tells their groups.

A lookup only copies a few ids now and then. All the counting is left to whoever asks.
"""

import random
from collections import defaultdict, deque
from itertools import chain, cycle, repeat
from typing import NamedTuple

import numpy as np

from shardplan_torch._fused.slots import Array, Bags
from shardplan_torch._lookup.outputs import Outputs

_BATCHES_KEPT, _IDS_OF_A_BATCH = 512, 1024
# Copying takes half as long as the smallest lookup, so only one lookup in so many is sampled.
_ONE_IN = 256
# Which lookups those are. A fixed period could fall in step with modules that are called in turn.
_TURNS = random.Random(0).sample([True, False], counts=[31, 31 * (_ONE_IN - 1)], k=31 * _ONE_IN)
# So many in a row are sampled at first and after each reading, to keep up with light traffic.
_IN_A_ROW = 32


class _IdSample(NamedTuple):
    """Every `step`-th id of a batch, from its `first`."""

    outputs: Outputs
    ids: Array
    first: int
    step: int
    key_starts: Array
    key_of: Array


class RecentIds:
    """The samples of all modules of one snapshot. Threads share it."""

    def __init__(self) -> None:
        self._now_and_then = cycle(_TURNS)
        #: True for a lookup whose batch is to be added.
        self.turns = chain(repeat(True, _IN_A_ROW), self._now_and_then)
        self._samples: deque[_IdSample] = deque(maxlen=_BATCHES_KEPT)
        self._random = random.Random(0)

    def add(self, outputs: Outputs, batch: Bags) -> None:
        if len(batch.ids):
            step = -(-len(batch.ids) // _IDS_OF_A_BATCH)
            first = self._random.randrange(step) if step > 1 else 0
            ids, key_starts = batch.ids[first::step].copy(), batch.offsets[:: batch.size].copy()
            self._samples.append(_IdSample(outputs, ids, first, step, key_starts, batch.key_of))

    def by_table(self) -> dict[tuple[str, str], tuple[Array, Array]]:
        """The sampled ids, bad ones too, and how many ids each stands for, by module path and
        table."""
        self.turns = chain(repeat(True, _IN_A_ROW), self._now_and_then)
        by_module = defaultdict(list)
        for sample in self._samples.copy():
            by_module[sample.outputs].append(_by_output(sample))
        parts = defaultdict(list)
        for outputs, samples in by_module.items():
            readers, ids, weights = map(np.concatenate, zip(*samples, strict=True))
            by_reader = readers.argsort()
            cuts = np.bincount(readers, minlength=len(outputs.all)).cumsum()[:-1]
            for output, own in zip(outputs.all, np.split(by_reader, cuts), strict=True):
                parts[outputs.module.path, output.table.name].append((ids[own], weights[own]))
        return {
            table: (np.concatenate([x[0] for x in own]), np.concatenate([x[1] for x in own]))
            for table, own in parts.items()
        }


def _by_output(sample: _IdSample) -> tuple[Array, Array, Array]:
    """A sample as its outputs, its ids and their weights. An id comes once for each output that
    reads its key."""
    starts = -((sample.first - sample.key_starts) // sample.step)
    counts = np.diff(starts)[sample.key_of]
    shifts = starts[sample.key_of] - (counts.cumsum() - counts)
    ids = sample.ids[np.arange(counts.sum()) + shifts.repeat(counts)]
    return np.arange(len(counts)).repeat(counts), ids, np.full(len(ids), sample.step)
