"""Shards: where each part of each table lives."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import Field, WrapValidator

from shardplan._documents.document import Value
from shardplan._documents.fields import integer, list_of, problems_under, read_list, two_numbers
from shardplan._documents.limits import MAX_COLUMNS, MAX_ROWS, MAX_SHARDS, check_shards
from shardplan._errors import InvalidRequestError
from shardplan._schema.enums import ShardingType
from shardplan._schema.field_types import ModulePath, Name, Rank, ShardingTypeName
from shardplan._schema.model import lengths_under

_Extent = Annotated[
    tuple[Annotated[int, integer(0, MAX_ROWS)], Annotated[int, integer(0, MAX_COLUMNS)]],
    two_numbers("[rows, columns]"),
]


class Shard(Value):
    """A block of one table on one rank. `offsets` and `sizes` are `(rows, columns)`."""

    module: ModulePath = Field(default="", description="The path of the table's module.")
    table: Name = Field(description="The table's name.")
    rank: Rank = Field(description="From 0, inside the device group.")
    offsets: _Extent = Field(description="The first row and column.")
    sizes: _Extent = Field(description="Rows and columns.")
    bytes: Annotated[int, integer(0, 2**53)] | None = Field(
        default=None, description="What FBGEMM allocates. A plan always has it."
    )


class ShardGroup(Value):
    """The shards of one sharding type in one device group."""

    sharding_type: ShardingTypeName = Field(description="That of every table with a shard here.")
    device_group: Name = Field(description="The group's name in the topology.")
    shards: Annotated[tuple[Shard, ...], list_of(Shard, MAX_SHARDS, "shards")] = Field(
        description="The blocks, each with its rank."
    )


def _read_groups(groups: Any) -> tuple[ShardGroup, ...]:
    check_shards(sum(lengths_under(groups, "shards")))
    return read_list(groups, ShardGroup.model_validate, 0, MAX_SHARDS, "groups")


ShardGroups = Annotated[
    tuple[ShardGroup, ...], WrapValidator(lambda groups, _: _read_groups(groups))
]


def parse_groups(groups: Any) -> tuple[ShardGroup, ...]:
    """A plan's `groups` from plain dicts or from values. Raises `InvalidRequestError`."""
    if isinstance(groups, Iterable) and not isinstance(groups, str | bytes | Mapping):
        groups = list(groups)
    try:
        return _read_groups(groups)
    except ValueError as error:
        raise InvalidRequestError(problems_under("groups", error)) from None


class Located(NamedTuple):
    """A shard with the name of its device group."""

    device_group: str
    shard: Shard


@dataclass(frozen=True)
class TablePlacement:
    """One table's sharding type, and its shards by offset. Copies keep the plan's order."""

    sharding_type: ShardingType
    shards: tuple[Located, ...]


def by_table(groups: Iterable[ShardGroup]) -> dict[tuple[str, str], TablePlacement]:
    """The placement of each `(module path, table name)`."""
    found: dict[tuple[str, str], tuple[ShardingType, list[Located]]] = {}
    for group in groups:
        for shard in group.shards:
            _, shards = found.setdefault((shard.module, shard.table), (group.sharding_type, []))
            shards.append(Located(group.device_group, shard))
    return {
        key: TablePlacement(sharding_type, tuple(sorted(shards, key=lambda s: s.shard.offsets)))
        for key, (sharding_type, shards) in found.items()
    }
