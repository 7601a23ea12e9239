"""What a model does between two lookups, so that timings see the caches as a served call does."""

from functools import cache

import torch

from shardplan_torch._transfer import HOST

# Each is too small for torch to wake other threads, which would go on spinning in the lookup.
_LAYERS, _WIDTH = 40, 160


def dense_work() -> None:
    """One sample through layers whose 4 MB push all else out of the nearer caches."""
    values = torch.ones(_WIDTH, device=HOST)
    for weight in _weights():
        values = (weight * values).sum(1).relu()


@cache
def _weights() -> list[torch.Tensor]:
    return [torch.full([_WIDTH, _WIDTH], 1 / _WIDTH, device=HOST) for _ in range(_LAYERS)]
