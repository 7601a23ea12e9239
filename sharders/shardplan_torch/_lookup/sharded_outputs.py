"""Leaves the kernels' answers where they were made, as one `Sharded` per output."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from shardplan._schema import RankId
from shardplan_torch._layout import OUTPUT_DTYPES, KernelLayout, Stack
from shardplan_torch._lookup.batch import Array, Batch
from shardplan_torch._lookup.engine import ShardedLayout
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.routing import Answers, Share
from shardplan_torch._ranks.protocol import Rank
from shardplan_torch._spmd.gather import ROWS, SUMS, TILES
from shardplan_torch._spmd.sharded import Sharded, Spread, dtype_name
from shardplan_torch._transfer import move


class _Piece(NamedTuple):
    """Where one piece of an output comes from: part number `part` of its kernel's answer."""

    kernel: KernelLayout
    part: int
    first_column: int
    columns: int
    by_rows: bool
    device: torch.device
    dtype: torch.dtype


class _CutAnswer(NamedTuple):
    """A kernel's answer as its parts, with the positions of those that hold only some rows."""

    values: list[torch.Tensor]
    positions: dict[int, torch.Tensor]


class ShardedMerge:
    """Makes a `Sharded` for each output from views of the kernels' answers."""

    def __init__(
        self,
        kernels: Sequence[KernelLayout],
        outputs: Outputs,
        by_rows: Array,
        ranks: Mapping[RankId, Rank],
        device: torch.device,
    ) -> None:
        self._outputs = outputs
        self._by_rows = by_rows
        self._numbers = {output: number for number, output in enumerate(by_rows.tolist())}
        self._dtype = OUTPUT_DTYPES[outputs.module.output_dtype]
        self._unaveraged = outputs.unaveraged(kernels[0])
        self._served: dict[Stack, list[int]] = {}
        self._pieces: list[list[_Piece]] = [[] for _ in outputs.all]
        for kernel in kernels:
            self._add_pieces(kernel, ranks[kernel.place].device)
        self.layouts = [
            ShardedLayout(
                self._arrange(pieces, str(device)),
                tuple((piece.columns, piece.dtype, piece.device) for piece in pieces),
                divided=unaveraged and pieces[0].by_rows,
            )
            for pieces, unaveraged in zip(self._pieces, self._unaveraged, strict=True)
        ]

    def __call__(self, batch: Batch, answers: Answers) -> list[Sharded]:
        cut = self._cut_bags if self._outputs.module.pooled else self._cut_sequences
        parts = {share.kernel: cut(batch, share, answer) for share, answer in answers}
        return [self._sharded(output, batch, parts) for output in range(len(self._pieces))]

    def _add_pieces(self, kernel: KernelLayout, device: torch.device) -> None:
        part = 0
        for stack in kernel.stacks:
            # A table's row shards in one stack give one piece.
            served = dict.fromkeys(
                (o, s.shard.offsets[1]) for o, s in self._outputs.of_stack(stack)
            )
            self._served[stack] = [output for output, _ in served]
            dtype = kernel.dtype if stack.by_rows else self._dtype
            for output, column in served:
                piece = _Piece(kernel, part, column, stack.columns, stack.by_rows, device, dtype)
                self._pieces[output].append(piece)
                part += 1

    def _arrange(self, pieces: list[_Piece], device: str) -> Spread:
        # Partial sums stay in the order of their kernels, in which the gathered form adds them.
        copies = pieces[0].kernel.copies
        pieces.sort(key=lambda p: copies.index(p.kernel.place) if copies else p.first_column)
        places = tuple((p.kernel.place.device_group, p.kernel.place.rank) for p in pieces)
        if not pieces[0].by_rows:
            grid = (len(places), 1) if copies else (1, len(places))
            return Spread(TILES, places, device, grid=grid, tiles=tuple(range(len(places))))
        if self._outputs.module.pooled:
            return Spread(SUMS, places, device, dtype_name(self._dtype))
        return Spread(ROWS, places, device)

    def _cut_bags(self, batch: Batch, share: Share, answer: torch.Tensor) -> _CutAnswer:
        slots = share.kernel.slots
        outputs = [output for stack in share.kernel.stacks for output in self._served[stack]]
        values = list(answer.unsafe_split_with_sizes([slot.columns for slot in slots], 1))
        for part, (slot, output) in enumerate(zip(slots, outputs, strict=True)):
            if slot.by_rows:
                break
            if self._unaveraged[output]:
                divisor = _divisor(batch, output)[share.samples]
                values[part].mul_(move(divisor.reciprocal(), answer.device))
            if answer.dtype is not self._dtype:
                values[part] = values[part].to(self._dtype)
        return _CutAnswer(values, {})

    def _cut_sequences(self, batch: Batch, share: Share, answer: torch.Tensor) -> _CutAnswer:
        if share.kernel.copies:
            batch = batch.samples(share.samples.start, share.samples.stop)
        counts = batch.counts.take(batch.key_of)
        firsts = np.concatenate(([0], counts.take(self._by_rows).cumsum()))
        sizes: list[int] = []
        positions: dict[int, torch.Tensor] = {}
        bounds = pairwise(share.job.offsets.tolist())
        for stack, (start, stop) in zip(share.kernel.stacks, bounds, strict=True):
            if not stack.by_rows:
                sizes += counts.take(self._served[stack]).tolist()
                continue
            assert share.positions is not None
            whole_rows = len(answer) - len(share.positions)
            rising = share.positions[start - whole_rows : stop - whole_rows]
            starts = firsts.take([self._numbers[output] for output in self._served[stack]])
            for first, mine in zip(
                starts, np.split(rising, rising.searchsorted(starts[1:])), strict=True
            ):
                positions[len(sizes)] = torch.from_numpy(mine - first)
                sizes.append(len(mine))
        return _CutAnswer(list(answer.unsafe_split_with_sizes(sizes)), positions)

    def _sharded(self, output: int, batch: Batch, parts: dict[KernelLayout, _CutAnswer]) -> Sharded:
        pieces, (spread, _, divided) = self._pieces[output], self.layouts[output]
        values = [
            parts[piece.kernel].values[piece.part]
            if piece.kernel in parts
            # This copy of a data-parallel table had no samples.
            else torch.empty(0, piece.columns, dtype=piece.dtype, device=piece.device)
            for piece in pieces
        ]
        if self._outputs.module.pooled:
            divisor = _divisor(batch, output) if divided else None
            return Sharded(values, spread, divisor=divisor)
        positions = [parts[p.kernel].positions[p.part] for p in pieces if p.by_rows]
        return Sharded(values, spread, positions)


def _divisor(batch: Batch, output: int) -> torch.Tensor:
    lengths = np.maximum(batch.lengths[batch.key_of[output]], 1)
    return torch.from_numpy(lengths.astype(np.float32)[:, None])
