"""What an engine gives for a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardplan_torch._spmd.sharded import Sharded, Spread


class LookupResult(NamedTuple):
    """One batch's outputs, in the order of `Engine.outputs`. A field that does not apply is empty.

    The caller owns the tensors. They may be views of one another, and never of the batch.
    """

    # Gathered: one `[samples, all widths]` for bags, or `[ids, width]` per output for sequences.
    values: Sequence[Tensor] = ()
    sharded: Sequence[Sharded] = ()  # instead of `values`, if the engine has `sharded_layouts`
    lengths: Sequence[Tensor] = ()  # for sequences: `[samples]` per output, also in its `Sharded`
    ids: Sequence[Tensor] = ()  # for gathered sequences with `need_indices`: the ids as given


class ShardedLayout(NamedTuple):
    """How one sharded output is made of pieces. It holds for every batch."""

    spread: Spread
    pieces: tuple[tuple[int, torch.dtype, torch.device], ...]  # each one's columns, type, device
    divided: bool  # the pieces are partial sums of a mean, so they come with a divisor
