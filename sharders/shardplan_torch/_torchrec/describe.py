"""A torch model's modules and tables, as a request lists them."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from shardplan import ModelError
from shardplan._documents.messages import format_bytes
from shardplan._schema import Model, Module, most_specific
from shardplan_torch._torchrec.collections import (
    collection_at,
    find_collections,
    is_empty,
    is_float,
    module_spec,
    outermost,
    validated,
)
from shardplan_torch._torchrec.plain import PLAIN

# A plain embedding of this size is worth a warning when it is left out.
_LARGE_BYTES = 16 << 20


def tables_of(
    model: nn.Module, data_type: str | Mapping[str, str] | None, paths: Iterable[str] | None
) -> tuple[Model, dict[str, nn.Module], set[int]]:
    """The tables, their modules by path, and which tables' types are settled, since `data_type`
    names them or their modules are quantized. See `describe`."""
    chosen = find_collections(model) if paths is None else _at_paths(model, paths)
    if not chosen:
        raise ModelError(
            f"{type(model).__name__} has no EmbeddingBagCollection or EmbeddingCollection, "
            "and no nn.EmbeddingBag or nn.Embedding"
        )
    spec = Model(modules=tuple(module_spec(path, module) for path, module in chosen.items()))
    typed = with_data_types(spec, data_type)
    _check_types_kept(spec, typed, chosen)
    _warn_of_large(model, chosen)
    fixed = {i for i, (module, _) in enumerate(spec.tables()) if not is_float(chosen[module.path])}
    return typed, chosen, fixed.union(data_types_by_index(spec, data_type))


def with_data_types(spec: Model, data_type: str | Mapping[str, str] | None) -> Model:
    """The same tables, with one type for all, or with types by table name or glob."""
    chosen = data_types_by_index(spec, data_type)
    indices = range(len(spec.tables()))
    return with_fields(spec, ({"data_type": chosen[i]} if i in chosen else {} for i in indices))


def _at_paths(model: nn.Module, paths: Iterable[str]) -> dict[str, nn.Module]:
    listed = [paths] if isinstance(paths, str) else paths
    found = {path: collection_at(model, path) for path in listed}
    return {path: module for path, module in found.items() if not is_empty(module)}


def data_types_by_index(
    spec: Model, data_type: str | Mapping[str, str] | None
) -> dict[int, object]:
    if data_type is None:
        return {}
    if isinstance(data_type, Mapping):
        spelled = {key: _spelled(kind) for key, kind in data_type.items()}
        return most_specific(spec, spelled, "data_type")
    return dict.fromkeys(range(len(spec.tables())), _spelled(data_type))


def _spelled(data_type: object) -> object:
    """A data type's name, from a string or from TorchRec's enum."""
    return getattr(data_type, "name", data_type)


def _warn_of_large(model: nn.Module, chosen: Mapping[str, nn.Module]) -> None:
    left_out = {
        path: module.weight.nbytes
        for path, module in outermost(model).items()
        if isinstance(module, PLAIN) and module not in chosen.values()
    }
    for path, size in left_out.items():
        if size >= _LARGE_BYTES:
            warnings.warn(
                f"Module {path!r} is a plain embedding of {format_bytes(size)}, and is left out. "
                "To plan it too, name it in `paths`, with the other modules",
                RuntimeWarning,
                stacklevel=4,
            )


def with_fields(spec: Model, changes: Iterable[dict[str, Any]]) -> Model:
    """The same tables, each with its changes."""
    remaining = iter(changes)
    modules: list[Module] = []
    for module in spec.modules:
        fields = module.model_dump(exclude_unset=True)
        fields["tables"] = [table | next(remaining) for table in fields["tables"]]
        modules.append(validated(fields))
    return Model(modules=tuple(modules))


def _check_types_kept(before: Model, after: Model, collections: Mapping[str, nn.Module]) -> None:
    for (module, old), (_, new) in zip(before.tables(), after.tables(), strict=True):
        if old.data_type != new.data_type and not is_float(collections[module.path]):
            raise ModelError(
                f"table {old.name!r} of module {module.path!r} is already quantized to "
                f"{old.data_type}, so it cannot become {new.data_type}"
            )
