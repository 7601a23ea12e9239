"""Leaves the kernels' answers where they were made, as one `Sharded` per output."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardplan._schema import RankId
from shardplan_torch._fused.slots import Bags
from shardplan_torch._layout import OUTPUT_DTYPES, KernelLayout
from shardplan_torch._lookup.merging import Answers
from shardplan_torch._lookup.outputs import Outputs, Piece
from shardplan_torch._lookup.results import ShardedLayout
from shardplan_torch._lookup.routing import Share
from shardplan_torch._ranks.protocol import Rank
from shardplan_torch._rows.quantize import rounded
from shardplan_torch._spmd.gather import ROWS, SUMS, TILES
from shardplan_torch._spmd.sharded import Sharded, Spread, dtype_name
from shardplan_torch._transfer import move


class _PieceOrigin(NamedTuple):
    """Where one piece of an output comes from: it is piece `number` of its kernel's answer."""

    kernel: KernelLayout
    number: int
    piece: Piece


class PieceMaker:
    """Makes a `Sharded` for each output from views of the kernels' answers."""

    def __init__(
        self,
        kernels: Sequence[KernelLayout],
        outputs: Outputs,
        ranks: Mapping[RankId, Rank],
        device: torch.device,
    ) -> None:
        self._outputs = outputs
        self._dtype = OUTPUT_DTYPES[outputs.module.output_dtype]
        self._pieces = {kernel: outputs.pieces(kernel) for kernel in kernels}
        self._sources: list[list[_PieceOrigin]] = [[] for _ in outputs.all]
        for kernel, pieces in self._pieces.items():
            for number, piece in enumerate(pieces):
                self._sources[piece.output].append(_PieceOrigin(kernel, number, piece))
        self.layouts = [self._lay_out(sources, ranks, str(device)) for sources in self._sources]

    def __call__(self, batch: Bags, answers: Answers) -> tuple[list[Sharded], int]:
        """The outputs, in the form that a merger gives them."""
        values, positions = {}, {}
        for share, answer in answers:
            if self._outputs.module.pooled:
                values[share.kernel] = self._bags(batch, share, answer)
            else:
                heights = share.heights.tolist()
                values[share.kernel] = list(answer.unsafe_split_with_sizes(heights))
                places = torch.from_numpy(share.positions)
                positions[share.kernel] = places.unsafe_split_with_sizes(heights)
        made = []
        for output, (spread, forms, divided) in enumerate(self.layouts):
            sources = self._sources[output]
            pieces = [
                values[kernel][number]
                if kernel in values
                # This copy of a data-parallel table had no samples.
                else torch.empty(0, columns, dtype=dtype, device=device)
                for (kernel, number, _), (columns, dtype, device) in zip(
                    sources, forms, strict=True
                )
            ]
            rows = [positions[k][number] for k, number, _ in sources] if spread.kind == ROWS else []
            made.append(Sharded(pieces, spread, rows, _divisor(batch, output) if divided else None))
        return made, 0

    def _lay_out(
        self, sources: list[_PieceOrigin], ranks: Mapping[RankId, Rank], device: str
    ) -> ShardedLayout:
        kernel, _, piece = sources[0]
        # Partial sums stay in the order of their kernels, in which the merger adds them.
        copies = kernel.copies
        sources.sort(key=lambda s: copies.index(s.kernel.place) if copies else s.piece.first_column)
        places = tuple((s.kernel.place.device_group, s.kernel.place.rank) for s in sources)
        if not piece.by_rows:
            grid = (len(places), 1) if copies else (1, len(places))
            spread = Spread(TILES, places, device, grid=grid, tiles=tuple(range(len(places))))
        elif self._outputs.module.pooled:
            spread = Spread(SUMS, places, device, dtype_name(self._dtype))
        else:
            spread = Spread(ROWS, places, device)
        dtype = kernel.dtype if piece.by_rows else self._dtype
        forms = tuple((s.piece.columns, dtype, ranks[s.kernel.place].device) for s in sources)
        divided = piece.by_rows and self._outputs.is_unaveraged(piece.output, kernel)
        return ShardedLayout(spread, forms, divided)

    def _bags(self, batch: Bags, share: Share, answer: torch.Tensor) -> list[torch.Tensor]:
        """A pooled answer's pieces. All but partial sums are finished."""
        pieces = self._pieces[share.kernel]
        values = list(answer.unsafe_split_with_sizes([piece.columns for piece in pieces], 1))
        for number, piece in enumerate(pieces):
            if piece.by_rows:
                break
            if self._outputs.is_unaveraged(piece.output, share.kernel):
                divisor = _divisor(batch, piece.output)[share.samples]
                values[number].mul_(move(divisor.reciprocal(), answer.device))
            values[number] = rounded(values[number], self._dtype)
        return values


def _divisor(batch: Bags, output: int) -> torch.Tensor:
    first = batch.key_of[output] * batch.size
    lengths = np.diff(batch.offsets[first : first + batch.size + 1])
    return torch.from_numpy(np.maximum(lengths, 1).astype(np.float32)[:, None])
