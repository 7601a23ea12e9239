"""A request: a model, a topology, and what the plan must obey."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, Literal, Self, cast

from pydantic import ConfigDict, Field, TypeAdapter, field_validator, model_validator

from shardplan._documents.document import Document, Value, ignoring_unknown_fields
from shardplan._documents.fields import integer, one_of, problems_under, real
from shardplan._documents.limits import MAX_BATCH_BYTES, MAX_BATCH_SIZE, MAX_PROBLEMS, check_limit
from shardplan._documents.messages import nearest, shown
from shardplan._documents.read import (
    FilePath,
    Source,
    file_name,
    located,
    merge,
    read_file,
    read_source,
)
from shardplan._errors import InvalidRequestError, Problem
from shardplan._schema.constraints import Constraints, Rule, mismatches, resolve
from shardplan._schema.field_types import Name, Preference
from shardplan._schema.model import Device, Model
from shardplan._schema.placement import ShardGroups
from shardplan._schema.sealed import check_format, is_fleet
from shardplan._schema.topology import Topology

# A file that cannot be read, and has none of these keys, is some other kind of file.
_OWN_KEYS = re.compile(
    rb"""\b(?:modules|topology|device_groups|constraints|traffic|machines)["']?\s*:"""
)
_OF_FLEETS = "traffic", "machines", "spare"
_CONSTRAINTS = TypeAdapter(Constraints)
_NOT_A_REQUEST = (
    "This is not a request, which is JSON or YAML with a `model` and a `topology`, or for "
    "`shardplan size` with `traffic` and `machines` in the topology's place. "
    "`shardplan example` prints one, and `shardplan_torch.describe` gives a torch model's `model`"
)


class Previous(Value):
    """An earlier plan. Only what replanning needs is kept, so that plans do not nest."""

    model_config = ConfigDict(json_schema_extra={"additionalProperties": True})

    id: Name = Field(description="That plan's id.")
    groups: ShardGroups = Field(description="That plan's groups.")


class InParts(Document):
    """A request of either kind, whose top-level keys may be in several files."""

    @classmethod
    def load(cls, path: FilePath, *more_paths: FilePath) -> Self:
        """Read JSON or YAML files, merged by top-level key."""
        sources = [open_part(one) for one in (path, *more_paths)]
        return cls.parse(merge(sources), *sources)


class Request(InParts):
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

    @model_validator(mode="before")
    @classmethod
    def _not_of_a_fleet(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and "machines" in data and "topology" not in data:
            message = "are for `shardplan size`, which works out a topology. A plan needs one"
            raise InvalidRequestError.at("machines", message)
        return data

    @classmethod
    def parse(cls, data: Any, *sources: Source) -> Self:
        """Validate plain data. Errors get their file and line from the data's `sources`."""
        try:
            return super().parse(data, *sources)
        except InvalidRequestError as error:
            problems = list(error.problems)
        # Pydantic checks constraints against the other fields only once all of those are right.
        if isinstance(data, dict) and data.get("constraints") and len(problems) < MAX_PROBLEMS:
            with contextlib.suppress(ValueError):
                constraints = _CONSTRAINTS.validate_python(data["constraints"])
                parts = _or_none(Model, data.get("model")), _or_none(Topology, data.get("topology"))
                problems += located(islice(mismatches(constraints, *parts), MAX_PROBLEMS), sources)
            problems = list(dict.fromkeys(problems))[:MAX_PROBLEMS]
        raise InvalidRequestError(problems)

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
        for index, module in enumerate(self.model.modules):
            if device := module.given("output_device"):
                self._check_device(device, f"model.modules[{index}].output_device")
        groups = self.topology.device_groups
        first = min(groups, key=lambda g: (g.remote, g.compute_device != "cuda", g.on_disk))
        self._fill("model", self.model.with_output_devices(Device(device_group=first.name)))
        self._fill("preferred_sharding_types", self.preferred_sharding_types or None)
        check_limit(self._batch_bytes(), MAX_BATCH_BYTES, "bytes for one batch", "batch_size")
        self.rules()
        return self

    def _check_device(self, device: Device, path: str) -> None:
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


def _or_none(part: type[Value], data: Any) -> Any:
    try:
        return part.model_validate(data)
    except InvalidRequestError:
        return None


def read_request(content: bytes, name: str) -> Source:
    """A request, or a part of one. Any other kind of text is refused as such."""
    try:
        source = read_source(content, name)
    except InvalidRequestError as error:
        if _OWN_KEYS.search(content.replace(b"\0", b"")):  # UTF-16 has a NUL beside each letter
            raise
        fault = error.problems[0]
    else:
        if not (cause := _foreign(source.data)):
            return source
        fault = Problem("", cause, name)
    raise InvalidRequestError([replace(fault, message=f"{fault.message}. {_NOT_A_REQUEST}")])


def _foreign(data: object) -> str | None:
    """What shows that this data was never meant as a request, if anything."""
    if not isinstance(data, dict):
        return f"must be a mapping of fields, not {shown(data)}"
    model = data.get("model")
    if data.keys() & {"topology", "device_groups", "modules", "request", *_OF_FLEETS} or (
        isinstance(model, dict) and "modules" in model
    ):
        return None
    keys = islice(data, MAX_PROBLEMS)
    fields = [*Request.model_fields, *_OF_FLEETS]
    unknown = next((key for key in keys if not nearest(key, fields)), None)
    if unknown is not None:
        return f"has the field {shown(unknown)}, and neither `model.modules` nor `topology`"
    return None


def open_part(path: FilePath) -> Source:
    return read_part(read_file(path), file_name(path))


def read_part(content: bytes, name: str) -> Source:
    """One of the files of a request, ready to be merged."""
    source = read_request(content, name)
    keys = set(source.data)
    if keys >= {"format_version", "request"}:
        message = "is a plan, not a request; to replan from it, give it as `previous`"
        message = "is a fleet, not a request" if is_fleet(source.data) else message
        raise InvalidRequestError([Problem("", message, source.name)])
    # A file that `Topology.save` wrote, or that holds a bare model, has no key to merge by.
    for key, only in (("topology", "device_groups"), ("model", "modules")):
        if keys == {only}:
            return source.under(key)
    return source
