"""A fleet: the machines to rent, the plan that they run, and how they are predicted to do."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from shardplan._documents.document import Value
from shardplan._documents.messages import shown
from shardplan._errors import InvalidRequestError
from shardplan._schema.field_types import Name
from shardplan._schema.fleet_request import FleetRequest, Machine
from shardplan._schema.plan import Plan
from shardplan._schema.sealed import Sealed

_Count = Annotated[int, Field(strict=True, ge=1)]
_Bytes = Annotated[int, Field(strict=True, ge=0)]


class Pool(Value):
    """Machines of one kind and role. Each runs one process."""

    role: Literal["launcher", "worker"] = Field(description="What its processes are.")
    machine: Name = Field(description="A name on the request's price list.")
    count: _Count = Field(description="Its machines, with the spare ones.")
    device_group: Name | None = Field(default=None, description="For workers: the plan's group.")
    replicas: _Count | None = Field(default=None, description="For workers: those of each rank.")
    threads: _Count | None = Field(
        default=None, description="For launchers: the requests that each must run at once."
    )
    memory_bytes: _Bytes = Field(description="What a process needs while it switches checkpoints.")
    disk_bytes: _Bytes = Field(description="The same on its local disk.")


class CurvePoint(Value):
    """A fleet's predicted times at one rate."""

    requests_per_s: float = Field(description="Of the whole fleet.")
    p50_ms: float = Field(description="The median.")
    p99_ms: float = Field(description="The 99th percentile.")


class Alternative(Value):
    """The cheapest fleet of another shape, or why there is none."""

    shape: str = Field(description="As a fleet's.")
    price: float | None = Field(default=None, description="Null if there is none.")
    pools: tuple[Pool, ...] = Field(default=(), description="As a fleet's.")
    p99_ms: float | None = Field(default=None, description="As a fleet's.")
    reason: str | None = Field(default=None, description="Why there is none.")


class Fleet(Sealed):
    """The cheapest machines that meet a target. Its times are with `spare` machines lost."""

    kind: ClassVar[str] = "fleet"

    request: FleetRequest = Field(description="The request, with defaults and presets filled in.")
    shape: str = Field(
        description="`memory`, or which of `gpu`, `workers` and `disk` it uses, joined by `+`."
    )
    price: float = Field(description="Of all its machines.")
    pools: tuple[Pool, ...] = Field(description="The launchers, and then any workers.")
    p50_ms: float = Field(description="At the asked rate.")
    p99_ms: float = Field(description="At the asked rate.")
    max_requests_per_s: float = Field(description="The most that still meets the p99.")
    limited_by: str = Field(description="Its busiest resource.")
    utilization: float = Field(description="How busy that is at the asked rate, from 0 to 1.")
    curve: tuple[CurvePoint, ...] = Field(description="Its times, from idle to nearly full.")
    measured: tuple[str, ...] = Field(description="The figures that were measured, or given.")
    assumed: tuple[str, ...] = Field(description="The figures that were assumed.")
    alternatives: tuple[Alternative, ...] = Field(description="One for each other shape.")
    plan: Plan = Field(description="What every launcher and worker runs.")

    def machine_of(self, pool: Pool) -> Machine:
        return next(each for each in self.request.machines if each.name == pool.machine)

    def _check_parts(self) -> None:
        names = {machine.name for machine in self.request.machines}
        for index, pool in enumerate(self.pools):
            if pool.machine not in names:
                message = f"the request has no machine {shown(pool.machine)}"
                raise InvalidRequestError.at(f"pools[{index}].machine", message)
