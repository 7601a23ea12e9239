"""The `topology` part of a request: named groups of devices."""

import math
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    model_validator,
)

from shardplan._documents.document import Document, Value
from shardplan._documents.fields import (
    as_tuple,
    collapsed,
    integer,
    list_of,
    one_of,
    one_or_list,
    problems_under,
)
from shardplan._documents.limits import MAX_GROUPS, MAX_RANKS, check_limit
from shardplan._documents.messages import did_you_mean, format_bytes, shown
from shardplan._documents.read import FilePath, located, open_source
from shardplan._documents.scalars import PERCENT_PATTERN, read_percent, write_size
from shardplan._errors import InvalidRequestError
from shardplan._schema.field_types import Flag, Name, Preference, Rank, Size
from shardplan._schema.hardware import PresetOrFigures
from shardplan._schema.model import check_distinct


def _write_sizes(sizes: int | tuple[int, ...]) -> int | str | tuple[int | str, ...]:
    return tuple(map(write_size, sizes)) if isinstance(sizes, tuple) else write_size(sizes)


_DEVICE_KINDS = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}
_ComputeDevice = Annotated[Literal["cpu", "cuda"], one_of(["cpu", "cuda"], hints=_DEVICE_KINDS)]
_STORAGE_KINDS = {"ram": "memory", "dram": "memory", "ssd": "disk", "nvme": "disk"}
_Storage = Annotated[Literal["memory", "disk"], one_of(["memory", "disk"], hints=_STORAGE_KINDS)]
_RankCount = Annotated[int, integer(1, MAX_RANKS)]
_Indices = Annotated[
    tuple[int, ...], one_or_list(Rank, MAX_RANKS, "ranks"), AfterValidator(as_tuple)
]
_Sizes = Annotated[
    int | tuple[int, ...], one_or_list(Size, MAX_RANKS, "ranks"), PlainSerializer(_write_sizes)
]


def _shares_as_sizes(given: Any, info: ValidationInfo) -> Any:
    """A `reserve` with each share of memory in bytes."""
    listed = isinstance(given, list | tuple)
    items = list(given) if listed else [given]
    if not any(isinstance(item, str) and "%" in item for item in items[: MAX_RANKS + 1]):
        return given
    # It is missing if it is wrong, which is reported by itself.
    memory = info.data.get("memory", 0)
    if not listed and isinstance(memory, tuple):
        items, listed = items * len(memory), True
    sizes = chain(as_tuple(memory), repeat(as_tuple(memory)[-1]))
    read = [share_of(size, item) for item, size in zip(items, sizes, strict=False)]
    return read if listed else read[0]


def share_of(memory: int, item: object) -> object:
    """A share of this memory, such as `10%`, as a size. Anything else is left as it is."""
    if not isinstance(item, str) or "%" not in item:
        return item
    if (share := read_percent(item)) > 1:
        raise ValueError(f"{shown(item)} is more than all of the memory")
    return f"{math.ceil(share * memory)}B"


_Share = Annotated[str, Field(pattern=PERCENT_PATTERN, examples=["10%"])]
_Reserve = Annotated[
    _Sizes, BeforeValidator(_shares_as_sizes, _Sizes | _Share | list[Size | _Share])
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
    compute_device: _ComputeDevice = Field(
        description="The kind of device. Several groups may have the same."
    )
    world_size: _RankCount = Field(default=1, description="The number of ranks.")
    local_world_size: _RankCount | None = Field(
        default=None, description="The ranks in each host. Default: all are in one."
    )
    remote: Flag = Field(
        default=False, description="Whether each rank is a `shardplan worker` process."
    )
    memory: _Sizes = Field(description="Per rank: one size, or a list with one for each rank.")
    reserve: _Reserve = Field(
        default=0,
        description="Per rank, kept free for the dense model: as `memory`, or a share: `10%`.",
    )
    cores: _RankCount | None = Field(
        default=None,
        description="For a cpu group: the cores that its ranks in one host share. Default: one for "
        "each of those ranks.",
    )
    storage: _Storage = Field(
        default="memory",
        exclude_if=lambda storage: storage == "memory",
        description="With `disk`, a cpu group's shards stay in the checkpoint's file, and `memory` "
        "is a rank's room on the disk.",
    )
    page_cache: Size = Field(
        default=0,
        exclude_if=lambda size: size == 0,
        description="For a disk group: the memory, per rank, that the system can spare for its "
        "pages.",
    )
    devices: _Indices | None = Field(
        default=None,
        description="Each rank's CUDA index. Default: local cuda groups count on in order, and a "
        "remote group counts from 0 in each host.",
    )
    hardware: PresetOrFigures = Field(
        default=cast(Any, None),
        validate_default=True,
        description="A preset's name, or figures that replace some of a preset's. "
        "Default: `a100` or `cpu`.",
    )
    preferred_sharding_types: Preference | None = Field(
        default=None, description="Types to try in this order, before the request's."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.devices is not None and self.compute_device != "cuda":
            raise InvalidRequestError.at("devices", "are CUDA indices, and this is a cpu group")
        if self.cores is not None and self.compute_device != "cpu":
            raise InvalidRequestError.at("cores", "are a cpu group's, and this is a cuda group")
        if self.on_disk and self.compute_device != "cpu":
            raise InvalidRequestError.at("storage", "disk is for a cpu group, and this is cuda")
        if self.page_cache and not self.on_disk:
            raise InvalidRequestError.at("page_cache", "is for a group with `storage: disk`")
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

    @property
    def on_disk(self) -> bool:
        return self.storage == "disk"

    @property
    def ranks_per_host(self) -> int:
        return min(self.local_world_size or self.world_size, self.world_size)

    @property
    def host_cores(self) -> int:
        """The cores that its ranks in one host share. A cuda group has none."""
        return (self.cores or self.ranks_per_host) if self.compute_device == "cpu" else 0

    def host(self, rank: int) -> tuple[str, int]:
        """A key for a rank's host. Local groups share hosts, and the launcher's is `("", 0)`."""
        return self.name if self.remote else "", rank // (self.local_world_size or self.world_size)


class Topology(Document):
    """The devices that a model may be placed on."""

    device_groups: Annotated[
        tuple[DeviceGroup, ...], list_of(DeviceGroup, MAX_GROUPS, "device groups", 1)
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

    @property
    def launcher_cores(self) -> int:
        """The cores that the local cpu groups share, since one pass reads all their shards. A disk
        group brings none of its own where another has some."""
        local = [group for group in self.device_groups if not group.remote]
        of_memory = sum(group.host_cores for group in local if not group.on_disk)
        return of_memory or max((group.host_cores for group in local), default=0)

    def group(self, name: str) -> DeviceGroup:
        for group in self.device_groups:
            if group.name == name:
                return group
        raise InvalidRequestError.at("", no_such_group(name, self.device_groups))


def no_such_group(name: object, groups: Sequence[DeviceGroup]) -> str:
    """The message for a name that none of these groups has. A kind of device means its groups."""
    text = f"no device group is named {shown(name)}"
    if not isinstance(name, str):
        return text
    kind = _DEVICE_KINDS.get(name.lower())
    if alike := [group.name for group in groups if group.compute_device == kind]:
        return f"{text}; did you mean {' or '.join(map(shown, alike))}?"
    return text + did_you_mean(name, [group.name for group in groups])


def _with_devices(groups: Sequence[DeviceGroup]) -> tuple[DeviceGroup, ...]:
    """The groups, with default CUDA indices for each cuda group that gives none."""
    numbered, next_index = [], 0
    for index, group in enumerate(groups):
        if group.compute_device == "cuda" and group.given("devices") is None:
            per_host = group.local_world_size or group.world_size
            ranks = range(group.world_size)
            devices = tuple(
                rank % per_host if group.remote else next_index + rank for rank in ranks
            )
            check_limit(max(devices) + 1, MAX_RANKS, "CUDA indices", f"device_groups[{index}]")
            group = group.with_default("devices", devices)
        if group.devices and not group.remote:
            next_index = max(next_index, max(group.devices) + 1)
        numbered.append(group)
    return tuple(numbered)


def _check_overlaps(groups: Sequence[DeviceGroup]) -> None:
    """Refuse two ranks on one GPU, since each would count on all of its memory."""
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
