"""The short way, for a module whose tables are all in this process and whose outputs stay on the
host.

Whatever the plan fixes is decided at load. So a call looks at its tensors, allocates its output and
enters compiled code once, which checks the bags and the ids. Few functions lie on that way, since
after a model's dense layers none of their code is in the cache, and each costs microseconds.

A method gives None for a batch that is unusual or malformed. The engine then converts it, or says
what is wrong with it.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardplan._schema import OVERHEAD_COLUMNS, WORK_PER_THREAD
from shardplan_torch._fused.expand_loop import compiled_expand
from shardplan_torch._fused.fused_pass import OUTPUT_TYPES, FusedPass
from shardplan_torch._fused.lookup_loops import EVEN, LENGTHS, MALFORMED, OFFSETS, STARTS
from shardplan_torch._fused.slots import Array, Bags
from shardplan_torch._layout import OUTPUT_DTYPES
from shardplan_torch._lookup.bookkeeper import Bookkeeper
from shardplan_torch._lookup.large_outputs import LARGE_BYTES, LargeOutputs
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.results import LookupResult
from shardplan_torch._transfer import HOST

_ANY_WORK = 2**62
_INDEX_BYTES = {torch.int64: 8, torch.int32: 4}


class _Keys(NamedTuple):
    """One order of a batch's keys."""

    given: Sequence[str] | None
    key_of: Array  # each output's
    address: int
    is_one_each: bool  # every key has exactly one output


class OneCall:
    """Looks a batch up in one call of compiled code. Threads may share it."""

    def __init__(self, fused: FusedPass, outputs: Outputs, books: Bookkeeper) -> None:
        module = outputs.module
        self._run, self._books, self._tally = fused.run, books, books.tally
        self._recent_ids, self._outputs = books.recent_ids, len(outputs.all)
        self._is_pooled, self._is_weighted = module.pooled, module.is_weighted
        self._width = outputs.first_columns[-1] if module.pooled else outputs.widths[0]
        self._dtype = OUTPUT_DTYPES[module.output_dtype]
        self._type, self._large = OUTPUT_TYPES[self._dtype], LargeOutputs()
        self._large_height = LARGE_BYTES // (self._width * self._dtype.itemsize)
        self._new_empty = torch.empty(0, dtype=self._dtype, device=HOST).new_empty
        (self._loop, self._plan_at), *_ = fused.loops
        self._small_height = min(
            self._large_height, WORK_PER_THREAD // (self._width + OVERHEAD_COLUMNS)
        )
        # It starts with 0, which is also the key of a plain embedding's one output.
        self._firsts = np.array(outputs.first_columns)
        self._firsts_at = self._firsts.ctypes.data
        self._keys = _Keys(None, self._firsts[:1], self._firsts_at, True)

    def keyed(
        self,
        keys: Sequence[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None,
        counts: list[int] | None = None,
        inverse: Tensor | None = None,
    ) -> LookupResult | None:
        """Looks up a `KeyedJaggedTensor`'s fields. With `inverse` indices for the same keys, those
        have these `counts` of bags, and each bag is pooled once."""
        known = self._keys if keys == self._keys.given else self._match(keys)
        id_bytes, bag_bytes, weights_at = _index_bytes(values), _index_bytes(lengths), 0
        if not (id_bytes and bag_bytes):
            return None
        if self._is_weighted and not (weights_at := _weights_at(weights, values)):
            return None
        ids, bags, edges, heights = values.numel(), lengths.numel(), None, None
        size, left_over = divmod(bags, len(keys))
        if counts and inverse is not None:
            size, left_over = inverse.shape[-1], max(counts) > inverse.shape[-1]
            edges = array("q", accumulate(counts, initial=0))
        if left_over:
            return None
        if self._is_pooled:
            height, firsts_at, heights_at = size, self._firsts_at, 0
        else:
            heights = array("q", bytes(8 * self._outputs))
            height, firsts_at, heights_at = ids * known.is_one_each, 0, heights.buffer_info()[0]
        for _ in range(2):  # the first may only find the height of sequences
            out = self._empty(height)
            # fmt: off
            count, bad_ids = self._run(
                (known, edges, values, lengths, weights, heights, out),
                known.address, self._outputs, size, 0 if edges is None else edges.buffer_info()[0],
                values.data_ptr(), ids, id_bytes, weights_at,
                lengths.data_ptr(), bags, bag_bytes, LENGTHS, firsts_at, heights_at,
                out.data_ptr(), height, self._width, self._type,
            )
            # fmt: on
            if bad_ids >= 0:
                break
            height = count
        if count == MALFORMED or bad_ids < 0:
            return None
        if edges and inverse is not None and not self._expand(out, known, edges, inverse):
            return None
        if (is_sampled := next(self._recent_ids.turns)) or bad_ids:
            ends = np.r_[0, lengths.numpy().cumsum()]
            by_key = ends[size * np.arange(len(keys) + 1) if edges is None else edges]
            batch = Bags(1, values.numpy(), None, by_key, known.key_of)
            self._books.note(batch, bad_ids, is_sampled)
        self._tally.ids += count
        if heights is None:
            return LookupResult((out,))
        own = torch.from_numpy(
            lengths.numpy().reshape(len(keys), size).take(known.key_of, 0).ravel()
        )
        by_output = own.unsafe_split_with_sizes([size] * self._outputs)
        return LookupResult(out.unsafe_split_with_sizes(heights.tolist()), (), by_output)

    def embedding(self, input: Tensor) -> Tensor | None:
        """Looks up the argument of an `nn.Embedding`. A model may have dozens, each with one id to
        look up, so this does without `FusedPass.run` and `_empty` for a small batch."""
        if type(input) is not Tensor or not input.is_cpu or input.is_nested:
            return None
        input, id_bytes, first = input.contiguous(), _INDEX_BYTES.get(input.dtype), self._firsts_at
        if not (id_bytes and 0 < (ids := input.numel()) < self._small_height):
            return None
        out = self._new_empty(*input.shape, self._width)
        # fmt: off
        _, bad_ids, _ = self._loop(
            self._plan_at, 0, _ANY_WORK, first, 1, 1, 0, input.data_ptr(), ids, id_bytes, 0,
            0, 1, 0, EVEN, first, 0, out.data_ptr(), ids, self._width, self._type,
        )
        # fmt: on
        if (is_sampled := next(self._recent_ids.turns)) or bad_ids:
            self._note_plain(input, bad_ids, is_sampled)
        self._tally.ids += ids
        return out

    def bag(self, input: Tensor, offsets: Any, weights: Any, has_end: bool) -> Tensor | None:
        """Looks up the arguments of an `nn.EmbeddingBag`."""
        if offsets is None and (id_bytes := _index_bytes(input, 2)):
            bags, bags_at, bag_bytes, form = input.shape[0], 0, 0, EVEN
        elif (id_bytes := _index_bytes(input)) and (bag_bytes := _index_bytes(offsets)):
            bags, bags_at = offsets.numel() - has_end, offsets.data_ptr()
            form = OFFSETS if has_end else STARTS
        else:
            return None
        weights_at = 0 if weights is None or not self._is_weighted else _weights_at(weights, input)
        if bags < 1 or (weights is not None and not weights_at):
            return None
        out, first = self._empty(bags), self._firsts_at
        # fmt: off
        count, bad_ids = self._run(
            (input, offsets, weights, out), first, 1, bags, 0,
            input.data_ptr(), input.numel(), id_bytes, weights_at, bags_at, bags, bag_bytes, form,
            first, 0, out.data_ptr(), bags, self._width, self._type,
        )
        # fmt: on
        if count == MALFORMED:
            return None
        if (is_sampled := next(self._recent_ids.turns)) or bad_ids:
            self._note_plain(input, bad_ids, is_sampled)
        self._tally.ids += count
        return out

    def _note_plain(self, input: Tensor, bad_ids: int, is_sampled: bool) -> None:
        ids = input.numpy().ravel()
        batch = Bags(1, ids, None, np.array([0, len(ids)]), self._firsts[:1])
        self._books.note(batch, bad_ids, is_sampled)

    def _empty(self, height: int) -> Tensor:
        if height < self._large_height:
            return self._new_empty(height, self._width)
        return self._large.empty(height, self._width, self._dtype)

    def _match(self, keys: Sequence[str]) -> _Keys:
        key_of = self._books.reader.key_of(tuple(keys))
        is_one_each = len(keys) == len(key_of) == len(set(key_of.tolist()))
        self._keys = known = _Keys(keys[:], key_of, key_of.ctypes.data, is_one_each)
        return known

    def _expand(self, out: Tensor, known: _Keys, edges: "array[int]", inverse: Tensor) -> bool:
        (samples, width), keys = out.shape, len(edges) - 1
        if not (size := _index_bytes(inverse, 2)) or inverse.shape[0] != keys:
            return False
        outputs = self._outputs, known.address, self._firsts_at, edges.buffer_info()[0]
        place = out.data_ptr(), samples, width, self._dtype.itemsize
        return bool(compiled_expand()(*outputs, *place, inverse.data_ptr(), keys, size))


def _index_bytes(tensor: Tensor, dimensions: int = 1) -> int:
    """The size of a tensor's integers, or 0 unless compiled code can read them where they are."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.is_nested
    is_flat = is_plain and tensor.ndim == dimensions and tensor.is_contiguous()
    return _INDEX_BYTES.get(tensor.dtype, 0) if is_flat else 0


def _weights_at(weights: Tensor | None, ids: Tensor) -> int:
    """The address of the weights, or 0 unless compiled code can read one for each id there."""
    if type(weights) is not Tensor or weights.dtype is not torch.float32 or weights.is_nested:
        return 0
    is_flat = weights.is_cpu and weights.is_contiguous() and not weights.is_neg()
    return weights.data_ptr() if is_flat and weights.shape == ids.shape else 0
