"""A fleet request: a model, the traffic that it must serve, and the machines that can be rented."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from shardplan._documents.document import Value
from shardplan._documents.fields import integer, list_of, real
from shardplan._documents.limits import (
    MAX_BATCH_SIZE,
    MAX_GPUS,
    MAX_MACHINES,
    MAX_MS,
    MAX_RANKS,
    MAX_SPARE,
    MIN_PER_S,
)
from shardplan._documents.messages import format_bytes
from shardplan._documents.scalars import PERCENT_PATTERN
from shardplan._errors import InvalidRequestError
from shardplan._schema.constraints import Constraints
from shardplan._schema.field_types import Name, Preference, Size
from shardplan._schema.hardware import FIGURES_SCHEMA, Hardware, over_preset
from shardplan._schema.model import Model, check_distinct
from shardplan._schema.request import InParts, Request
from shardplan._schema.topology import share_of

#: The device groups of a fleet's plan, which constraints may name.
GPU, HOST, DISK, WORKERS = "gpu", "host", "disk", "workers"
MOST_WORKER_RANKS = 1_024

_Milliseconds = Annotated[float, real(0, MAX_MS)]
_Reserve = Annotated[
    Size,
    BeforeValidator(
        lambda given, info: share_of(info.data.get("memory", 0), given),
        Size | Annotated[str, Field(pattern=PERCENT_PATTERN, examples=["10%"])],
    ),
]


def _cpu_figures(given: Any, info: ValidationInfo) -> dict[str, Any]:
    return over_preset(given, "cpu", on_disk=bool(info.data.get("disk")))


def _gpu_figures(given: Any) -> dict[str, Any]:
    return over_preset(given, "cuda", on_disk=False)


def _check_reserve(memory: int, reserve: int) -> None:
    if reserve > memory:
        message = f"is {format_bytes(reserve - memory)} more than the memory"
        raise InvalidRequestError.at("reserve", message)


class Traffic(Value):
    """What a fleet must serve. One request is one batch of `batch_size`."""

    requests_per_s: Annotated[float, real(MIN_PER_S, 10**9)] = Field(description="At the peak.")
    p99_ms: Annotated[float, real(0.001, MAX_MS)] = Field(
        description="The time within which 99% of the requests are to be answered."
    )
    dense_ms: _Milliseconds = Field(
        description="One core's time for a request, outside the lookups."
    )
    python_ms: _Milliseconds = Field(
        default=0.0, description="The part of `dense_ms` that holds Python's GIL."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.python_ms > self.dense_ms:
            message = f"is a part of dense_ms, and so cannot be more than {self.dense_ms:g}"
            raise InvalidRequestError.at("python_ms", message)
        return self


class Gpus(Value):
    """The GPUs of one machine."""

    count: Annotated[int, integer(1, MAX_GPUS)] = Field(default=1, description="How many it has.")
    memory: Size = Field(description="Of each.")
    reserve: _Reserve = Field(default=0, description="Kept free on each, for the dense model.")
    hardware: Annotated[Hardware, BeforeValidator(_gpu_figures), FIGURES_SCHEMA] = Field(
        default=cast(Any, None), validate_default=True, description="As a cuda group's."
    )
    dense_ms: _Milliseconds | None = Field(
        default=None,
        description="The first GPU's time for a request's dense layers. Default: they stay on the "
        "cores.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_reserve(self.memory, self.reserve)
        return self


class Machine(Value):
    """One kind of machine on the price list."""

    name: Name = Field(description="Any name, such as an instance type.")
    price: Annotated[float, real(1e-9, 10**12)] = Field(
        description="In any unit, such as dollars an hour."
    )
    cores: Annotated[int, integer(1, MAX_RANKS)] = Field(description="That its process may use.")
    memory: Size = Field(description="That its process may use.")
    reserve: _Reserve = Field(
        default=0, description="Kept free for the dense model: a size, or a share: `10%`."
    )
    disk: Size = Field(default=0, description="The room on its local disk, for cold rows.")
    hardware: Annotated[Hardware, BeforeValidator(_cpu_figures), FIGURES_SCHEMA] = Field(
        default=cast(Any, None), validate_default=True, description="As a cpu group's."
    )
    gpus: Gpus | None = Field(default=None, description="Null if it has none.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_reserve(self.memory, self.reserve)
        return self


class FleetRequest(InParts):
    """A request with `traffic` and `machines` in place of a topology."""

    model: Model = Field(description="The embedding collections and their tables.")
    batch_size: Annotated[int, integer(1, MAX_BATCH_SIZE)] = Field(
        default=256, description="The samples in one request."
    )
    traffic: Traffic = Field(description="The target.")
    spare: Annotated[int, integer(0, MAX_SPARE)] = Field(
        default=1, description="The machines that may be lost at once."
    )
    machines: Annotated[tuple[Machine, ...], list_of(Machine, MAX_MACHINES, "machines", 1)] = Field(
        description="The price list."
    )
    constraints: Constraints = Field(
        default=cast(Any, {}),
        validate_default=True,
        description="As in a request. The groups are `gpu`, `host`, `disk` and `workers`.",
    )
    preferred_sharding_types: Preference | None = Field(
        default=None, description="As in a request."
    )

    @model_validator(mode="before")
    @classmethod
    def _no_topology(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and "topology" in data:
            message = "is what sizing works out: give `traffic` and `machines` in its place"
            raise InvalidRequestError.at("topology", message)
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_distinct((machine.name for machine in self.machines), "machines[{}].name", "name")
        self.on_every_group()
        return self

    def on_every_group(self, host: Hardware | None = None) -> Request:
        """A request for checking and pricing the model, with these figures for `host`. Its groups
        have no memory."""
        named = [rank for each in self.constraints.values() for rank in each.ranks or ()]
        named += [m.output_device.rank for m in self.model.modules if m.output_device]
        ranks = min(max(named, default=0) + 1, MOST_WORKER_RANKS)
        groups: list[dict[str, Any]] = [
            {"name": GPU, "compute_device": "cuda", "world_size": min(ranks, MAX_GPUS)},
            {"name": HOST, "compute_device": "cpu", "hardware": host},
            {"name": DISK, "compute_device": "cpu"},
            {"name": WORKERS, "compute_device": "cpu", "world_size": ranks},
        ]
        return self.on([group | {"memory": 0} for group in groups])

    def on(self, groups: list[dict[str, Any]], **changes: Any) -> Request:
        """The request for a plan of this model on these device groups."""
        shared = ("model", "batch_size", "constraints", "preferred_sharding_types")
        fields = {name: getattr(self, name) for name in shared} | changes
        return Request.parse(fields | {"topology": {"device_groups": groups}})
