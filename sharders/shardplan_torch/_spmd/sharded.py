"""A tensor whose pieces stay on the ranks that made them."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from shardplan import ShardingError
from shardplan._pictures.tensor import sharded_picture
from shardplan._xla import exact_sharding
from shardplan_torch._spmd.gather import (
    ROWS,
    SUMS,
    TILES,
    gather,
    gather_op,
    tile_edges,
    tile_spans,
)


class Spread(NamedTuple):
    """The rule by which pieces make up a tensor. It holds no sizes, so one serves every batch."""

    kind: str  # TILES, SUMS or ROWS
    places: tuple[tuple[str, int], ...]  # each piece's (device group, rank)
    device: str  # where the whole tensor goes
    dtype: str | None = None  # the whole tensor's, if not the pieces'
    grid: tuple[int, ...] = ()  # how many tiles each dimension has
    tiles: tuple[int, ...] = ()  # each piece's tile, in row-major order; copies repeat one
    sharding: str | None = None  # set by a mesh, whose cuts are XLA's at every size


class Tile(NamedTuple):
    """Where one piece is, and the `(start, stop)` that it spans in each dimension."""

    device_group: str
    rank: int
    slices: list[tuple[int, int]]
    bytes: int


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def frame_of(shape: Sequence[int]) -> Tensor:
    """A shape as a tensor of no bytes, which a graph can pass around while its sizes vary."""
    return torch.empty((*shape, 0), dtype=torch.float32, device="cpu")


class Sharded:
    """A tensor in `pieces`, each on its rank's device. Only `full()` joins them.

    Lookups with `output="sharded"` and `mark_sharding` make these. For a sequence collection the
    tensor is a `JaggedTensor`'s values, and `lengths` goes with it.
    """

    def __init__(
        self,
        pieces: Sequence[Tensor],
        spread: Spread,
        positions: Sequence[Tensor] = (),
        divisor: Tensor | None = None,
        lengths: Tensor | None = None,
        frame: Tensor | None = None,
    ) -> None:
        self.pieces = list(pieces)
        self.positions = list(positions)
        self.lengths = lengths
        self._spread = spread
        self._divisor = divisor
        # The whole shape. Only tiles that XLA's rule cuts, whatever the size, come with one.
        self._frame = frame

    @property
    def shape(self) -> torch.Size:
        """The shape of `full()`."""
        if self._frame is not None:
            return self._frame.shape[:-1]
        first = self.pieces[0].shape
        if self._spread.kind == SUMS:
            return first
        if self._spread.kind == ROWS:
            return torch.Size([sum(piece.shape[0] for piece in self.pieces), *first[1:]])
        return torch.Size([cuts[-1] for cuts in tile_edges(self._distinct(), self._spread.grid)])

    @property
    def dtype(self) -> torch.dtype:
        """The type of `full()`. Partial sums may be held in a wider one."""
        name = self._spread.dtype
        return self.pieces[0].dtype if name is None else getattr(torch, name)

    @property
    def layout(self) -> str:
        """`single`, `shard_columns`, `shard_batch`, `partial`, `replicated` or `tiled`."""
        if self._spread.kind != TILES:
            return "partial"
        cut = [dim for dim, tiles in enumerate(self._spread.grid) if tiles > 1]
        if not cut:
            return "single" if len(self.pieces) == 1 else "replicated"
        if cut == [0]:
            return "shard_batch"
        return "shard_columns" if cut == [len(self._spread.grid) - 1] else "tiled"

    @property
    def tiles(self) -> list[Tile]:
        """Each piece's place, as plain data. A partial piece spans the whole tensor."""
        spread = self._spread
        if spread.kind == TILES:
            edges = tile_edges(self._distinct(), spread.grid)
            spans = [tile_spans(edges, tile) for tile in spread.tiles]
        else:
            spans = [[(0, size) for size in self.shape] for _ in self.pieces]
        return [
            Tile(group, rank, slices, piece.nbytes)
            for (group, rank), slices, piece in zip(spread.places, spans, self.pieces, strict=True)
        ]

    @property
    def sharding(self) -> str | None:
        """The XLA string, whose numbers are ranks, or None where no string is exact.

        None is for partial pieces, cuts other than XLA's own, several pieces on one rank, and
        ranks in several device groups.
        """
        if self._spread.sharding is not None or self._spread.kind != TILES:
            return self._spread.sharding
        return exact_sharding(self.shape, [tile[:3] for tile in self.tiles], world_size=0)

    def full(self) -> Tensor:
        """The whole tensor, newly made on the output device. Each call counts as one gather."""
        spread = self._spread
        join = gather_op if torch.compiler.is_compiling() else gather
        whole: Tensor = join(
            self._distinct(),
            spread.kind,
            spread.grid,
            self.positions,
            self._divisor,
            self.shape,
            self.dtype,
            torch.device(spread.device),
        )
        return whole

    def partial(self, terms: Sequence[Tensor]) -> "Sharded":
        """The sum of `terms`, one for each piece and on its rank, not yet added up."""
        terms = list(terms)
        if len(terms) != len(self.pieces):
            raise ShardingError(f"{len(terms)} terms for {len(self.pieces)} pieces")
        for term in terms:
            if not isinstance(term, Tensor):
                raise ShardingError(f"a term is a tensor, not a {type(term).__name__}")
            if term.shape != terms[0].shape or term.dtype != terms[0].dtype:
                raise ShardingError(
                    f"the terms of a sum must agree: {list(terms[0].shape)} of {terms[0].dtype} "
                    f"and {list(term.shape)} of {term.dtype}"
                )
        spread = Spread(SUMS, self._spread.places, self._spread.device)
        return Sharded(terms, spread, lengths=self.lengths)

    def _as(self, dtype: torch.dtype) -> "Sharded":
        """This tensor in another type. Partial sums keep theirs until they are added up."""
        is_summed = self._spread.kind == SUMS
        pieces = self.pieces if is_summed else [piece.to(dtype) for piece in self.pieces]
        spread = self._spread._replace(dtype=str(dtype).removeprefix("torch."))
        return Sharded(pieces, spread, self.positions, self._divisor, self.lengths, self._frame)

    def _distinct(self) -> list[Tensor]:
        """One copy of each tile, in row-major order; or every partial piece."""
        spread = self._spread
        if spread.kind != TILES:
            return self.pieces
        return [self.pieces[spread.tiles.index(tile)] for tile in range(math.prod(spread.grid))]

    def __rich__(self) -> Any:
        return sharded_picture(self)

    def _repr_html_(self) -> str:
        return sharded_picture(self).html()

    def __repr__(self) -> str:
        if not all(isinstance(piece, Tensor) for piece in self.pieces):
            return f"Sharded({self.pieces})"  # a tree map may leave anything in place of a piece
        return f"Sharded({list(self.shape)}, {self.layout}, on {list(self._spread.places)})"


_OPTIONAL = ("_divisor", "lengths", "_frame")
_Context = tuple[Spread, tuple[str, ...]]


def _flatten_with_keys(value: Sharded) -> tuple[list[tuple[Any, Any]], _Context]:
    names = ("pieces", "positions", *(n for n in _OPTIONAL if getattr(value, n) is not None))
    children = [(pytree.GetAttrKey(name), getattr(value, name)) for name in names]
    return children, (value._spread, names)


def _flatten(value: Sharded) -> tuple[list[Any], _Context]:
    children, context = _flatten_with_keys(value)
    return [child for _, child in children], context


def _unflatten(children: Any, context: _Context) -> Sharded:
    spread, names = context
    fields = {name.lstrip("_"): child for name, child in zip(names, children, strict=True)}
    return Sharded(spread=spread, **fields)


def _load_context(text: str) -> _Context:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    fields, names = json.loads(text)
    return Spread(*frozen(fields)), tuple(names)


pytree.register_pytree_node(
    Sharded,
    _flatten,
    _unflatten,
    serialized_type_name="shardplan_torch.Sharded",
    to_dumpable_context=json.dumps,
    from_dumpable_context=_load_context,
    flatten_with_keys_fn=_flatten_with_keys,
)
