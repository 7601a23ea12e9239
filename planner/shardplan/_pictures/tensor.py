"""An activation's pieces, or what an XLA sharding string does to a shape."""

from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from rich.console import RenderableType

from shardplan._errors import ShardingError
from shardplan._pictures.facts import LAYOUTS, host_numbers
from shardplan._pictures.grid import Grid, GridTile
from shardplan._pictures.picture import Picture, titled
from shardplan._pictures.words import counted, printable
from shardplan._schema import Plan
from shardplan._xla import MAX_DEVICES, REPLICATED, Slices, read_tiling, tile_slices


@runtime_checkable
class Tiled(Protocol):
    """What is drawn of a `shardplan_torch.Sharded`, which the planner may not import."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def layout(self) -> str: ...
    @property
    def sharding(self) -> str | None: ...
    @property
    def tiles(self) -> Sequence[tuple[str, int, Slices, int]]: ...


def sharded_picture(value: Tiled, plan: Plan | None = None, everything: bool = False) -> Picture:
    """A `Sharded` knows its ranks. Their hosts are in the plan."""
    hosts = host_numbers(plan.request.topology) if plan else {}
    tiles = [
        GridTile(group, rank, slices, hosts.get((group, rank)), size)
        for group, rank, slices, size in value.tiles
    ]
    if plan and (lost := next((tile for tile in tiles if tile.host is None), None)):
        raise ShardingError(f"the plan has no rank {lost.rank} of {lost.group!r}, as a piece does")
    details = [LAYOUTS.get(value.layout, value.layout), value.sharding or "no XLA string is exact"]
    grid = Grid(tuple(value.shape), tiles, partial=value.layout == "partial")
    return _picture("Sharded", details, grid, everything)


def sharding_picture(
    sharding: str,
    shape: Sequence[int] | None,
    devices: Sequence[int] | None,
    local_world_size: int | None,
    everything: bool,
) -> Picture:
    """Without a `shape`, the grid's rows and columns are the string's tiles."""
    if local_world_size is not None and local_world_size < 1:
        raise ShardingError(f"local_world_size must be at least 1, not {local_world_size}")
    text, shaped = printable(" ".join(sharding.split())), shape is not None
    if shape is None:
        if devices is None and "".join(sharding.split()) == REPLICATED:
            return Picture(lambda _: iter([titled("Tiles [1]", "a copy on every device", text)]))
        shape = read_tiling(sharding, None, MAX_DEVICES)[0] or [1]
    tiles = [
        GridTile("device", device, slices, device // local_world_size if local_world_size else None)
        for device, slices in tile_slices(sharding, shape, devices).items()
    ]
    grid, details = Grid(tuple(shape), tiles, sized=shaped), [counted(len(tiles), "device"), text]
    return _picture("Tensor" if shaped else "Tiles", details, grid, everything)


def _picture(name: str, details: list[str], grid: Grid, everything: bool) -> Picture:
    def draw(width: int) -> Iterator[RenderableType]:
        yield titled(f"{name} [{', '.join(map(str, grid.shape))}]", *details)
        yield from grid.draw(width, everything)

    return Picture(draw)
