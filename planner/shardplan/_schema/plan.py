"""A plan: the only thing that the planner and the runtime share."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import (
    BaseModel,
    Field,
    GetJsonSchemaHandler,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from shardplan._documents.document import Document, Value, ignoring_unknown_fields
from shardplan._documents.limits import MAX_PROBLEMS, PLAN_BUDGET, Budget, check_shards
from shardplan._documents.messages import shown
from shardplan._errors import InvalidRequestError, Problem
from shardplan._schema.display import picture_of
from shardplan._schema.enums import ShardingType
from shardplan._schema.field_types import ModulePath, Name, Rank
from shardplan._schema.placement import Shard, ShardGroups, TablePlacement, by_table
from shardplan._schema.plan_format import FORMAT_VERSION, check_format, plan_id, stored_json
from shardplan._schema.request import Request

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


class Plan(Document):
    """Where each table lives, with the memory and the time that this takes."""

    budget: ClassVar[Budget] = PLAN_BUDGET

    format_version: int = Field(
        default=1, description="Within one, readers ignore fields that they don't know."
    )
    id: str = Field(description="SHA-256 of this JSON without its id, keys sorted and no spaces.")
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

    # The JSON as it was read, if this version would write other fields and so break the id.
    _stored: bytes | None = PrivateAttr(default=None)

    @classmethod
    def sealed(cls, **fields: Any) -> Self:
        """A plan of these already valid fields, with its id."""
        draft = cast(Self, cls.model_construct(format_version=FORMAT_VERSION, id="", **fields))
        check_shards(sum(len(group.shards) for group in draft.groups))
        return draft.model_copy(update={"id": plan_id(draft.model_dump(mode="json"))})

    @model_validator(mode="wrap")
    @classmethod
    def _open(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, Mapping):
            return validate(data)
        _check_id(data)
        with ignoring_unknown_fields():
            plan = validate(data)
        if problems := list(islice(plan._shard_problems(), MAX_PROBLEMS)):
            raise InvalidRequestError(problems)
        stored = stored_json(data)
        if stored != stored_json(plan) and plan_id(plan.model_dump(mode="json")) != plan.id:
            plan._stored = stored
        return plan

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

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        trimmed = info.exclude_none or info.exclude_unset or info.exclude_defaults
        if trimmed or info.include is not None or info.exclude:
            return dump(self)
        # The fields as they are: `dump` would first copy every shard into a dict.
        return dict(self) if self._stored is None else json.loads(self._stored)

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        """The schema of the fields, which `_dump` would otherwise hide."""
        inner: Any = schema
        while inner["type"] != "model":
            inner = inner["schema"]
        found = handler({key: value for key, value in inner.items() if key != "serialization"})
        handler.resolve_ref_schema(found)["additionalProperties"] = True
        return found

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """An unchecked copy, since a changed plan would not match its id."""
        copy = BaseModel.model_copy(self, update=update, deep=deep)
        if update:
            copy._stored = None
        return copy

    def placements(self) -> dict[tuple[str, str], TablePlacement]:
        """The placement of each `(module path, table name)`."""
        return by_table(self.groups)

    def disk_shards(self) -> list[Shard]:
        """The shards that are served from the checkpoint's file."""
        disks = {group.name for group in self.request.topology.device_groups if group.on_disk}
        return [shard for g in self.groups if g.device_group in disks for shard in g.shards]

    def _repr_html_(self) -> str:
        """The overview, for a notebook."""
        return str(picture_of(self).html())


def _check_id(stored: Mapping[str, Any]) -> None:
    if "id" not in stored and "format_version" not in stored:
        hint = "; this looks like a request, which `shardplan plan` makes a plan of"
        raise InvalidRequestError.at(
            "",
            "not a plan: it has no format_version and no id" + (hint if "model" in stored else ""),
        )
    check_format(stored.get("format_version", 1))
    if not isinstance(claimed := stored.get("id"), str) or claimed != plan_id(stored):
        raise InvalidRequestError.at(
            "id",
            "does not match the plan's content: the plan was edited, cut short or rewritten. "
            "To change a placement, give its groups to `evaluate`",
        )
