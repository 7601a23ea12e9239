"""Tells a subclass that only initialises its base differently from one that behaves differently."""

import inspect
import re
from collections.abc import Container
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

# What has no part in a call: the ways to initialise and to print, and Python's own bookkeeping.
_HARMLESS = re.compile(r"reset_parameters|extra_repr|_fill_padding_idx_with_zero|_abc_impl")
_BEHAVIOUR = re.compile(r"__(call|getattr|getattribute|getitem|len|iter)__")
_INITIALISER = re.compile(r"init|reset")
_SETTINGS = bool | int | float | str | None


def base_of(module: nn.Module, known: Container[type]) -> type | None:
    """The known class that it answers as, if any."""
    kind = type_before_parametrizations(module)
    base = next((each for each in kind.__mro__ if each in known), None)
    if base is None or base is kind:
        return base
    added = _added(kind, base)
    helpers = _reached([name for name in added if _INITIALISER.search(name)], added)
    if any(_is_behaviour(name, value, base, helpers) for name, value in added.items()):
        return None
    is_plain = issubclass(base, nn.Embedding | nn.EmbeddingBag)
    own = {*module._parameters, *([*module._buffers, *module._modules] if is_plain else ())}
    return None if own - {"weight", "parametrizations"} else base


def settings_of(module: nn.Module) -> dict[str, object]:
    """A module's public numbers and texts, which a model may read from what takes its place."""
    found = _added(type(module), nn.Module) | vars(module)
    return {k: x for k, x in found.items() if isinstance(x, _SETTINGS) and not k.startswith("_")}


def _added(kind: type, base: type) -> dict[str, Any]:
    own = (each for each in reversed(kind.__mro__) if each not in base.__mro__)
    return {name: value for each in own for name, value in vars(each).items()}


def _reached(names: list[str], added: dict[str, Any]) -> list[str]:
    """These methods, and all that they call."""
    for name in names:  # which grows
        code = getattr(inspect.unwrap(added[name]), "__code__", None)
        names += [x for x in (code.co_names if code else ()) if x in added and x not in names]
    return names


def _is_behaviour(name: str, value: object, base: type, helpers: Container[str]) -> bool:
    if name.startswith("__"):
        return bool(_BEHAVIOUR.fullmatch(name))
    if hasattr(base, name):
        return not _HARMLESS.fullmatch(name)
    return name not in helpers and not (isinstance(value, _SETTINGS) or name.isupper())
