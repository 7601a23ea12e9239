"""A request: a model, a topology, and what the plan must obey."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, cast

from pydantic import ConfigDict, Field, field_validator, model_validator

from shardplan._documents.document import Document, Value, ignoring_unknown_fields
from shardplan._documents.fields import integer, one_of, problems_under, real
from shardplan._documents.limits import MAX_BATCH_BYTES, MAX_BATCH_SIZE, check_limit
from shardplan._documents.messages import shown
from shardplan._documents.read import FilePath, Source, merge, open_source
from shardplan._errors import InvalidRequestError, Problem
from shardplan._schema.constraints import Constraints, Rule, resolve
from shardplan._schema.field_types import Name, Preference
from shardplan._schema.model import Device, Model, Module
from shardplan._schema.placement import ShardGroups
from shardplan._schema.plan_format import check_format
from shardplan._schema.topology import Topology


class Previous(Value):
    """An earlier plan. Only what replanning needs is kept, so that plans do not nest."""

    model_config = ConfigDict(json_schema_extra={"additionalProperties": True})

    id: Name = Field(description="That plan's id.")
    groups: ShardGroups = Field(description="That plan's groups.")


class Request(Document):
    """A model, the devices for it, and what its plan must obey."""

    # A slot is not compared, copied or dumped, as a private attribute or a field would be.
    __slots__ = ("_rules",)

    model: Model = Field(description="The embedding collections and their tables.")
    topology: Topology = Field(description="The device groups.")
    batch_size: Annotated[int, integer(1, MAX_BATCH_SIZE)] = Field(
        default=256, description="The largest batch that the memory promise covers."
    )
    constraints: Constraints = Field(
        default=cast(Any, {}),
        validate_default=True,
        description="Keyed by `name`, `module.path:name`, or a glob with `*` and `?`.",
    )
    preferred_sharding_types: Preference | None = Field(
        default=None, description="Types to try in this order. Without any, cost alone decides."
    )
    target: Annotated[Literal["shardplan", "torchrec"], one_of(["shardplan", "torchrec"])] = Field(
        default="shardplan", description="`torchrec` offers only what stock TorchRec runs."
    )
    previous: Previous | None = Field(
        default=None, description="A plan to move as few bytes from as possible."
    )
    replan_tolerance: Annotated[float, real(0, 1_000_000)] = Field(
        default=0.05,
        description="With `previous`: how far above the best latency the plan may be, as a share.",
    )

    @classmethod
    def load(cls, path: FilePath, *more_paths: FilePath) -> Self:
        """Read JSON or YAML files, merged by top-level key."""
        sources = [open_part(one) for one in (path, *more_paths)]
        return cls.parse(merge(sources), *sources)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy. Unlike pydantic's own, it reads and checks `update` as any request is."""
        copy = super().model_copy(deep=deep)
        return self.model_validate({**dict(copy), **update}) if update else copy

    @field_validator("previous", mode="before")
    @classmethod
    def _trim(cls, plan: Any) -> Any:
        if plan is None or isinstance(plan, Previous):
            return plan
        data = dict(plan) if isinstance(plan, Document) else plan
        if not isinstance(data, Mapping):
            raise ValueError(f"must be a plan's content, with its id and groups, not {shown(plan)}")
        kept = {key: data[key] for key in ("id", "groups") if key in data}
        if "format_version" not in data:
            return kept
        check_format(data["format_version"])
        with ignoring_unknown_fields():
            return Previous.model_validate(kept)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if hasattr(self, "_rules"):  # pydantic runs this again on a request inside a plan
            return self
        modules = tuple(self._with_output_device(*item) for item in enumerate(self.model.modules))
        self._fill("model", self.model.model_copy(update={"modules": modules}))
        self._fill("preferred_sharding_types", self.preferred_sharding_types or None)
        check_limit(self._batch_bytes(), MAX_BATCH_BYTES, "bytes for one batch", "batch_size")
        self.rules()
        return self

    def _with_output_device(self, index: int, module: Module) -> Module:
        device, path = module.output_device, f"model.modules[{index}].output_device"
        if device is None:
            groups = self.topology.device_groups
            first = min(groups, key=lambda group: (group.remote, group.compute_device != "cuda"))
            return module.model_copy(update={"output_device": Device(device_group=first.name)})
        try:
            size = self.topology.group(device.device_group).world_size
        except InvalidRequestError as error:
            raise InvalidRequestError(problems_under(f"{path}.device_group", error)) from None
        if device.rank >= size:
            raise InvalidRequestError.at(
                f"{path}.rank",
                f"there is no rank {device.rank}: {shown(device.device_group)} has a world_size "
                f"of {size}, and ranks count from 0",
            )
        return module

    def _batch_bytes(self) -> int:
        """An upper bound on one batch: 32 bytes for each id or bag, and FP32 outputs."""
        sample = 0.0
        for module, table in self.model.tables():
            bags, ids = len(table.feature_names), table.max_ids
            sample += 32 * (bags + ids) + 4 * table.embedding_dim * (bags if module.pooled else ids)
        return int(sample * self.batch_size)

    def rules(self) -> list[Rule]:
        """Each table's combined constraints, in the order of `model.tables()`."""
        rules = getattr(self, "_rules", None)
        if rules is None:
            rules = resolve(self.constraints, self.model, self.topology)
            object.__setattr__(self, "_rules", rules)
        return list(rules)


def open_part(path: FilePath) -> Source:
    """One of the files of a request, ready to be merged."""
    source = open_source(path)
    keys = set(source.data) if isinstance(source.data, dict) else set()
    if keys >= {"format_version", "request"}:
        message = "is a plan, not a request; to replan from it, give it as `previous`"
        raise InvalidRequestError([Problem("", message, source.name)])
    # A file that `Topology.save` wrote, or that holds a bare model, has no key to merge by.
    for key, only in (("topology", "device_groups"), ("model", "modules")):
        if keys == {only}:
            return source.under(key)
    return source
