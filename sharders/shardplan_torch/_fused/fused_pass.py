"""The fused lookup: one compiled pass that checks ids, finds their rows, and writes the output."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from shardplan import BatchError
from shardplan._schema import WORK_PER_THREAD, DataType, Module, row_bytes
from shardplan_torch._fused.lookup_loops import MALFORMED, OFFSETS, PLAN, lookup_loop
from shardplan_torch._fused.slots import Array, Bags, Slot, as_arrays
from shardplan_torch._fused.threads import share
from shardplan_torch._layout import OUTPUT_DTYPES

OUTPUT_TYPES = {dtype: number for number, dtype in enumerate(OUTPUT_DTYPES.values())}
_CHANGED = "the batch's lengths were changed while they were being looked up"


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
        forms = []
        for data_type, own in slots.items():
            on_disk = any(part.pages for slot in own for part in slot.ranges)
            ordered = any(slot.order for slot in own)
            loop = lookup_loop(data_type, module.pooled, module.is_weighted, on_disk, ordered)
            forms.append((loop, *as_arrays(own)))
        widest = max(slot.skipped + slot.columns for own in slots.values() for slot in own)
        # In every type, zero bytes are a row of zeros.
        self._zeros = np.zeros(row_bytes(DataType.FP32, widest + 1, "cpu"), np.uint8)
        self.zero_row = self._zeros.ctypes.data
        self._bind(forms)

    def run(self, keep: object, *given: int) -> tuple[int, int]:
        """The number of ids that it read, or `MALFORMED`, and the number of bad ones or else -1, if
        sequences need another height. `keep` holds all that `given` has addresses in. That is:

        keys_at, outputs        each output's key, as int64
        size, edges_at          a key's bags. With `edges_at`, key k has those from edge k to k + 1
        ids_at, id_count, id_bytes, weights_at      0 for weights of one
        bags_at, bag_count, bag_bytes, bag_form
        firsts_at               each output's first element. With 0, sequences follow each other
        counts_at               where to write each output's number of ids, unless it is 0
        out_address, height, stride, output_type
        """
        count = bad_ids = 0
        for loop, plan_at in self.loops:
            count, bad, work = loop(plan_at, 0, self._work_alone, *given)
            if work < 0:
                return count, -1
            if work:
                next_part = np.zeros(1, np.int64)
                own = partial(loop, plan_at, next_part.ctypes.data, work, *given)
                take = partial(self._take_parts, own, count, (keep, next_part))
                bad = share(take, min(self._threads, work // WORK_PER_THREAD))
            bad_ids += bad
        return count, bad_ids

    def __call__(self, bags: Bags, firsts: Array, out: torch.Tensor) -> int:
        """Writes each output to the matrix `out`, from element `firsts[output]` on, and gives the
        number of bad ids. `out` must be contiguous, and large enough."""
        size, ids, weights, offsets, key_of = bags
        count, bad_ids = self.run(
            (bags, firsts, out),
            *(_address(key_of), len(key_of), size, 0, _address(ids), len(ids), ids.itemsize),
            0 if weights is None else _address(weights),
            *(_address(offsets), len(offsets) - 1, 8, OFFSETS, _address(firsts), 0),
            *(out.data_ptr(), *out.shape, OUTPUT_TYPES[out.dtype]),
        )
        if count == MALFORMED:
            raise BatchError(_CHANGED)
        return bad_ids

    def part(
        self, outputs: Array, bases: Array | None = None, memory: object = None
    ) -> "FusedPass":
        """This pass for only the outputs that are marked. With `bases`, each output has one range,
        which has that base, in `memory`."""
        part, forms = copy.copy(self), []
        part._memory = memory if bases is not None else self._memory
        for loop, slots, ranges in self._forms:
            if bases is not None:
                ranges = ranges.copy()
                ranges["base"] = bases[slots["output"]]
            forms.append((loop, slots.compress(outputs[slots["output"]]), ranges))
        part._bind(forms)
        return part

    def _bind(self, forms: list[tuple[Any, Array, Array]]) -> None:
        fixed = self.zero_row, self._clamp
        plans = [(_address(s), len(s), _address(r), len(r), *fixed) for _, s, r in forms]
        self._forms, self._plans = forms, np.array(plans, PLAN)
        first = _address(self._plans)
        #: For each type of row, its loop and that loop's first argument.
        self.loops = [(form[0], first + n * PLAN.itemsize) for n, form in enumerate(forms)]

    def _take_parts(self, loop: Callable[[], tuple[int, int, int]], count: int, _: object) -> int:
        """Looks up parts of the batch until none is left. After Ctrl-C a helper may outlive the
        call, so it holds this pass, batch and output."""
        found, bad_ids, _ = loop()
        if found != count:
            raise BatchError(_CHANGED)
        return bad_ids


def _address(array: Array) -> int:
    return array.ctypes.data
