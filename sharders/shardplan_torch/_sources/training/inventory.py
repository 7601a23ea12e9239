"""A checkpoint's tables, told from its keys alone, for when there is no model to ask."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

import torch

from shardplan._schema import Model
from shardplan_torch._sources.training.keys import (
    HOLDERS,
    LIKELY_WRAPPERS,
    WRAPPERS,
    is_optimizer,
    listed,
    steps_of,
)
from shardplan_torch._sources.training.quantized import QuantizedRows
from shardplan_torch._sources.training.source import FLOAT_ROWS
from shardplan_torch._sources.training.step_keys import is_processed
from shardplan_torch._sources.training.tensors import SavedState
from shardplan_torch._torchrec.collections import validated
from shardplan_torch._torchrec.plain import table_name

_KINDS = {holder: kind for kind, holder in HOLDERS.items()}
# A weight of this many values, with no bias beside it, is more likely a table than a layer.
_LARGE_VALUES = 1 << 22
_PLAIN = (
    "These are taken for nn.EmbeddingBag modules. An nn.Embedding has the kind `embedding`, and "
    "--path leaves out other layers:"
)
_QUANTIZED = "These are quantized, so their types and widths are guessed from their bytes:"
_LEFT_OUT = "These large weights are left out. If they are tables, name them with --path:"


class _Place(NamedTuple):
    """Where a table is in the model."""

    path: str
    kind: str | None  # of its collection, if it is in one
    name: str


class Inventory(NamedTuple):
    """The tables that a checkpoint's keys show."""

    model: Model  # with the types in which they are saved
    state: SavedState  # the part of the checkpoint under the prefix
    guesses: list[str]  # what the user should check, as sentences


def take_inventory(state: SavedState, prefix: str | None, paths: Sequence[str]) -> Inventory:
    """Module paths are keys less `prefix`, which None leaves to be guessed. `paths` are globs that
    choose modules; by default those are the collections, or failing any, the plain embeddings."""
    guesses = []
    if prefix is None and (prefix := _likely_prefix(state)):
        guesses.append(
            f"Module paths leave out {prefix!r}, which the keys start with. If the served model's "
            "own paths start with some of that, give the rest as --prefix."
        )
    state = state.under(prefix or "")
    keys = _chosen(state, paths)
    modules: dict[str, dict[str, Any]] = {}
    for key, (path, kind, name) in keys.items():
        module = modules.setdefault(path, {"path": path, "kind": kind or "embedding_bag"})
        if "tables" not in module and is_processed(state, key):
            module["is_weighted"] = True
        module.setdefault("tables", []).append({"name": name, **_shape_and_type(state, key)})
    weights = _likely_tables(state, plain=True)
    left_out = [
        k for k in weights if k not in keys and prod(state.tensors[k].shape) >= _LARGE_VALUES
    ]
    doubts = {
        _PLAIN: [key for key, place in keys.items() if not place.kind],
        _QUANTIZED: [key for key in keys if state.tensors[key].dtype == torch.uint8],
        _LEFT_OUT: left_out,
    }
    guesses += [doubt + listed(state, found) for doubt, found in doubts.items() if found]
    return Inventory(Model(modules=tuple(map(validated, modules.values()))), state, guesses)


def _place(key: str, plain: bool = False) -> _Place:
    """What a weight's key says. With `plain`, it is read as a plain embedding's in any case."""
    *steps, _ = steps_of(key, WRAPPERS)
    kind = _KINDS.get(steps[-2]) if len(steps) > 1 and not plain else None
    # DistributedDataParallel's "module" is far more common than a layer of that name.
    path = ".".join(step for step in (steps[:-2] if kind else steps) if step != "module")
    return _Place(path, kind, steps[-1] if kind else table_name(path))


def _weights(state: SavedState) -> list[str]:
    """The keys that can be tables."""
    return [
        key
        for key, saved in state.tensors.items()
        if key.rpartition(".")[2] == "weight"
        and len(saved.shape) == 2
        and saved.dtype in (*FLOAT_ROWS, torch.uint8)
        and not is_optimizer(tuple(saved.nesting.split(".")))
    ]


def _likely_tables(state: SavedState, plain: bool = False) -> list[str]:
    """The collections' tables. If there are none, or with `plain`, the weights with no bias."""
    weights = _weights(state)
    in_collections = [] if plain else [key for key in weights if _place(key).kind]
    return in_collections or [
        key for key in weights if f"{key.removesuffix('weight')}bias" not in state.tensors
    ]


def _chosen(state: SavedState, paths: Sequence[str]) -> dict[str, _Place]:
    """The tables to take, by key."""
    weights = _weights(state)
    chosen = {} if paths else {key: _place(key) for key in _likely_tables(state)}
    for glob in paths:
        # A model's own dict or list of plain embeddings may be called `embeddings` too.
        readings = ((key, _place(key, plain)) for plain in (True, False) for key in weights)
        if not (named := {key: place for key, place in readings if fnmatchcase(place.path, glob)}):
            raise state.error(
                f"has no module that --path {glob!r} matches:{listed(state, weights)}"
            )
        chosen |= named
    if not chosen:
        others = f". Its keys are:{listed(state, list(state.tensors))}" if state.tensors else ""
        raise state.error(f"has no embedding table{others}")
    return chosen


def _likely_prefix(state: SavedState) -> str:
    """The dicts around all tables, and then the names that wrappers add."""
    keys = _likely_tables(state)
    copies: dict[str, list[str]] = {}
    for key in keys:
        copies.setdefault(key.removeprefix(state.tensors[key].nesting), []).append(key)
    if same := next((found for found in copies.values() if len(found) > 1), None):
        raise state.error(
            f"has a table more than once:{listed(state, same)}\n"
            "Choose one with --prefix, or take all with --prefix ''"
        )
    levels = zip(*(key.split(".")[:-1] for key in keys), strict=False)
    shared = [steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, levels)]
    depth = min((state.tensors[key].nesting.count(".") for key in keys), default=0)
    wrappers = takewhile((WRAPPERS | LIKELY_WRAPPERS).__contains__, shared[depth:])
    return "".join(f"{step}." for step in (*shared[:depth], *wrappers))


def _shape_and_type(state: SavedState, key: str) -> dict[str, object]:
    saved = state.intact(key, "a table")
    rows, columns = saved.shape
    data_type = "FP16" if saved.dtype == torch.float16 else "FP32"
    if saved.dtype == torch.uint8:
        data_type, columns = QuantizedRows.at(state, key, "a table").guess()
    return {"num_embeddings": rows, "embedding_dim": columns, "data_type": data_type}
