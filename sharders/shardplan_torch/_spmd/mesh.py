"""A device group's ranks as a grid with named axes, and the partition specs that refer to it."""

import math
import operator
from collections.abc import Sequence

from shardplan import Plan, ShardingError
from shardplan._xla import whole_numbers
from shardplan_torch._ranks.loading import device_of

Axis = int | str
PartitionSpec = Sequence[Axis | Sequence[Axis] | None]


class Mesh:
    """The ranks of one of a plan's device groups, filling `shape` in row-major order.

    `shape` is one axis of all ranks by default. `emulate=True` puts a cuda group's on the CPU.
    `ranks` lists them in the order that fills the mesh, which is 0, 1, 2... by default.
    """

    def __init__(
        self,
        plan: Plan,
        device_group: str,
        shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
        emulate: bool = False,
        ranks: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(plan, Plan):
            raise ShardingError(f"a mesh is made from a Plan, not a {type(plan).__name__}")
        groups = {group.name: group for group in plan.request.topology.device_groups}
        if not isinstance(device_group, str) or device_group not in groups:
            raise ShardingError(f"no device group is named {device_group!r}: only {list(groups)}")
        group = groups[device_group]
        if group.remote:
            raise ShardingError(
                f"device group {device_group!r} is remote, and a mesh holds devices of this process"
            )
        self.device_group = device_group
        self.shape = (
            (group.world_size,) if shape is None else whole_numbers(shape, "a mesh's shape")
        )
        if math.prod(self.shape) != group.world_size:
            raise ShardingError(
                f"a mesh of shape {self.shape} has {math.prod(self.shape)} ranks, "
                f"and device group {device_group!r} has {group.world_size}"
            )
        self.axis_names = () if axis_names is None else _checked_names(axis_names, self.shape)
        every = tuple(range(group.world_size))
        self.ranks = every if ranks is None else whole_numbers(ranks, "a mesh's ranks")
        if tuple(sorted(self.ranks)) != every:
            raise ShardingError(
                f"ranks must list each rank of device group {device_group!r} once, "
                f"0 to {every[-1]}, and is {list(self.ranks)}"
            )
        self.devices = tuple(device_of(group, rank, emulate) for rank in self.ranks)

    def __repr__(self) -> str:
        fields = f"{self.device_group!r}, shape={self.shape}, axis_names={self.axis_names}"
        in_order = list(self.ranks) == sorted(self.ranks)
        return f"Mesh({fields})" if in_order else f"Mesh({fields}, ranks={self.ranks})"


def _checked_names(names: Sequence[str], shape: tuple[int, ...]) -> tuple[str, ...]:
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise ShardingError(f"axis_names must be a tuple of strings, not {names!r}")
    if len(names) != len(shape):
        raise ShardingError(f"{len(names)} axis names for the {len(shape)} axes of shape {shape}")
    if len(set(names)) < len(names):
        raise ShardingError(f"axis names must differ, and are {names}")
    return tuple(names)


def split_axes(mesh: Mesh, spec: PartitionSpec, dimensions: int) -> list[list[int]]:
    """The mesh axes, by index, that each dimension of a tensor is split over."""
    if not isinstance(spec, tuple | list):
        raise ShardingError(
            f"a partition spec is a tuple with an entry for each of the tensor's {dimensions} "
            f"dimensions, not {spec!r}"
        )
    if len(spec) != dimensions:
        raise ShardingError(
            f"partition spec {spec} has {len(spec)} entries, "
            f"and the tensor has {dimensions} dimensions"
        )
    axes = [[_index(mesh, axis) for axis in _listed(entry)] for entry in spec]
    used = [axis for over in axes for axis in over]
    for axis in used:
        if used.count(axis) > 1:
            raise ShardingError(
                f"partition spec {spec} uses mesh axis {axis} {used.count(axis)} times, "
                "and an axis can be used only once"
            )
    return axes


def _listed(entry: object) -> Sequence[object]:
    if entry is None:
        return []
    return entry if isinstance(entry, tuple | list) else [entry]


def _index(mesh: Mesh, axis: object) -> int:
    if isinstance(axis, str) and axis in mesh.axis_names:
        return mesh.axis_names.index(axis)
    if isinstance(axis, int) and not isinstance(axis, bool):
        axis = operator.index(axis)  # under torch.compile, pins what might be a varying int
        if 0 <= axis < len(mesh.shape):
            return axis
    names = f"named {mesh.axis_names}" if mesh.axis_names else "with no names"
    raise ShardingError(
        f"{axis!r} is not an axis of the mesh, which has {len(mesh.shape)}: "
        f"numbered from 0, {names}"
    )
