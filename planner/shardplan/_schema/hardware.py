"""The figures that price one rank, and the presets that ship with the package."""

import json
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    GetPydanticSchema,
    TypeAdapter,
    ValidationInfo,
)

from shardplan._documents.document import Value
from shardplan._documents.fields import one_of, real
from shardplan._documents.messages import did_you_mean, shown
from shardplan._documents.scalars import read_name
from shardplan._errors import InvalidRequestError
from shardplan._schema.field_types import Flag, Name, Size

Duration = Annotated[float, real(0, 10**9)]
Rate = Annotated[float, real(1e-6, 10**9), Field(description="Gigabytes (10^9 bytes) a second.")]

_DEFAULT_PRESET = {"cuda": "a100", "cpu": "cpu"}
# Figures that the first release lacked. A request that has all the others is complete.
_LATER_FIGURES = (
    *("call_us", "output_us", "check_ns", "send_ns", "start_us", "kernel_us"),
    *("message_us", "worker_us", "message_gb_per_s", "thread_gain", "measured", "disk"),
)
# Keeps a docstring out of the published JSON Schema, where these models have no description.
_UNDESCRIBED = ConfigDict(json_schema_extra=lambda schema: schema.pop("description", None))


class Link(Value):
    """The latency and bandwidth of a connection between two devices."""

    model_config = _UNDESCRIBED

    latency_us: Duration = Field(description="One way, for one transfer.")
    gb_per_s: Rate


class Disk(Value):
    """The time to read pages that are not in the system's page cache."""

    model_config = _UNDESCRIBED

    latency_us: Duration = Field(description="The wait for a call's first page.")
    page_us: Duration = Field(description="Each page of 4 KiB, when many are asked for together.")


class Hardware(Value):
    """The figures from which the cost model predicts one rank's time."""

    model_config = _UNDESCRIBED

    preset: Name = Field(description="The preset that gave the figures that were left out.")
    launch_us: Duration = Field(description="One kernel call.")
    feature_us: Duration = Field(description="Each feature of each pooled shard in a call.")
    bag_ns: Duration = Field(description="Each bag, even an empty one, or row of a sequence.")
    id_ns: Duration = Field(description="Each id.")
    element_ns: Duration = Field(description="Decoding and adding one element of a row.")
    unpack_ns: Duration = Field(description="Added for each element of an INT4 or INT2 row.")
    cache_bytes: Size = Field(description="Rows are quickest while one rank's fit in this much.")
    cache_reach: Annotated[float, real(1, 10**6)] = Field(
        description="Outer caches and the TLB still help up to this many times `cache_bytes`."
    )
    miss_ns: Duration = Field(description="Added for each row that is not in the cache.")
    read_gb_per_s: Rate = Field(description="Reading a row that is not in the cache.")
    write_gb_per_s: Rate = Field(description="Writing the kernel's output.")
    route_ns: Duration = Field(description="As output device: its host's time to route one id.")
    piece_us: Duration = Field(description="As output device: each shard's piece of an output.")
    copy_us: Duration = Field(description="As output device: added for each data-parallel copy.")
    merge_gb_per_s: Rate = Field(description="As output device: copying or adding a piece.")
    call_us: Duration = Field(description="As output device: its host's fixed time for a module.")
    output_us: Duration = Field(
        description="As output device: its host's time for each sequence or sharded output."
    )
    check_ns: Duration = Field(description="As output device: its host's time to check one bag.")
    send_ns: Duration = Field(
        description="As output device: its host's time to copy one id into an uncut table's job."
    )
    start_us: Duration = Field(
        description="The launcher's time to start one kernel call here, and to take its answer."
    )
    kernel_us: Duration = Field(description="Each CUDA kernel of a call, after the first.")
    message_us: Duration = Field(description="If remote: added to `start_us`.")
    worker_us: Duration = Field(description="If remote: the worker's own time for each call.")
    message_gb_per_s: Rate = Field(description="If remote: the most that a link's software moves.")
    thread_gain: Annotated[float, real(0, 1)] = Field(
        description="The speed that each further core adds to a large call, as a share of one's."
    )
    measured: Flag = Field(description="Whether the figures were measured on the machine itself.")
    peer_link: Link = Field(description="To a device of the same kind in the same host.")
    host_link: Link = Field(description="Between a GPU and its host's memory.")
    network_link: Link = Field(description="To another host.")
    disk: Disk | None = Field(
        default=None,
        exclude_if=lambda disk: disk is None,
        description="Only a group with `storage: disk` has these.",
    )


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Each preset's figures. `hardware.json` keeps a source beside every one."""
    data = json.loads(resources.files("shardplan").joinpath("hardware.json").read_text())
    return {
        name: {"preset": name, **{field: entry["value"] for field, entry in figures.items()}}
        for name, figures in data.items()
    }


def _of_group(given: Any, info: ValidationInfo) -> dict[str, Any]:
    # The device is None if the group's compute_device is wrong, which is reported by itself.
    return over_preset(given, info.data.get("compute_device"), info.data.get("storage") == "disk")


def over_preset(given: Any, device: str | None, on_disk: bool) -> dict[str, Any]:
    """All the figures for a group's `hardware`: those given, laid over those of the preset."""
    if isinstance(given, Hardware):
        given = given.model_dump()
    if not isinstance(given, str | Mapping | None):
        raise ValueError(f"must be a preset's name or a mapping of figures, not {shown(given)}")
    figures = {"preset": given} if isinstance(given, str) else dict(given or {})
    name = figures.pop("preset", _DEFAULT_PRESET[device or "cpu"])
    complete = figures.keys() >= Hardware.model_fields.keys() - {"preset", *_LATER_FIGURES}
    try:
        preset = _preset(read_name(name), device, complete)
    except ValueError as error:
        path = "" if isinstance(given, str) else "preset"
        raise InvalidRequestError.at(path, str(error)) from None
    for field, value in figures.items():
        if isinstance(value, Mapping) and isinstance(preset.get(field), Mapping):
            figures[field] = {**preset[field], **value}
    if not on_disk:  # so that one calibration suits both kinds of group
        return preset | figures | {"disk": None}
    if figures.get("disk") is None:
        figures["disk"] = presets()["cpu"]["disk"]
    return preset | figures


def _preset(name: str, device: str | None, complete: bool) -> dict[str, Any]:
    key = name.strip().lower()
    choices = [p for p in presets() if device in (None, "cpu" if p.startswith("cpu") else "cuda")]
    if key in choices:
        return presets()[key]
    if key in presets():
        raise ValueError(
            f"{shown(name)} is not a preset for compute_device {device}, "
            f"which has {', '.join(choices)}"
        )
    if complete:
        # The name is then only a label, so a plan made with a newer version's preset opens.
        return presets()[_DEFAULT_PRESET[device or "cpu"]] | {"preset": name}
    raise ValueError(f"no hardware preset is named {shown(name)}{did_you_mean(name, choices)}")


def _json_schema(core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
    """The JSON schema of `Hardware`. A group's `hardware` is written in full, and read as a name,
    some figures, or null."""
    full = handler(core)
    if handler.mode == "serialization":
        return full
    names = TypeAdapter(Annotated[str, one_of(presets())]).json_schema()["anyOf"]
    figures = Hardware.model_json_schema()
    link, disk = map(figures.pop("$defs").get, ("Link", "Disk"))
    del figures["required"], link["required"], disk["required"]
    figures["properties"]["disk"]["anyOf"][0] = disk
    for name, field in figures["properties"].items():
        if field.pop("$ref", None):
            figures["properties"][name] = link | field
    return {"anyOf": [*names, figures, {"type": "null"}]}


FIGURES_SCHEMA = GetPydanticSchema(None, _json_schema)
PresetOrFigures = Annotated[Hardware, BeforeValidator(_of_group), FIGURES_SCHEMA]
