"""A request as a person would write it: without the defaults that reading it fills in.

A plan holds its request filled in. That form is hard to edit, since many of its values follow from
others: a new `world_size` no longer matches the `devices` that were derived from the old one.
"""

import math
from typing import Any

from shardplan._documents.scalars import read_percent, read_size, short_size
from shardplan._schema.hardware import Hardware, presets
from shardplan._schema.model import Table
from shardplan._schema.request import Request
from shardplan._schema.topology import Topology


def concise(request: Request) -> dict[str, Any]:
    """Plain data that reads as `request` again."""
    data = request.model_dump(mode="json", exclude_defaults=True)
    data["topology"] = concise_topology(request.topology)
    modules = data["model"]["modules"]
    written_tables = (table for module in modules for table in module["tables"])
    for written, (_, table) in zip(written_tables, request.model.tables(), strict=True):
        _shorten_table(written, table)

    # This default depends on the topology, so the request is read once without it.
    output_devices = [written.pop("output_device") for written in modules]
    bare = Request.parse(data)
    for index, module in enumerate(request.model.modules):
        if module.output_device != bare.model.modules[index].output_device:
            modules[index]["output_device"] = output_devices[index]
    return data


def concise_topology(topology: Topology) -> dict[str, Any]:
    """Plain data that reads as `topology` again."""
    data = topology.model_dump(mode="json", exclude_defaults=True)
    groups = data["device_groups"]
    for written, group in zip(groups, topology.device_groups, strict=True):
        written["hardware"] = _over_preset(written["hardware"])
        for field in written.keys() & {"memory", "reserve", "page_cache"}:
            written[field] = _with_units(written[field])
        if isinstance(written.get("reserve"), int) and isinstance(group.memory, int):
            written["reserve"] = _as_share(written["reserve"], group.memory)
    devices = [written.pop("devices", None) for written in groups]
    if Topology.parse(data) != topology:
        for written, indices in zip(groups, devices, strict=True):
            if indices:
                written["devices"] = indices
    return data


def _shorten_table(written: dict[str, Any], table: Table) -> None:
    if table.feature_names == (table.name,):
        del written["feature_names"]
    if table.max_pooling_factors == table.pooling_factors:
        del written["max_pooling_factors"]
    for field, value in written.items():
        if isinstance(value, float) and value.is_integer():
            written[field] = int(value)


def _over_preset(figures: dict[str, Any]) -> str | dict[str, Any]:
    """The preset's name, with the figures that differ from it."""
    name: str = figures["preset"]
    if name not in presets():
        return figures
    preset = Hardware.model_validate(presets()[name]).model_dump(mode="json")
    own = {field: value for field, value in figures.items() if value != preset[field]}
    return {"preset": name, **own} if own else name


def _with_units(size: Any) -> Any:
    if isinstance(size, list):
        return [_with_units(each) for each in size]
    return short_size(read_size(size)) or size


def _as_share(reserve: int, memory: int) -> int | str:
    share = f"{round(100 * reserve / memory, 1):g}%"
    return share if math.ceil(read_percent(share) * memory) == reserve else reserve
