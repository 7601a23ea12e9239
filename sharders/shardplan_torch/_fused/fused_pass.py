"""The fused lookup: one compiled pass that checks ids, finds their rows, and writes the output."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from shardplan._schema import WORK_PER_THREAD, DataType, Module, row_bytes
from shardplan_torch._fused.locate import either
from shardplan_torch._fused.lookup_loops import lookup_loop
from shardplan_torch._fused.slots import NO_WEIGHTS, Array, Bags, Slot, as_arrays
from shardplan_torch._fused.threads import share
from shardplan_torch._layout import OUTPUT_DTYPES

_OUTPUT_TYPES = {dtype: number for number, dtype in enumerate(OUTPUT_DTYPES.values())}


class FusedPass:
    """Looks up some slots of one module. Making it compiles whatever it will need."""

    def __init__(
        self,
        module: Module,
        slots: Mapping[DataType, Sequence[Slot]],
        memory: object,
        clamp: bool,
        threads: int,
    ) -> None:
        self._memory = memory  # the slots hold bare addresses in it
        self._clamp = clamp
        self._threads = threads
        self._work_alone = 2 * WORK_PER_THREAD - 1 if threads > 1 else sys.maxsize
        self._forms = []
        for data_type, own in slots.items():
            on_disk = any(part.pages for slot in own for part in slot.ranges)
            ordered = any(slot.order for slot in own)
            loop = lookup_loop(data_type, module.pooled, module.is_weighted, on_disk, ordered)
            self._forms.append((loop, *as_arrays(own)))
        widest = max(slot.skipped + slot.columns for own in slots.values() for slot in own)
        # In every type, zero bytes are a row of zeros.
        self._zeros = np.zeros(row_bytes(DataType.FP32, widest + 1, "cpu"), np.uint8)
        self._zero_row = self._zeros.ctypes.data

    def __call__(self, bags: Bags, firsts: Array, out: torch.Tensor) -> int:
        """Writes each output to the matrix `out`, from element `firsts[output]` on, and gives the
        number of bad ids. `out` must be contiguous, and large enough."""
        size, ids, weights, offsets, key_of = bags
        batch = size, either(ids), NO_WEIGHTS if weights is None else weights, offsets, key_of
        output = firsts, out.data_ptr(), out.nbytes, out.shape[1], _OUTPUT_TYPES[out.dtype]
        bad_ids = 0
        for loop, slots, ranges in self._forms:
            next_part = np.zeros(1, np.int64)
            given = slots, ranges, self._zero_row, self._clamp, *batch, *output
            bad, work = loop(next_part, self._work_alone, *given)
            if work:
                take = partial(self._take_parts, partial(loop, next_part, work, *given), out)
                bad = share(take, min(self._threads, work // WORK_PER_THREAD))
            bad_ids += bad
        return bad_ids

    def _take_parts(self, loop: Callable[[], tuple[int, int]], _out: torch.Tensor) -> int:
        """After Ctrl-C a helper may outlive the call, so it holds this pass and the output."""
        return loop()[0]
