"""What a sharded module needs of the engine behind it: a batch in, outputs out."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from shardplan._schema import RankId
from shardplan_torch._arguments import OnBadId
from shardplan_torch._counters import Tally
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.rows import TableRows
from shardplan_torch._ranks.protocol import Rank
from shardplan_torch._spmd.sharded import Sharded, Spread

Answer = TypeVar("Answer")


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


class Host(Protocol):
    """What the modules of one `shard` call share. It outlasts their engines."""

    gate: Gate
    tally: Tally
    is_updated: bool  # by `update_rows`

    @property
    def follows(self) -> bool:
        """Whether it applies what is published to its folder."""

    def follows_checkpoint_in(self, folder: Path) -> bool:
        """Whether that is this folder, and no new checkpoint has been saved there."""

    def look_up(self, work: Callable[..., Answer], *arguments: Any) -> Answer:
        """Runs and counts a lookup, inside the gate. Only there may `work` read and call an engine.
        It is run again if the model must first catch up with its workers."""


class Engine(Protocol):
    """One module's lookups under one plan. Its attributes never change, and threads may share it.

    `reload` replaces a module's `engine` while it holds the gate alone.
    """

    host: Host
    plan_id: str
    outputs: Outputs  # their keys, widths and tables, and the module's description
    device: torch.device  # of gathered values, lengths and ids
    dtype: torch.dtype  # of gathered values
    ranks: Mapping[RankId, Rank]  # those that hold shards of this module
    sharded_layouts: Sequence[ShardedLayout]  # one per output, or none where they are gathered
    need_indices: bool
    on_bad_id: OnBadId  # an id that is not refused adds to the counter `bad_ids`
    rows: TableRows  # reads and updates the tables; a lookup sees all of an update or none

    def __call__(
        self, keys: Sequence[str], values: Tensor, lengths: Tensor, weights: Tensor | None
    ) -> LookupResult:
        """Looks up a `KeyedJaggedTensor`'s fields, which are unchecked and on any device.

        `keys` come in any order, and those that no table reads are ignored. `values` has the ids,
        and `lengths` has one bag per key and sample, key by key. `weights` has one per id, and
        only a weighted module reads it. None of them is changed. The result's lengths and ids are
        int32 where the batch's are, and otherwise int64.

        Raises `BatchError` for a malformed batch, and `RankDownError` if it needs a rank that is
        down.
        """
