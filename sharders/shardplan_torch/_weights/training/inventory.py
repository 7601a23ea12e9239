"""A checkpoint's tables, told from its keys alone, for when there is no model to ask."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

import torch

from shardplan._schema import Model
from shardplan_torch._torchrec.collections import validated
from shardplan_torch._torchrec.plain import table_name
from shardplan_torch._weights.training.keys import (
    HOLDERS,
    LIKELY_WRAPPERS,
    WRAPPERS,
    is_optimizer,
    listed,
    steps_of,
)
from shardplan_torch._weights.training.quantized import QuantizedRows
from shardplan_torch._weights.training.source import FLOAT_ROWS
from shardplan_torch._weights.training.tensors import SavedState

_KINDS = {holder: kind for kind, holder in HOLDERS.items()}
# A weight of this many values, with no bias beside it, is more likely a table than a layer.
_LARGE_VALUES = 1 << 22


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
    keys = _chosen_keys(state, paths)
    modules: dict[str, dict[str, Any]] = {}
    for key in keys:
        path, kind, name = _place(key)
        module = modules.setdefault(path, {"path": path, "kind": kind or "embedding_bag"})
        module.setdefault("tables", []).append({"name": name, **_shape_and_type(state, key)})
    weights = _likely_tables(state, plain=True)
    left_out = [
        k for k in weights if k not in keys and prod(state.tensors[k].shape) >= _LARGE_VALUES
    ]
    for found, guess in (
        ([k for k in keys if not _place(k)[1]], "These are taken for nn.EmbeddingBag modules. An "
         "nn.Embedding has the kind `embedding`, and --path leaves out other layers:"),
        ([k for k in keys if state.tensors[k].dtype == torch.uint8], "These are quantized, so "
         "their types and widths are guessed from their bytes:"),
        (left_out, "These large weights are left out. If they are tables, name them with --path:"),
    ):  # fmt: skip
        if found:
            guesses.append(guess + listed(state, found))
    return Inventory(Model(modules=tuple(map(validated, modules.values()))), state, guesses)


def _place(key: str) -> tuple[str, str | None, str]:
    """A weight's module path, the kind of its collection if it is in one, and its table's name."""
    *steps, _ = steps_of(key, WRAPPERS)
    kind = _KINDS.get(steps[-2]) if len(steps) > 1 else None
    # DistributedDataParallel's "module" is far more common than a layer of that name.
    path = ".".join(step for step in (steps[:-2] if kind else steps) if step != "module")
    return path, kind, steps[-1] if kind else table_name(path)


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
    in_collections = [] if plain else [key for key in weights if _place(key)[1]]
    return in_collections or [
        key for key in weights if f"{key.removesuffix('weight')}bias" not in state.tensors
    ]


def _chosen_keys(state: SavedState, paths: Sequence[str]) -> list[str]:
    weights = _weights(state)
    for glob in paths:
        if not any(fnmatchcase(_place(key)[0], glob) for key in weights):
            raise state.error(
                f"has no module that --path {glob!r} matches:{listed(state, weights)}"
            )
    named = [key for key in weights if any(fnmatchcase(_place(key)[0], glob) for glob in paths)]
    if not (keys := named or _likely_tables(state)):
        others = f". Its keys are:{listed(state, list(state.tensors))}" if state.tensors else ""
        raise state.error(f"has no embedding table{others}")
    return keys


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
