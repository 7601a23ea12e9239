"""The `topology` part of a request: named groups of devices."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

from pydantic import Field, PlainSerializer, model_validator

from shardplan._documents.document import Document, Value
from shardplan._documents.fields import (
    as_tuple,
    collapsed,
    each,
    integer,
    one_or_list,
    optional,
    problems_under,
    then,
    word,
)
from shardplan._documents.limits import MAX_GROUPS, MAX_RANKS, check_limit
from shardplan._documents.messages import did_you_mean, shown
from shardplan._documents.read import FilePath, located, open_source
from shardplan._documents.scalars import write_size
from shardplan._errors import InvalidRequestError
from shardplan._schema.enums import RANK, SIZE, Flag, Name, Preference, format_bytes
from shardplan._schema.inline_hardware import InlineHardware
from shardplan._schema.model import check_distinct


def _write_sizes(sizes: int | tuple[int, ...]) -> int | str | tuple[int | str, ...]:
    return tuple(map(write_size, sizes)) if isinstance(sizes, tuple) else write_size(sizes)


_RANK_COUNT = integer(1, MAX_RANKS)
_DEVICES = then(one_or_list(RANK, MAX_RANKS, "ranks"), as_tuple)
_Sizes = Annotated[
    int | tuple[int, ...], one_or_list(SIZE, MAX_RANKS, "ranks"), PlainSerializer(_write_sizes)
]


class RankId(NamedTuple):
    """One rank of a device group. A request writes it as a `Device`."""

    device_group: str
    rank: int

    def __str__(self) -> str:
        return f"rank {self.rank} of device group {self.device_group!r}"


class DeviceGroup(Value):
    """Ranks of one kind of device."""

    name: Name = Field(description="Any name; constraints and the plan use it.")
    compute_device: Annotated[Literal["cpu", "cuda"], word(["cpu", "cuda"])] = Field(
        description="The kind of device. Several groups may have the same."
    )
    world_size: Annotated[int, _RANK_COUNT] = Field(default=1, description="The number of ranks.")
    local_world_size: Annotated[int | None, optional(_RANK_COUNT)] = Field(
        default=None, description="The ranks in each host. Default: all are in one."
    )
    remote: Flag = Field(
        default=False, description="Whether each rank is a `shardplan worker` process."
    )
    memory: _Sizes = Field(description="Per rank: one size, or a list with one for each rank.")
    reserve: _Sizes = Field(default=0, description="Per rank, kept free for the dense model.")
    devices: Annotated[tuple[int, ...] | None, optional(_DEVICES)] = Field(
        default=None,
        description="Each rank's CUDA index. Default: local cuda groups count on in order, and a "
        "remote group counts from 0 in each host.",
    )
    hardware: InlineHardware = Field(
        default=cast(Any, None),
        validate_default=True,
        description="A preset's name, or figures that replace some of a preset's. "
        "Default: `a100` or `cpu`.",
    )
    preferred_sharding_types: Preference = Field(
        default=None, description="Types to try in this order, before the request's."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.devices is not None and self.compute_device != "cuda":
            raise InvalidRequestError.at("devices", "are CUDA indices, and this is a cpu group")
        for field in ("memory", "reserve", "devices"):
            values = getattr(self, field)
            if isinstance(values, tuple) and len(values) != self.world_size:
                raise InvalidRequestError.at(
                    field, f"{len(values)} entries for a world_size of {self.world_size}"
                )
        self._fill("memory", collapsed(self.memory))
        self._fill("reserve", collapsed(self.reserve))
        for rank, capacity in enumerate(self.capacities()):
            if capacity < 0:
                raise InvalidRequestError.at(
                    "reserve", f"is {format_bytes(-capacity)} more than the memory of rank {rank}"
                )
        return self

    def capacities(self) -> list[int]:
        """Each rank's memory less its reserve."""
        memory, reserve = (
            value if isinstance(value, tuple) else (value,) * self.world_size
            for value in (self.memory, self.reserve)
        )
        return [total - kept for total, kept in zip(memory, reserve, strict=True)]

    def host(self, rank: int) -> tuple[str, int]:
        """Which host a rank is in. Groups that are not remote share theirs; the first is ours."""
        return self.name if self.remote else "", rank // (self.local_world_size or self.world_size)


class Topology(Document):
    """The devices that a model may be placed on."""

    device_groups: Annotated[
        tuple[DeviceGroup, ...], each(DeviceGroup.model_validate, MAX_GROUPS, "device groups", 1)
    ] = Field(description="Each has a name of its own.")

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read a JSON or YAML file whose top key is `device_groups` or `topology`."""
        source = open_source(path)
        data = source.data
        if not isinstance(data, dict) or "topology" not in data or "device_groups" in data:
            return cls.parse(data, source)
        try:
            return cls.model_validate(data["topology"])
        except InvalidRequestError as error:
            problems = located(problems_under("topology", error), [source])
            raise InvalidRequestError(problems) from None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        groups = self.device_groups
        check_distinct((group.name for group in groups), "device_groups[{}].name", "group name")
        check_limit(sum(group.world_size for group in groups), MAX_RANKS, "ranks", "device_groups")
        self._fill("device_groups", _with_devices(groups))
        _check_overlaps(self.device_groups)
        return self

    def group(self, name: str) -> DeviceGroup:
        for group in self.device_groups:
            if group.name == name:
                return group
        names = [group.name for group in self.device_groups]
        hint = did_you_mean(name, names) if isinstance(name, str) else ""
        raise InvalidRequestError.at("", f"no device group is named {shown(name)}{hint}")


def _with_devices(groups: Sequence[DeviceGroup]) -> tuple[DeviceGroup, ...]:
    numbered, following = [], 0
    for index, group in enumerate(groups):
        if group.compute_device == "cuda" and group.devices is None:
            per_host = group.local_world_size or group.world_size
            ranks = range(group.world_size)
            devices = tuple(rank % per_host if group.remote else following + rank for rank in ranks)
            check_limit(max(devices) + 1, MAX_RANKS, "CUDA indices", f"device_groups[{index}]")
            group = group.model_copy(update={"devices": devices})
        if group.devices and not group.remote:
            following = max(following, max(group.devices) + 1)
        numbered.append(group)
    return tuple(numbered)


def _check_overlaps(groups: Sequence[DeviceGroup]) -> None:
    """Two ranks on one GPU would each count on all of its memory."""
    users: dict[tuple[tuple[str, int] | None, int], str] = {}
    for index, group in enumerate(groups):
        for rank, device in enumerate(group.devices or ()):
            # Every rank that is not remote runs in the launcher's process, whatever its host.
            key = group.host(rank) if group.remote else None, device
            user = f"rank {rank} of {shown(group.name)}"
            if users.setdefault(key, user) != user:
                raise InvalidRequestError.at(
                    f"device_groups[{index}].devices",
                    f"devices overlap: cuda:{device} is both {users[key]} and {user}",
                )
