"""Moves runs of columns from a kernel's answer to their places in a module's output."""

from collections.abc import Iterable
from functools import cache
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

# On a CPU, a run this wide and this large is worth a call of its own.
_WIDE_RUN = 256
_LARGE_RUN = 16384
# Work of this size stays in a core's own cache.
CACHE_BYTES = 512 << 10


class Run(NamedTuple):
    """Adjacent columns: where they start in an answer and in the output, and how many."""

    source: int
    target: int
    width: int


class Columns:
    """Runs, adjacent in an answer, that are copied or added to distinct columns of the output."""

    def __init__(self, runs: Iterable[Run], target_width: int, device: torch.device) -> None:
        self.runs = _joined(runs)
        self.is_everything = self.runs == [Run(0, 0, target_width)]
        self._start = self.runs[0].source
        self._width = sum(run.width for run in self.runs)
        self._on_host = device.type == "cpu"
        # Many runs are moved by one indexed call, in the widest unit that they all consist of.
        self._unit = common_unit(self.runs, target_width)
        self._targets = target_units(self.runs, self._unit)
        self._index = torch.from_numpy(self._targets).to(device)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self._run_by_run(target):
            for start, first, width in self.runs:
                target.narrow(1, first, width).copy_(source.narrow(1, start, width))
        elif self._on_host:
            units, part = as_units(target, self._unit), as_units(self._own(source), self._unit)
            if units.nbytes <= CACHE_BYTES:
                units[:, self._targets] = part
            else:
                # With a flat index numpy goes sample by sample, as the memory does.
                starts = np.arange(0, units.size, units.shape[1])
                units.reshape(-1)[starts[:, None] + self._targets] = part
        else:
            self._unflatten(target).index_copy_(1, self._index, self._part(source))

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self.is_everything:
            target.add_(source)
        elif self._run_by_run(target):
            for start, first, width in self.runs:
                target.narrow(1, first, width).add_(source.narrow(1, start, width))
        else:
            self._unflatten(target).index_add_(1, self._index, self._part(source))

    def clear(self, target: torch.Tensor) -> None:
        self._unflatten(target).index_fill_(1, self._index, 0)

    def _run_by_run(self, target: torch.Tensor) -> bool:
        width = self._width // len(self.runs)
        worthwhile = width >= _WIDE_RUN and width * target.shape[0] >= _LARGE_RUN
        return len(self.runs) == 1 or (worthwhile and self._on_host)

    def _unflatten(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(tensor.shape[0], tensor.shape[1] // self._unit, self._unit)

    def _part(self, source: torch.Tensor) -> torch.Tensor:
        return self._unflatten(self._own(source))

    def _own(self, source: torch.Tensor) -> torch.Tensor:
        whole = source.shape[1] == self._width
        return source if whole else source.narrow(1, self._start, self._width)


def common_unit(runs: Iterable[Run], target_width: int) -> int:
    return gcd(target_width, *(size for run in runs for size in (run.target, run.width)))


def target_units(runs: Iterable[Run], unit: int) -> NDArray[np.intp]:
    """For each unit of the runs' columns, the unit of the target that it goes to."""
    return np.concatenate([np.arange(r.target, r.target + r.width, unit) for r in runs]) // unit


def as_units(tensor: torch.Tensor, unit: int) -> NDArray[Any]:
    """A CPU matrix's memory, with each `unit` columns as one opaque element.

    numpy copies such an element whole, where torch's indexing goes number by number.
    """
    array = (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
    return array.view(_opaque(unit * array.itemsize))


@cache
def _opaque(size_bytes: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size_bytes))


def _joined(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        if joined and joined[-1].target + joined[-1].width == run.target:
            joined[-1] = joined[-1]._replace(width=joined[-1].width + run.width)
        else:
            joined.append(run)
    return joined
