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
    Steps,
    is_optimizer,
    listed,
    steps_of,
)
from shardplan_torch._sources.training.quantized import QuantizedRows
from shardplan_torch._sources.training.source import FLOAT_ROWS
from shardplan_torch._sources.training.step_keys import StepKeys, module_prefix
from shardplan_torch._sources.training.tensors import SavedState, SavedTensor
from shardplan_torch._torchrec.collections import validated
from shardplan_torch._torchrec.plain import table_name

_KINDS = {holder: kind for kind, holder in HOLDERS.items()}
# A weight of this many values, with no bias beside it, is more likely a table than a layer.
_LARGE_VALUES = 1 << 22
_PLAIN = (
    "These are taken for nn.EmbeddingBag modules, or under `embeddings` for nn.Embedding, which "
    "has the kind `embedding`. --path leaves out other layers:"
)
_QUANTIZED = "These are quantized, so their types and widths are guessed from their bytes:"
_LEFT_OUT = "These large weights are left out. If they are tables, name them with --path:"


class _TablePath(NamedTuple):
    """Where a table is in the model."""

    path: str
    kind: str | None  # of its collection, if it is in one
    name: str
    is_sequence: bool  # if it is in none


class SavedTables(NamedTuple):
    """The tables that a checkpoint's keys show."""

    model: Model  # with the types in which they are saved
    state: SavedState  # the part of the checkpoint under the prefix
    guesses: list[str]  # what the user should check, as sentences


def take_inventory(state: SavedState, prefix: str | None, paths: Sequence[str]) -> SavedTables:
    """Finds the tables among a checkpoint's keys. Module paths are keys less `prefix`, which None
    leaves to be guessed. `paths` are globs that choose modules; by default those are the
    collections, or failing any, the plain embeddings."""
    guesses = []
    if prefix is None and (prefix := _likely_prefix(state)):
        guesses.append(
            f"Module paths leave out {prefix!r}, which the keys start with. If the served model's "
            "own paths start with some of that, give the rest as --prefix."
        )
    state = state.under(prefix or "")
    keys = _chosen(state, paths)
    modules: dict[str, dict[str, Any]] = {}
    processed = StepKeys(state).processed
    for key, (path, kind, name, is_sequence) in keys.items():
        kind = kind or ("embedding" if is_sequence else "embedding_bag")
        module = modules.setdefault(path, {"path": path, "kind": kind})
        if module_prefix(key) in processed:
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
    return SavedTables(Model(modules=tuple(map(validated, modules.values()))), state, guesses)


def _places(state: SavedState, plain: bool = False) -> dict[str, _TablePath]:
    """The keys that can be tables, and what they say. With `plain`, all are read as plain
    embeddings'. So are those in a holder that has more than tables, which no collection does."""
    steps = {key: steps_of(key, WRAPPERS) for key in state.tensors}
    mixed = {
        own[: at + 1]
        for key, own in steps.items()
        for at, step in enumerate(own[:-1])
        if step in _KINDS and not _is_in_table(own[at + 2 :], state.tensors[key])
    }
    places = {}
    for key, saved in state.tensors.items():
        *own, last = steps[key] or [""]
        if (
            last == "weight"
            and len(saved.shape) == 2
            and not is_optimizer(tuple(saved.nesting.split(".")))
        ):
            holder = _KINDS.get(own[-2]) if len(own) > 1 else None
            kind = None if plain or tuple(own[:-1]) in mixed else holder
            # DistributedDataParallel's "module" is far more common than a layer of that name.
            path = ".".join(step for step in (own[:-2] if kind else own) if step != "module")
            is_sequence = tuple(own[:-1]) in mixed and holder == "embedding"
            places[key] = _TablePath(path, kind, own[-1] if kind else table_name(path), is_sequence)
    return places


def _is_in_table(steps: Steps, saved: SavedTensor) -> bool:
    """Whether the steps after a table's name lead to a part of it. A quantized table has more
    beside its weight."""
    if steps == ("weight",):
        return len(saved.shape) == 2
    return bool(steps) and steps[0].startswith("weight")


def _likely_tables(state: SavedState, plain: bool = False) -> dict[str, _TablePath]:
    """The collections' tables. If there are none, or with `plain`, the weights with no bias."""
    places = _places(state, plain)
    return {key: x for key, x in places.items() if x.kind} or _without_bias(state, places)


def _without_bias(state: SavedState, places: dict[str, _TablePath]) -> dict[str, _TablePath]:
    return {
        k: x for k, x in places.items() if f"{k.removesuffix('weight')}bias" not in state.tensors
    }


def _chosen(state: SavedState, paths: Sequence[str]) -> dict[str, _TablePath]:
    """The tables to take, by key."""
    chosen = {} if paths else _likely_tables(state)
    # A model's own dict or list of plain embeddings may be called `embeddings` too.
    readings = [item for plain in (True, False) for item in _places(state, plain).items()]
    for glob in paths:
        if not (named := {key: place for key, place in readings if fnmatchcase(place.path, glob)}):
            weights = list(dict(readings))
            raise state.error(
                f"has no module that --path {glob!r} matches:{listed(state, weights)}"
            )
        chosen |= named
    if not chosen:
        others = f". Its keys are:{listed(state, list(state.tensors))}" if state.tensors else ""
        raise state.error(f"has no embedding table{others}")
    others_too = () if paths else _without_bias(state, _places(state, plain=True))
    if unread := [
        x for x in {**chosen, **dict.fromkeys(others_too)} if not _is_readable(state.tensors[x])
    ]:
        raise state.error(
            f"has tables in forms that cannot be read:{listed(state, unread, len(unread))}\n"
            "Save those as floats, or take only the others with --path"
        )
    return chosen


def _is_readable(saved: SavedTensor) -> bool:
    return saved.dtype in (*FLOAT_ROWS, torch.uint8) and not saved.obstacle


def _likely_prefix(state: SavedState) -> str:
    """The dicts around all tables, and then the names that wrappers add."""
    keys = list(_likely_tables(state))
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
