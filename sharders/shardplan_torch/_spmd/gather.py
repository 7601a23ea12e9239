"""Joining pieces into one tensor. It is an op so that compiled code counts its gathers too."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan._xla import coordinates
from shardplan_torch._counters import count
from shardplan_torch._rows.quantize import rounded
from shardplan_torch._transfer import move

# Pieces are tiles of a grid; or partial sums, added in order in FP32 and divided by any divisor;
# or some rows each, with their positions.
TILES, SUMS, ROWS = "tiles", "sums", "rows"


def tile_edges(pieces: Sequence[Tensor], grid: Sequence[int]) -> list[list[int]]:
    """Where each dimension is cut, from 0 to its size, given a grid's tiles in row-major order."""
    edges = []
    for dim, tiles in enumerate(grid):
        stride = math.prod(grid[dim + 1 :])
        cuts = [0]
        for index in range(tiles):
            cuts.append(cuts[-1] + pieces[index * stride].shape[dim])
        edges.append(cuts)
    return edges


def tile_spans(edges: Sequence[Sequence[int]], index: int) -> list[tuple[int, int]]:
    place = coordinates(index, [len(cuts) - 1 for cuts in edges])
    return [(cuts[at], cuts[at + 1]) for cuts, at in zip(edges, place, strict=True)]


def tile_view(tensor: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor:
    for dim, (start, stop) in enumerate(spans):
        tensor = tensor.narrow(dim, start, stop - start)
    return tensor


def gather(
    pieces: Sequence[Tensor],
    kind: str,
    grid: Sequence[int],
    positions: Sequence[Tensor],
    divisor: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """A new tensor on `device`, made of tiles, of partial sums, or of rows with their positions."""
    count(gathers=1, gathered_bytes=sum(piece.nbytes for piece in pieces))
    if kind == SUMS:
        return rounded(_add(pieces, divisor, device), dtype)
    if kind == ROWS:
        whole = torch.zeros(shape, dtype=dtype, device=device)
        for piece, rows in zip(pieces, positions, strict=True):
            whole[move(rows, device)] = move(piece, device).to(dtype)
        return whole
    whole = torch.empty(shape, dtype=dtype, device=device)
    edges = tile_edges(pieces, grid)
    for index, piece in enumerate(pieces):
        tile_view(whole, tile_spans(edges, index)).copy_(move(piece, device))
    return whole


def _add(pieces: Sequence[Tensor], divisor: Tensor | None, device: torch.device) -> Tensor:
    first = pieces[0]
    narrow = first.is_floating_point() and first.element_size() < 4
    total = torch.empty(first.shape, dtype=torch.float32 if narrow else first.dtype, device=device)
    total.copy_(move(first, device))
    for piece in pieces[1:]:
        total += move(piece, device)
    # FBGEMM rounds a mean as a product with the reciprocal.
    return total if divisor is None else total * move(divisor.reciprocal(), device)


gather_op = torch.library.custom_op("shardplan::gather", gather, mutates_args=())


@gather_op.register_fake
def _(pieces: Any, kind: Any, grid: Any, positions: Any, divisor: Any, *result: Any) -> Tensor:
    shape, dtype, device = result
    return torch.empty(shape, dtype=dtype, device=device)


def _is_tensor_list(value: object) -> bool:
    # An empty list counts, as it does for torch.
    return isinstance(value, list) and all(isinstance(item, Tensor) for item in value)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    pieces, ctx.kind, grid, ctx.positions, ctx.divisor, *_ = inputs
    ctx.no_grads = [[None] * len(given) if _is_tensor_list(given) else None for given in inputs[1:]]
    ctx.edges = tile_edges(pieces, grid)
    ctx.forms = [(piece.device, piece.dtype) for piece in pieces]


def _scatter(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    if ctx.kind == SUMS:
        parts = [grad if ctx.divisor is None else grad / ctx.divisor.to(grad)] * len(ctx.forms)
    elif ctx.kind == ROWS:
        parts = [grad[rows.to(grad.device)] for rows in ctx.positions]
    else:
        parts = [tile_view(grad, tile_spans(ctx.edges, index)) for index in range(len(ctx.forms))]
    grads = [part.to(*form) for part, form in zip(parts, ctx.forms, strict=True)]
    return grads, *ctx.no_grads


# Outside `no_grad`, torch.compile traces the backward of everything after a dense layer.
gather_op.register_autograd(_scatter, setup_context=_keep)
