"""XLA sharding strings: read into slices, and written where they are exact.

A string holds tile counts and no sizes. XLA gives every tile `ceil(size / count)` elements and
lets the last ones run short, so that is the only uneven split that a string can stand for.
"""

import math
import operator
import re
from collections.abc import Iterable, Sequence

import numpy as np

from shardplan._errors import ShardingError
from shardplan._schema import TablePlacement

Slices = list[tuple[int, int]]
Tiling = tuple[list[int], dict[int, int]]

REPLICATED = "{replicated}"
# A few characters of the iota form can ask for any number of devices.
MAX_DEVICES = 1 << 16
MAX_DIMENSIONS = 32

_NUMBERS = r"[0-9]{1,9}(?:,[0-9]{1,9})*"
_MAXIMAL = re.compile(r"\{maximal device=([0-9]{1,9})\}")
_TILED = re.compile(
    rf"\{{devices=\[(?P<counts>{_NUMBERS})\]"
    rf"(?:(?P<list>{_NUMBERS})|<=\[(?P<iota>{_NUMBERS})\](?:T\((?P<order>{_NUMBERS})\))?)"
    r"(?P<copies> ?last_tile_dim_replicate| ?last_tile_dims=\{replicated\})?\}"
)
_REFUSED = re.compile(r"manual|unknown|unreduced|shard_as|shard_like|metadata|last_tile_dims")


def tile_slices(
    sharding: str, shape: Sequence[int], devices: Sequence[int] | None = None
) -> dict[int, Slices]:
    """The `(start, stop)` in each dimension that each device holds under an XLA sharding string.

    `devices` lists the device ids in mesh order, and the string's numbers are then positions in
    it. `{replicated}` names no device, so it needs the list.
    """
    if not isinstance(sharding, str):
        raise ShardingError(f"a sharding is a string such as {REPLICATED!r}, not {sharding!r}")
    sizes = whole_numbers(shape, "shape")
    ids = None if devices is None else whole_numbers(devices, "devices")
    if ids is not None and (not ids or len(set(ids)) < len(ids)):
        raise ShardingError(f"devices must list each device once, and is {list(ids)}")
    counts, tiles = read_tiling(sharding, len(sizes), None if ids is None else len(ids))
    return {
        position if ids is None else ids[position]: tile_of(sizes, counts, tile)
        for position, tile in sorted(tiles.items())
    }


def read_tiling(sharding: str, dimensions: int | None, device_count: int | None) -> Tiling:
    """How many tiles each dimension has, and which tile each device holds, in row-major order.

    Without `dimensions` the tensor has those that the string names, which may be none.
    """
    text = re.sub(r" ?([][{}(),=<]) ?", r"\1", " ".join(sharding.split()))
    counts = [1] * (dimensions or 0)
    if text == REPLICATED:
        if device_count is None:
            raise ShardingError(f"{REPLICATED} names no devices: pass their ids as `devices`")
        tiles = dict.fromkeys(range(device_count), 0)
    elif match := _MAXIMAL.fullmatch(text):
        tiles = {int(match[1]): 0}
    elif match := _TILED.fullmatch(text):
        counts, tiles = _read_tiled(match, dimensions)
    else:
        raise _refusal(text)
    if device_count is not None and max(tiles) >= device_count:
        raise ShardingError(f"the sharding uses position {max(tiles)} of {device_count} devices")
    return counts, tiles


def whole_numbers(values: Iterable[int], name: str) -> tuple[int, ...]:
    try:
        numbers = tuple(operator.index(value) for value in values)
    except TypeError:
        raise ShardingError(f"{name} must be a list of whole numbers, not {values!r}") from None
    if min(numbers, default=0) < 0:
        raise ShardingError(f"{name} cannot hold a negative number: {list(numbers)}")
    return numbers


def tile_bounds(size: int, count: int, index: int) -> tuple[int, int]:
    """Where tile `index` of `count` starts and stops, in a dimension of `size`."""
    step = (size + count - 1) // count
    return min(index * step, size), min((index + 1) * step, size)


def coordinates(index: int, counts: Sequence[int]) -> list[int]:
    """The place of the `index`th cell of a grid that is numbered in row-major order."""
    place: list[int] = []
    for count in reversed(counts):
        place.insert(0, index % count)
        index //= count
    return place


def tile_of(shape: Sequence[int], counts: Sequence[int], index: int) -> Slices:
    return list(map(tile_bounds, shape, counts, coordinates(index, counts)))


def _refusal(text: str) -> ShardingError:
    forms = _REFUSED.findall(text)
    if text.startswith("{{") or text == "{}":
        cause = "is a tuple sharding, which is not supported: give one of its elements"
    elif forms:
        cause = f"has the {forms[-1]!r} form, which is not supported"
        if forms[-1] == "last_tile_dims":
            cause += " except as last_tile_dims={replicated}"
    else:
        cause = "is not {replicated}, {maximal device=N} or {devices=[...]...}"
    return ShardingError(f"the sharding {text[:100]!r} {cause}")


def _read_tiled(match: re.Match[str], dimensions: int | None) -> Tiling:
    counts = _numbers(match["counts"])
    tiled = counts[:-1] if match["copies"] else counts
    if dimensions not in (None, len(tiled)):
        raise ShardingError(
            f"the sharding tiles {len(tiled)} dimensions, and the shape has {dimensions}"
        )
    order = _numbers(match["list"]) if match["list"] else _iota(match["iota"], match["order"])
    if len(order) != math.prod(counts):
        raise ShardingError(
            f"tiles {counts} need {math.prod(counts)} devices, and the sharding has {len(order)}"
        )
    if len(order) < 2:
        raise ShardingError(
            f"a tiled sharding needs 2 devices or more, not {len(order)}: use {{maximal device=N}}"
        )
    copies = counts[-1] if match["copies"] else 1
    tiles: dict[int, int] = {}
    for index, device in enumerate(order):
        if device in tiles:
            raise ShardingError(f"the sharding has a duplicate: device {device} is listed twice")
        tiles[device] = index // copies
    return tiled, tiles


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def _iota(dimensions: str, transpose: str | None) -> list[int]:
    sizes = _numbers(dimensions)
    if len(sizes) > MAX_DIMENSIONS:
        raise ShardingError(f"the iota has {len(sizes)} dimensions; the limit is {MAX_DIMENSIONS}")
    if not 0 < math.prod(sizes) <= MAX_DEVICES:
        raise ShardingError(f"<={sizes} is {math.prod(sizes)} devices, not 1 to {MAX_DEVICES}")
    order = _numbers(transpose) if transpose else list(range(len(sizes)))
    if sorted(order) != list(range(len(sizes))):
        raise ShardingError(f"T({transpose}) is not an order of the {len(sizes)} axes of {sizes}")
    return _transposed(sizes, order)


def _transposed(sizes: Sequence[int], order: Sequence[int]) -> list[int]:
    devices: list[int] = (
        np.arange(math.prod(sizes)).reshape(sizes).transpose(order).ravel().tolist()
    )
    return devices


def mesh_sharding(
    mesh_shape: Sequence[int], axes: Sequence[Sequence[int]], ranks: Sequence[int]
) -> str:
    """The string for a tensor whose dimension `d` is split over the mesh axes `axes[d]`.

    `ranks` fill the mesh in row-major order.
    """
    counts = [math.prod(mesh_shape[axis] for axis in over) for over in axes]
    if math.prod(counts) == 1:
        return REPLICATED
    order = [axis for over in axes for axis in over]
    order += [axis for axis in range(len(mesh_shape)) if axis not in order]
    if list(ranks) != sorted(ranks):
        return _tiled(counts, len(ranks), _listed(ranks[i] for i in _transposed(mesh_shape, order)))
    # As XLA prints it: axes of size 1 are dropped, and those that stay neighbours become one.
    kept = [axis for axis in range(len(mesh_shape)) if mesh_shape[axis] > 1]
    runs: list[list[int]] = []
    for axis in (kept.index(axis) for axis in order if axis in kept):
        if not runs or runs[-1][-1] != axis - 1:
            runs.append([])
        runs[-1].append(axis)
    sizes = [math.prod(mesh_shape[kept[axis]] for axis in run) for run in sorted(runs)]
    transpose = f"T({_listed(sorted(runs).index(run) for run in runs)})" if len(runs) > 1 else ""
    return _tiled(counts, math.prod(sizes), f"<=[{_listed(sizes)}]{transpose}")


def exact_sharding(
    shape: Sequence[int], pieces: Sequence[tuple[str, int, Slices]], world_size: int
) -> str | None:
    """The string that gives each `(device group, rank, slices)` just those slices, if one does.

    Its numbers are ranks, so it cannot span groups. `world_size` is that of the one group.
    """
    held = {rank: list(slices) for _, rank, slices in pieces}
    if len({group for group, _, _ in pieces}) != 1 or len(held) < len(pieces):
        return None
    whole = [(0, size) for size in shape]
    if all(slices == whole for slices in held.values()):
        if len(held) == 1:
            return f"{{maximal device={next(iter(held))}}}"
        if len(held) == world_size:
            return REPLICATED
    # A single dimension that is cut takes every piece as a tile, empty ones too.
    counts = [len({slices[d] for slices in held.values()}) for d in range(len(shape))]
    if sum(count > 1 for count in counts) == 1:
        counts = [len(held) if count > 1 else 1 for count in counts]
    if len(held) % math.prod(counts):
        return None
    order = sorted(held, key=lambda rank: (held[rank], rank))
    in_order = order == list(range(len(order)))
    text = _tiled(counts, len(order), f"<=[{len(order)}]" if in_order else _listed(order))
    return text if tile_slices(text, shape) == held else None


def table_sharding(placement: TablePlacement, shape: Sequence[int], world_size: int) -> str | None:
    """A table's string, or None where none is exact. `world_size` is that of its first group."""
    pieces = [
        (
            group,
            shard.rank,
            [(at, at + n) for at, n in zip(shard.offsets, shard.sizes, strict=True)],
        )
        for group, shard in placement.shards
    ]
    return exact_sharding(shape, pieces, world_size)


def _tiled(counts: Sequence[int], device_count: int, devices: str) -> str:
    copies = device_count // math.prod(counts)
    if copies == 1:
        return f"{{devices=[{_listed(counts)}]{devices}}}"
    return f"{{devices=[{_listed([*counts, copies])}]{devices} last_tile_dim_replicate}}"


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))
