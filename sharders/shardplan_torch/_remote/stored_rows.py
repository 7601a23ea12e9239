"""The form of a job's answer on the wire: for each slot, whichever takes fewer bytes.

A slot's part is what the kernel gives, or the stored row of each of its ids, which the launcher
decodes and pools. An INT8 row is a quarter of its FP32 answer, and a bag of many ids is larger. The
stored rows come first, and then the kernel's answer for the other slots alone.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from shardplan._schema import LEAST_SAVED_BYTES, row_bytes
from shardplan_torch._fused.fused_pass import FusedPass
from shardplan_torch._fused.slots import Array, Bags, Range, Slot
from shardplan_torch._layout import INT32_MAX, KernelLayout
from shardplan_torch._ranks.protocol import Job
from shardplan_torch._transfer import HOST

NONE_AS_ROWS = np.empty(0, np.bool_)


class Form(NamedTuple):
    """How one job is answered."""

    as_rows: Array  # for each slot, or empty
    size_bytes: int


class Forms:
    """The forms of one kernel's answers."""

    def __init__(self, kernel: KernelLayout, compute_device: str) -> None:
        self.kernel = kernel
        self.row_bytes = np.array([row_bytes(x.data_type, x.columns, "cpu") for x in kernel.slots])
        self.widths = np.array([stack.columns for stack in kernel.slots])
        # A GPU decodes in FP16, so its answers would depend on the form.
        self.may_send_rows = compute_device == "cpu"

    def smallest(self, job: Job) -> Form:
        plain = self.of(job, NONE_AS_ROWS)
        if plain.size_bytes > LEAST_SAVED_BYTES and self.may_send_rows:
            rows, answers = self._sizes(job)
            size = int(np.minimum(rows, answers).sum())
            if plain.size_bytes - size >= LEAST_SAVED_BYTES:
                return Form(rows < answers, size)
        return plain

    def of(self, job: Job, as_rows: Array) -> Form:
        height, width = self.kernel.answer_shape(len(job.ids), len(job.offsets))
        if not len(as_rows):
            return Form(as_rows, height * width * self.kernel.dtype.itemsize)
        return Form(as_rows, int(np.where(as_rows, *self._sizes(job)).sum()))

    def _sizes(self, job: Job) -> tuple[Array, Array]:
        """Each slot's bytes as stored rows, and as the kernel's answer."""
        bounds = job.slot_bounds(len(self.widths))
        counts = bounds[1:] - bounds[:-1]
        items = (len(job.offsets) - 1) // len(counts) if self.kernel.module.pooled else counts
        return counts * self.row_bytes, self.widths * (items * self.kernel.dtype.itemsize)


class Decoder(Forms):
    """Makes a kernel's answer from its form on the wire, with the loop that a worker would run."""

    def __init__(self, kernel: KernelLayout, compute_device: str, threads: int) -> None:
        super().__init__(kernel, compute_device)
        slots = defaultdict(list)
        for number, stack in enumerate(kernel.slots if self.may_send_rows else ()):
            rows = Range(0, INT32_MAX, 0, int(self.row_bytes[number]))
            slots[stack.data_type].append(Slot(number, 0, stack.columns, [rows], kernel.averages))
        self._pass = FusedPass(kernel.module, slots, None, False, threads) if slots else None
        self._keys = np.arange(len(kernel.slots))
        self._first_columns = np.r_[0, self.widths.cumsum()]

    def __call__(self, job: Job, as_rows: Array, received: Array) -> torch.Tensor:
        kernel = self.kernel
        shape = kernel.answer_shape(len(job.ids), len(job.offsets))
        answer = torch.empty(shape, dtype=kernel.dtype, device=HOST)
        out = answer.view(torch.uint8).numpy()
        if not len(as_rows):
            out.ravel()[:] = received
            return answer
        assert self._pass is not None
        bounds, offsets = job.slot_bounds(len(as_rows)), job.offsets.astype(np.int64)
        sizes = (bounds[1:] - bounds[:-1]) * self.row_bytes * as_rows
        ends = sizes.cumsum()
        # An id's row is the one at its own place among the ids. `ZERO_ROW`, which is -1, stays.
        ids = np.arange(len(job.ids), dtype=job.ids.dtype) | np.minimum(job.ids, 0)
        bases = received.ctypes.data + ends - sizes - bounds[:-1] * self.row_bytes
        bags = Bags((len(offsets) - 1) // len(as_rows), ids, job.weights, offsets, self._keys)
        firsts = self._first_columns if kernel.module.pooled else bounds * kernel.columns
        self._pass.part(as_rows, bases, received)(bags, firsts, answer)
        if len(rest := received[ends[-1] :]):
            # The other slots are columns of a pooled answer, or runs of a sequence's one row.
            out = out if kernel.module.pooled else out.reshape(1, -1)
            rest, done = rest.reshape(len(out), -1), 0
            edges = firsts[np.flatnonzero(np.diff(as_rows, prepend=True, append=True))]
            for start, stop in (edges * kernel.dtype.itemsize).reshape(-1, 2).tolist():
                out[:, start:stop] = rest[:, done : (done := done + stop - start)]
        return answer
