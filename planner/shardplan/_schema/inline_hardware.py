"""A group's `hardware` as people write it: a preset's name, or figures laid over a preset's."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler, ValidationInfo
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from shardplan._documents.fields import NULL, any_of, word
from shardplan._documents.messages import did_you_mean, shown
from shardplan._documents.scalars import read_name
from shardplan._errors import InvalidRequestError
from shardplan._schema.hardware import DEFAULT_PRESET, Hardware, presets


def _presets_for(compute_device: str) -> list[str]:
    return [name for name in presets() if name.startswith("cpu") == (compute_device == "cpu")]


def _read(given: Any, info: ValidationInfo) -> Hardware:
    if isinstance(given, Hardware):
        given = given.model_dump()
    if not isinstance(given, str | Mapping | None):
        raise ValueError(f"must be a preset's name or a mapping of figures, not {shown(given)}")
    figures = {"preset": given} if isinstance(given, str) else dict(given or {})
    # Where compute_device is wrong, that is reported; a preset then has no type to agree with.
    device = info.data.get("compute_device")
    named = figures.pop("preset", DEFAULT_PRESET[device or "cpu"])
    complete = figures.keys() >= Hardware.model_fields.keys() - {"preset"}
    try:
        base = _base(read_name(named), device, complete)
    except ValueError as error:
        raise InvalidRequestError.at(
            "" if isinstance(given, str) else "preset", str(error)
        ) from None
    for field, value in figures.items():
        if isinstance(value, Mapping) and isinstance(base.get(field), Mapping):
            figures[field] = {**base[field], **value}
    return Hardware.model_validate(base | figures)


def _base(name: str, device: str | None, complete: bool) -> dict[str, Any]:
    known = name.strip().lower()
    choices = list(presets()) if device is None else _presets_for(device)
    if known in choices:
        return presets()[known]
    if known in presets():
        raise ValueError(
            f"{shown(name)} is not a preset for compute_device {device}, "
            f"which has {', '.join(choices)}"
        )
    if complete:
        # The name is then only a label. So a plan made with a newer version's preset opens.
        return {"preset": name}
    raise ValueError(f"no hardware preset is named {shown(name)}{did_you_mean(name, choices)}")


def _partial(schema: JsonSchemaValue, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
    """`schema` with nothing required, at any depth."""
    whole = {**handler.resolve_ref_schema(schema), **schema}
    found = {key: value for key, value in whole.items() if key not in ("$ref", "required")}
    if "properties" in found:
        found["properties"] = {k: _partial(v, handler) for k, v in found["properties"].items()}
    return found


class _Inline:
    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.with_info_before_validator_function(_read, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        if handler.mode == "serialization":
            return handler(schema)
        return any_of(word(presets()).accepts, _partial(handler(schema), handler), NULL)


InlineHardware = Annotated[Hardware, _Inline()]
