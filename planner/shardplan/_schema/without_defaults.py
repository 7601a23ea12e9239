"""A request as a person would write it: without the defaults that reading it fills in.

A plan holds its request filled in. That form is hard to edit, since many of its values follow from
others: a new `world_size` no longer matches the `devices` that were derived from the old one.
"""

from typing import Any

from shardplan._documents.scalars import read_size
from shardplan._schema.hardware import Hardware, presets
from shardplan._schema.model import Table
from shardplan._schema.request import Request


def concise(request: Request) -> dict[str, Any]:
    """Plain data that reads as `request` again."""
    data = request.model_dump(mode="json", exclude_defaults=True)
    modules, groups = data["model"]["modules"], data["topology"]["device_groups"]
    written_tables = (table for module in modules for table in module["tables"])
    for written, (_, table) in zip(written_tables, request.model.tables(), strict=True):
        _shorten_table(written, table)
    for written in groups:
        written["hardware"] = _over_preset(written["hardware"])
        for field in written.keys() & {"memory", "reserve", "page_cache"}:
            written[field] = _with_units(written[field])

    # These defaults depend on the whole topology, so the request is read once without them.
    output_devices = [written.pop("output_device") for written in modules]
    devices = [written.pop("devices", None) for written in groups]
    bare = Request.parse(data)
    for index, module in enumerate(request.model.modules):
        if module.output_device != bare.model.modules[index].output_device:
            modules[index]["output_device"] = output_devices[index]
    if bare.topology != request.topology:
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
    """A size in the largest unit that spells it exactly with two decimals, such as `22.5GiB`."""
    if isinstance(size, list):
        return [_with_units(each) for each in size]
    count = read_size(size)
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        number = round(count / read_size(f"1{unit}"), 2)
        if number >= 1 and read_size(text := f"{number:.15g}{unit}") == count:
            return text
    return size
