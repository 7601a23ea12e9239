"""A plan: the only thing that the planner and the runtime share."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from shardplan._documents.document import Value
from shardplan._documents.limits import MAX_PROBLEMS
from shardplan._documents.messages import shown
from shardplan._documents.read import FilePath, open_source
from shardplan._errors import InvalidRequestError, Problem
from shardplan._schema.enums import ShardingType
from shardplan._schema.field_types import ModulePath, Name, Rank
from shardplan._schema.placement import Shard, ShardGroups, TablePlacement, by_table
from shardplan._schema.request import Request
from shardplan._schema.sealed import Sealed, is_fleet

Layout = Literal["single", "shard_columns", "shard_batch", "partial"]
_Bytes = Annotated[int, Field(strict=True, ge=0, le=2**62)]
_Time = Annotated[float, Field(strict=True, ge=0)]


class RankLoad(Value):
    """What one rank holds, and how long it works on a batch."""

    device_group: Name = Field(description="The group's name.")
    rank: Rank = Field(description="From 0, inside the group.")
    weight_bytes: _Bytes = Field(description="The bytes of its shards together.")
    buffer_bytes: _Bytes = Field(
        description="Ids and outputs of the largest batch, and any `state_bytes`."
    )
    capacity_bytes: _Bytes = Field(description="Its memory less its reserve.")
    latency_us: _Time = Field(
        description="Its predicted time for one batch. Local cpu ranks share one."
    )


class Output(Value):
    """How a table's output lies over its ranks before it is gathered."""

    module: ModulePath = Field(description="The path of the table's module.")
    table: Name = Field(description="The table's name.")
    layout: Layout = Field(description="On one device, split by columns or by batch, or partial.")


class SkippedPreference(Value):
    """A preferred sharding type that a table did not get."""

    module: ModulePath = Field(description="The path of the table's module.")
    table: Name = Field(description="The table's name.")
    sharding_type: ShardingType = Field(description="The type that was preferred.")
    reason: str = Field(description="Why it could not be used.")


class Preferences(Value):
    """What came of `preferred_sharding_types`."""

    cost_us: float = Field(description="Latency beyond that of the plan with no preferences.")
    skipped: tuple[SkippedPreference, ...] = Field(description="Each one that was passed over.")


class Replan(Value):
    """What came of `previous`."""

    moved_bytes: _Bytes = Field(description="Weights that a rank did not hold under `previous`.")
    best_latency_us: _Time = Field(description="The latency of a plan that ignores `previous`.")


class Plan(Sealed):
    """Where each table lives, with the memory and the time that this takes."""

    kind: ClassVar[str] = "plan"

    request: Request = Field(description="The request, with defaults and presets filled in.")
    groups: ShardGroups = Field(description="The shards, by `(sharding_type, device_group)`.")
    outputs: tuple[Output, ...] = Field(default=(), description="Each table's output layout.")
    ranks: tuple[RankLoad, ...] = Field(description="Every rank's memory and time.")
    gather_us: _Time = Field(
        default=0.0, description="The part of `latency_us` beside the slowest rank's time."
    )
    latency_us: _Time = Field(
        description="The predicted time of the whole call, for all modules and one batch."
    )
    lower_bound_us: _Time = Field(description="No plan for this request has a lower latency.")
    samples_per_s: _Time | None = Field(
        default=None,
        description="What one launcher and one worker a rank sustain, with calls overlapping.",
    )
    limited_by: str | None = Field(default=None, description="What limits `samples_per_s`.")
    figures: Literal["measured", "assumed"] = Field(
        default="assumed", description="Whether the predictions rest on measured hardware figures."
    )
    preferences: Preferences | None = Field(default=None, description="Null if none were given.")
    replan: Replan | None = Field(default=None, description="Null without `previous`.")

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read a plan's file, or the plan in a fleet's."""
        source = open_source(path, cls.budget)
        return cls.parse(source.data["plan"] if is_fleet(source.data) else source.data, source)

    def _check_parts(self) -> None:
        if problems := list(islice(self._shard_problems(), MAX_PROBLEMS)):
            raise InvalidRequestError(problems)

    def _shard_problems(self) -> Iterator[Problem]:
        """A problem for each shard whose table, rank or extent is not in the plan's request."""
        tables = {(module.path, table.name): table for module, table in self.request.model.tables()}
        sizes = {group.name: group.world_size for group in self.request.topology.device_groups}
        for g, group in enumerate(self.groups):
            for s, shard in enumerate(group.shards):
                table = tables.get((shard.module, shard.table))
                (row, column), (rows, columns) = shard.offsets, shard.sizes
                if table is None:
                    fault = f"the request has no table {shown(f'{shard.module}:{shard.table}')}"
                elif shard.rank >= sizes.get(group.device_group, 0):
                    fault = f"the topology has no rank {shard.rank} in {shown(group.device_group)}"
                elif row + rows > table.num_embeddings or column + columns > table.embedding_dim:
                    fault = f"the shard reaches outside table {shown(table.name)}"
                else:
                    continue
                yield Problem(f"groups[{g}].shards[{s}]", fault)

    def placements(self) -> dict[tuple[str, str], TablePlacement]:
        """The placement of each `(module path, table name)`."""
        return by_table(self.groups)

    def disk_shards(self) -> list[Shard]:
        """The shards that are served from the checkpoint's file."""
        disks = {group.name for group in self.request.topology.device_groups if group.on_disk}
        return [shard for g in self.groups if g.device_group in disks for shard in g.shards]
