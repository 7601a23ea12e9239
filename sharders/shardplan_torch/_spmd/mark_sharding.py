"""`mark_sharding`: splitting and replicating an activation over a mesh."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, is_concrete_int

from shardplan import ShardingError
from shardplan._xla import Slices, coordinates, mesh_sharding, read_tiling, tile_bounds, tile_of
from shardplan_torch._spmd.gather import TILES, tile_view
from shardplan_torch._spmd.mesh import Mesh, PartitionSpec, split_axes
from shardplan_torch._spmd.sharded import Sharded, Spread, frame_of


def mark_sharding(tensor: Tensor | Sharded, mesh: Mesh, partition_spec: PartitionSpec) -> Sharded:
    """Copy a tensor to a mesh's ranks, in one piece for each, in mesh order.

    The spec has an entry for each dimension: a mesh axis by index or name, a tuple of axes, or
    None. The tensor is replicated over the axes left unused. A `Sharded` that already lies so is
    returned as it is, and any other is gathered first.
    """
    if not isinstance(tensor, Tensor | Sharded):
        raise ShardingError(f"only a tensor or a Sharded can be marked, not {type(tensor)}")
    if not isinstance(mesh, Mesh):
        raise ShardingError(f"the mesh must be a Mesh, not {type(mesh)}")
    axes = split_axes(mesh, partition_spec, len(tensor.shape))
    if isinstance(tensor, Tensor):
        return _split(tensor, mesh, axes, str(tensor.device), None)
    device = tensor._spread.device
    if _lies_as(tensor, _spread(mesh, axes, device), mesh):
        return tensor
    is_whole = tensor.layout in ("single", "replicated")
    return _split(
        tensor.pieces[0] if is_whole else tensor.full(), mesh, axes, device, tensor.lengths
    )


def _spread(mesh: Mesh, axes: list[list[int]], device: str) -> Spread:
    grid, tiles = _tiling(_by_position(mesh, axes), len(axes), len(mesh.ranks))
    ranks = _pinned(mesh.ranks)
    places = tuple((mesh.device_group, rank) for rank in ranks)
    sharding = _sharding(_pinned(mesh.shape), axes, ranks)
    return Spread(TILES, places, device, None, grid, tiles, sharding)


def _by_position(mesh: Mesh, axes: list[list[int]]) -> str:
    """The XLA string whose numbers are positions in the mesh, and not ranks."""
    sharding: str = _sharding(_pinned(mesh.shape), axes, list(range(len(mesh.ranks))))
    return sharding


def _pinned(numbers: Sequence[int]) -> list[int]:
    """The numbers as constants. `index` pins an int that dynamo would otherwise treat as a size
    that varies."""
    return [operator.index(number) for number in numbers]


# Dynamo runs these two while it traces, and keeps their results as constants.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _sharding(mesh_shape: Sequence[int], axes: list[list[int]], ranks: Sequence[int]) -> str:
    return mesh_sharding(mesh_shape, axes, ranks)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _tiling(sharding: str, dimensions: int, ranks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    grid, tiles = read_tiling(sharding, dimensions, ranks)
    return tuple(grid), tuple(tiles[rank] for rank in range(ranks))


def _lies_as(value: Sharded, spread: Spread, mesh: Mesh) -> bool:
    held = value._spread
    if (held.places, held.grid, held.tiles) != (spread.places, spread.grid, spread.tiles):
        return False
    if tuple(piece.device for piece in value.pieces) != mesh.devices:
        return False
    return value._frame is not None or all(
        guard_or_false(size == stop - start)
        for piece, tile in zip(value.pieces, held.tiles, strict=True)
        for size, count, (start, stop) in zip(
            piece.shape, held.grid, tile_of(value.shape, held.grid, tile), strict=True
        )
        if count > 1
    )


def _split(
    tensor: Tensor, mesh: Mesh, axes: list[list[int]], device: str, lengths: Tensor | None
) -> Sharded:
    pieces = _mark(tensor, _by_position(mesh, axes), ",".join(map(str, mesh.devices)))
    return Sharded(
        pieces, _spread(mesh, axes, device), lengths=lengths, frame=frame_of(tensor.shape)
    )


def _slices_by_rank(shape: Sequence[int], sharding: str, ranks: int) -> list[Slices]:
    grid, tiles = _tiling(sharding, len(shape), ranks)
    return [tile_of(shape, grid, tile) for tile in tiles]


@torch.library.custom_op("shardplan::mark_sharding", mutates_args=())
def _mark(tensor: Tensor, sharding: str, devices: str) -> list[Tensor]:
    """The pieces under an XLA string, whose numbers are positions in `devices`: "cuda:0,cuda:1"."""
    slices = _slices_by_rank(tensor.shape, sharding, len(devices.split(",")))
    # An op may not return its input, so even a piece that is all of it is a copy.
    return [
        tile_view(tensor, spans).to(
            device,
            non_blocking=tensor.is_cuda and device != "cpu",
            copy=True,
            memory_format=torch.contiguous_format,
        )
        for spans, device in zip(slices, devices.split(","), strict=True)
    ]


@_mark.register_fake
def _(tensor: Tensor, sharding: str, devices: str) -> list[Tensor]:
    grid, tiles = _tiling(sharding, tensor.dim(), len(devices.split(",")))
    sizes = [_tile_sizes(size, count) for size, count in zip(tensor.shape, grid, strict=True)]
    return [
        tensor.new_empty(
            [sizes[d][at] for d, at in enumerate(coordinates(tile, grid))], device=device
        )
        for tile, device in zip(tiles, devices.split(","), strict=True)
    ]


def _tile_sizes(size: int, count: int) -> Sequence[int | torch.SymInt]:
    if count == 1:
        return [size]
    if is_concrete_int(size):
        return [
            stop - start for start, stop in (tile_bounds(int(size), count, i) for i in range(count))
        ]
    # Given the formula, torch would guard on each tile being empty or of one row, and recompile.
    return [torch.library.get_ctx().new_dynamic_size() for _ in range(count)]


@torch.library.custom_op("shardplan::mark_sharding_backward", mutates_args=())
def _add_back(grads: list[Tensor], shape: list[int], sharding: str, device: torch.device) -> Tensor:
    total = grads[0].new_zeros(shape, device=device)
    for grad, spans in zip(grads, _slices_by_rank(shape, sharding, len(grads)), strict=True):
        tile_view(total, spans).add_(grad.to(device))
    return total


@_add_back.register_fake
def _(grads: list[Tensor], shape: list[int], sharding: str, device: torch.device) -> Tensor:
    return grads[0].new_empty(shape, device=device)


def _keep(ctx: Any, inputs: tuple[Tensor, str, str], output: list[Tensor]) -> None:
    tensor, sharding, _ = inputs
    ctx.source = (tensor.shape, sharding, tensor.device)


# Outside `no_grad`, torch.compile traces the backward of everything after a dense layer.
_mark.register_autograd(
    lambda ctx, grads: (_add_back(grads, *ctx.source), None, None), setup_context=_keep
)
