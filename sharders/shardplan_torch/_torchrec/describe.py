"""`describe`: the `model` part of a request, read from a torch model."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from shardplan import ModelError
from shardplan._documents.messages import format_bytes
from shardplan._schema import Model, Module, most_specific
from shardplan_torch._arguments import OnBadId, check_on_bad_id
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
from shardplan_torch._torchrec.samples import measure

# A plain embedding of this size is worth a warning when it is left out.
_LARGE_BYTES = 16 << 20


def describe(
    model: nn.Module,
    samples: object = None,
    *,
    data_type: str | Mapping[str, str] | None = None,
    paths: Iterable[str] | None = None,
    on_bad_id: OnBadId = "raise",
) -> Model:
    """The model's embedding collections and their tables. No weights are read.

    Args:
        model: has TorchRec collections or plain embeddings: float, quantized, on the meta device,
            or from `shard`.
        samples: batches of real traffic, from which pooling factors and `access_cdf` are measured:
            a KeyedJaggedTensor, or any iterable, mapping or dataclass that holds some. For a plain
            embedding, a sample maps its path to its input, or to a tuple of its arguments.
        data_type: what float tables are to be quantized to, such as "INT8", or that by table name
            or glob, where the most specific key wins. Left out, they keep their own type.
        paths: the modules to describe, as in `named_modules()`. By default all collections, or if
            there is none, every `nn.Embedding` and `nn.EmbeddingBag`.
        on_bad_id: as in `shard`, for an id out of range in the samples. With "zero" it counts in
            its bag's length and for no row. With "clamp" it counts for the nearest row.
    """
    check_on_bad_id(on_bad_id)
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
    if samples is None:
        return typed
    return _apply(typed, (table.fields() for table in measure(spec, chosen, samples, on_bad_id)))


def with_data_types(spec: Model, data_type: str | Mapping[str, str] | None) -> Model:
    """The same tables, with one type for all, or with types by table name or glob."""
    chosen = _data_types(spec, data_type)
    indices = range(len(spec.tables()))
    return _apply(spec, ({"data_type": chosen[i]} if i in chosen else {} for i in indices))


def _at_paths(model: nn.Module, paths: Iterable[str]) -> dict[str, nn.Module]:
    listed = [paths] if isinstance(paths, str) else paths
    found = {path: collection_at(model, path) for path in listed}
    return {path: module for path, module in found.items() if not is_empty(module)}


def _data_types(spec: Model, data_type: str | Mapping[str, str] | None) -> dict[int, object]:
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
                stacklevel=3,
            )


def _apply(spec: Model, changes: Iterable[dict[str, Any]]) -> Model:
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
