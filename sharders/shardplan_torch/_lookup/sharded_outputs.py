"""Leaves the kernels' answers where they were made, as one `Sharded` per output."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from shardplan_torch._layout import Block, KernelLayout
from shardplan_torch._lookup.batch import Batch
from shardplan_torch._lookup.routed import Lookup
from shardplan_torch._lookup.routing import Answers, Share
from shardplan_torch._spmd.sharded import Sharded, Spread
from shardplan_torch._transfer import move


class Piece(NamedTuple):
    """What is known of a piece before any batch. It is part `part` of its kernel's answer."""

    kernel: KernelLayout
    part: int
    first_column: int
    columns: int
    by_rows: bool
    device: torch.device
    dtype: torch.dtype


class _Parts(NamedTuple):
    values: list[torch.Tensor]
    positions: dict[int, torch.Tensor]


class Pieces:
    """`pieces[output]`, `spreads[output]` and `divided[output]` hold for every batch."""

    def __init__(self, lookup: Lookup) -> None:
        self._outputs = lookup.outputs
        self._by_rows = lookup.router.by_rows.outputs
        self._numbers = {output: number for number, output in enumerate(self._by_rows.tolist())}
        self._dtype = lookup.dtype
        self._served: dict[Block, list[int]] = {}
        self.pieces: list[list[Piece]] = [[] for _ in self._outputs.all]
        for kernel in lookup.kernels:
            self._add_pieces(kernel, lookup.ranks[kernel.place].device)
        self.spreads = [self._arrange(pieces, lookup.device) for pieces in self.pieces]
        self._unaveraged = self._outputs.unaveraged(lookup.kernels[0])
        self.divided = [
            unaveraged and pieces[0].by_rows
            for unaveraged, pieces in zip(self._unaveraged, self.pieces, strict=True)
        ]

    def __call__(self, batch: Batch, answers: Answers) -> list[Sharded]:
        cut = self._cut_bags if self._outputs.module.pooled else self._cut_sequences
        parts = {share.kernel: cut(batch, share, answer) for share, answer in answers}
        return [self._sharded(output, batch, parts) for output in range(len(self.pieces))]

    def _add_pieces(self, kernel: KernelLayout, device: torch.device) -> None:
        part = 0
        for block in kernel.blocks:
            # A table's row shards in one block give one piece.
            served = dict.fromkeys(
                (o, s.shard.offsets[1]) for o, s in self._outputs.of_block(block)
            )
            self._served[block] = [output for output, _ in served]
            dtype = kernel.dtype if block.by_rows else self._dtype
            for output, column in served:
                piece = Piece(kernel, part, column, block.columns, block.by_rows, device, dtype)
                self.pieces[output].append(piece)
                part += 1

    def _arrange(self, pieces: list[Piece], device: torch.device) -> Spread:
        # Partial sums stay in the order of their kernels, in which the gathered form adds them.
        copies = pieces[0].kernel.copies
        pieces.sort(key=lambda p: copies.index(p.kernel.place) if copies else p.first_column)
        places = [(piece.kernel.place.device_group, piece.kernel.place.rank) for piece in pieces]
        if not pieces[0].by_rows:
            return Spread.split(0 if copies else 1, places, device)
        if self._outputs.module.pooled:
            return Spread.sums(places, device, self._dtype)
        return Spread.rows(places, device)

    def _cut_bags(self, batch: Batch, share: Share, answer: torch.Tensor) -> _Parts:
        slots = share.kernel.slots
        outputs = [output for block in share.kernel.blocks for output in self._served[block]]
        values = list(answer.unsafe_split_with_sizes([slot.columns for slot in slots], 1))
        for part, (slot, output) in enumerate(zip(slots, outputs, strict=True)):
            if slot.by_rows:
                break
            if self._unaveraged[output]:
                divisor = _divisor(batch, output)[share.samples]
                values[part].mul_(move(divisor.reciprocal(), answer.device))
            if answer.dtype is not self._dtype:
                values[part] = values[part].to(self._dtype)
        return _Parts(values, {})

    def _cut_sequences(self, batch: Batch, share: Share, answer: torch.Tensor) -> _Parts:
        if share.kernel.copies:
            batch = batch.samples(share.samples.start, share.samples.stop)
        counts = batch.counts.take(batch.key_of)
        firsts = np.concatenate(([0], counts.take(self._by_rows).cumsum()))
        sizes: list[int] = []
        positions: dict[int, torch.Tensor] = {}
        bounds = pairwise(share.job.offsets.tolist())
        for block, (start, stop) in zip(share.kernel.blocks, bounds, strict=True):
            if not block.by_rows:
                sizes += counts.take(self._served[block]).tolist()
                continue
            assert share.positions is not None
            whole_rows = len(answer) - len(share.positions)
            rising = share.positions[start - whole_rows : stop - whole_rows]
            starts = firsts.take([self._numbers[output] for output in self._served[block]])
            for first, mine in zip(
                starts, np.split(rising, rising.searchsorted(starts[1:])), strict=True
            ):
                positions[len(sizes)] = torch.from_numpy(mine - first)
                sizes.append(len(mine))
        return _Parts(list(answer.unsafe_split_with_sizes(sizes)), positions)

    def _sharded(self, output: int, batch: Batch, parts: dict[KernelLayout, _Parts]) -> Sharded:
        pieces, spread = self.pieces[output], self.spreads[output]
        values = [
            parts[piece.kernel].values[piece.part]
            if piece.kernel in parts
            # This copy of a data-parallel table had no samples.
            else torch.empty(0, piece.columns, dtype=piece.dtype, device=piece.device)
            for piece in pieces
        ]
        if self._outputs.module.pooled:
            divisor = _divisor(batch, output) if self.divided[output] else None
            return Sharded(values, spread, divisor=divisor)
        positions = [parts[p.kernel].positions[p.part] for p in pieces if p.by_rows]
        return Sharded(values, spread, positions)


def _divisor(batch: Batch, output: int) -> torch.Tensor:
    lengths = np.maximum(batch.lengths[batch.key_of[output]], 1)
    return torch.from_numpy(lengths.astype(np.float32)[:, None])
