"""Rebalances the ranks by moving the boundaries between shards, with no shard changing rank."""

import numpy as np

from shardplan._cost import Option, Split
from shardplan._search.packing import Packing
from shardplan._sharding.base import Cutting

# A sharding type gets at most this many passes, and no more after this many in a row gain nothing.
_MOST_PASSES, _MOST_FAILURES = 8, 2


def recut(packing: Packing) -> None:
    """Lower the latency, or mend ranks that are a few rows too full."""
    for cutting in packing.shardings.cuttings:
        _recut(packing, cutting)


def _recut(packing: Packing, cutting: Cutting) -> None:
    failures, may_be_whole = 0, packing.shardings.whole.allowed
    for attempt in range(_MOST_PASSES):
        old = {
            unit: option.splits[0]
            for unit in np.flatnonzero(packing.rank < 0).tolist()
            if (option := packing.options[unit])
            and option.splits[0].sharding_type is cutting.sharding_type
        }
        if not old or not (new := cutting.recut(old, packing, may_be_whole, attempt)):
            return
        before_us, fitted = packing.latency_us, packing.fits
        undo = packing.replace(_options(packing, new.splits))
        if packing.fits and (packing.latency_us < before_us * (1 - 1e-9) or not fitted):
            failures = 0
            dropped = any(len(s.shards) < len(old[unit].shards) for unit, s in new.splits.items())
        else:
            packing.replace(undo)
            failures, dropped = failures + 1, False
        if failures == _MOST_FAILURES or not (new.unfinished or dropped):
            return


def _options(packing: Packing, splits: dict[int, Split]) -> list[tuple[int, Option]]:
    """Price the splits. One that is left with a single shard becomes a whole table."""
    cut = {unit: [split] for unit, split in splits.items() if len(split.shards) > 1}
    whole = [
        (unit, packing.shardings.whole.option(unit, split.shards[0].rank))
        for unit, split in splits.items()
        if unit not in cut
    ]
    return [*whole, *zip(cut, packing.space.options_of(list(cut.items())), strict=True)]
