"""What a model does between two lookups, so that timings see the caches as a served call does."""

import time
from functools import cache

import torch

from shardplan_torch._transfer import HOST

# Each is too small for torch to wake other threads, which would go on spinning in the lookup.
_LAYERS, _WIDTH = 40, 160
# Samples of the product that `work_for` repeats.
_FEWEST, _MOST = 8, 8192


def dense_work() -> None:
    """One sample through layers whose 4 MB push all else out of the nearer caches."""
    values = torch.ones(_WIDTH, device=HOST)
    for weight in _weights():
        values = (weight * values).sum(1).relu()


def work_for(seconds: float) -> None:
    """Matrix products that take so much of this thread's CPU time, however quick the machine is at
    the moment. There are few of them, so that they hardly hold the GIL."""
    end, samples = (now := time.thread_time()) + seconds, _FEWEST
    while now < end:
        began = now
        torch.mm(_samples()[:samples], _weights()[0])
        now = time.thread_time()
        samples = min(
            max(int(0.7 * samples * (end - now) / max(now - began, 1e-6)), _FEWEST), _MOST
        )


@cache
def _samples() -> torch.Tensor:
    return torch.ones(_MOST, _WIDTH, device=HOST)


@cache
def _weights() -> list[torch.Tensor]:
    return [torch.full([_WIDTH, _WIDTH], 1 / _WIDTH, device=HOST) for _ in range(_LAYERS)]
