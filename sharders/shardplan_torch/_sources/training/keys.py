"""Finds a model's tensors among a checkpoint's keys, under whatever prefix the trainer put them.

All of them must lie under one prefix. That keeps a table from being taken for its namesake in
another module, and is what makes two copies of a model, such as "model" and "ema", ambiguous.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

import torch

from shardplan import WeightsError
from shardplan._documents.messages import nearest
from shardplan._schema import Module, Table
from shardplan_torch._sources.training.tensors import SavedState
from shardplan_torch._torchrec.plain import table_name

#: What torch's and TorchRec's wrappers add to a key, at any depth.
WRAPPERS = frozenset(
    {
        "_orig_mod",
        "_dmp_wrapped_module",
        "_fsdp_wrapped_module",
        "_checkpoint_wrapped_module",
        "_embedding_module",
        "_embedding_bag_collection",
    }
)
#: Wrappers add these too, but they may also be names in the model itself.
LIKELY_WRAPPERS = frozenset({"model", "module"})
#: The attribute in which each kind of collection keeps its tables.
HOLDERS = {"embedding_bag": "embedding_bags", "embedding": "embeddings"}
_OPTIMIZER = re.compile(r"(^|_)opt(im(izers?)?)?(_|\d|$)", re.IGNORECASE)
_OPTIMIZER_STATE = re.compile(r"(^|[._])opt[^.]*\.(\d+\.)?(state|param_groups)\.", re.IGNORECASE)
_ALL_WRAPPERS = frozenset({"", *WRAPPERS, *LIKELY_WRAPPERS})
_SHOWN = 6

Steps = tuple[str, ...]  # a key, split at its dots


class Wanted(NamedTuple):
    """A tensor to find."""

    label: str  # what messages call it
    keys: tuple[str, ...]  # what its key may be in the model's own state dict
    shape: tuple[int, ...]
    is_shared: bool = False  # the model has it under all of those keys, so any one will do


def wanted_table(module: Module, table: Table) -> Wanted:
    forms: list[Steps] = [(module.path, HOLDERS[module.kind], table.name, "weight")]
    if [t.name for t in module.tables] == [table_name(module.path)]:
        forms.append((module.path, "weight"))
    return Wanted(
        f"table {table.name!r} of module {module.path!r}",
        tuple(".".join(filter(None, form)) for form in forms),
        (table.num_embeddings, table.embedding_dim),
    )


def find_keys(state: SavedState, wanted: Sequence[Wanted]) -> list[str]:
    """The key of each wanted tensor. One that is missing or ambiguous is an error."""
    if not wanted:
        return []
    for ignored in (WRAPPERS, WRAPPERS | LIKELY_WRAPPERS):
        matches = _matches(state.tensors, wanted, ignored)
        prefixes = [p for p in matches[0] if all(p in match for match in matches)]
        if prefixes := [p for p in prefixes if not is_optimizer(p)] or prefixes:
            pairs = list(zip(wanted, matches, strict=True))
            fitting = [p for p in prefixes if all(_fitting(state, x, own[p]) for x, own in pairs)]
            prefixes = fitting or prefixes
            if () in prefixes and ignored is WRAPPERS:
                prefixes = [()]  # the model's very own keys
            found = [sorted({key for p in prefixes for key in match[p]}) for match in matches]
            for item, keys in zip(wanted, found, strict=True):
                keys[:] = _fitting(state, item, keys) or keys
                if item.is_shared and len(prefixes) == 1:
                    keys[:] = [
                        x for x in keys if steps_of(x, ignored) == steps_of(keys[0], ignored)
                    ]
            return _the_only(state, wanted, found)
    counts = Counter(prefix for match in matches for prefix in match)
    likeliest = max(counts, key=lambda prefix: (counts[prefix], -len(prefix)), default=())
    lacking = (item for item, match in zip(wanted, matches, strict=True) if likeliest not in match)
    raise _missing(state, next(lacking))


def dense_keys(state: SavedState, modules: Mapping[str, str]) -> dict[str, str]:
    """The keys of the model outside its sharded modules, by what each is in the model itself.
    `modules` has the start of each sharded module's keys, by its path."""
    path, prefix = next(iter(modules.items()))
    root, left = prefix.split(".")[:-1], len(unwrapped(path))
    while root and (left or (path and root[-1] in WRAPPERS)):
        left -= root.pop() not in _ALL_WRAPPERS
    # A model may itself have a part that is called as a wrapper is.
    for step in reversed(list(takewhile(LIKELY_WRAPPERS.__contains__, path.split(".")))):
        root = root[:-1] if root[-1:] == [step] else root
    start, sharded = "".join(f"{step}." for step in root), set(modules.values())
    return {
        ".".join(steps_of(key.removeprefix(start), WRAPPERS)): key
        for key, saved in state.tensors.items()
        if key.startswith(start)
        and sharded.isdisjoint(_starts_of(key))
        and not _OPTIMIZER_STATE.search(key.removeprefix(start))
        and not is_optimizer(tuple(saved.nesting.removeprefix(start).split(".")[:1]))
    }


def _starts_of(key: str) -> Iterator[str]:
    """The empty text, and the key up to each of its dots."""
    return accumulate((f"{step}." for step in key.split(".")[:-1]), initial="")


def steps_of(key: str, ignored: Collection[str]) -> Steps:
    return tuple(step for step in key.split(".") if step not in ignored)


def unwrapped(key: str) -> Steps:
    """A key's steps without wrappers: equal for the keys that one tensor has with and without
    them."""
    return steps_of(key, _ALL_WRAPPERS)


def is_under(key: str, paths: Collection[Steps]) -> bool:
    """Whether a key is that of something in one of these `unwrapped` modules."""
    steps = unwrapped(key)
    return any(steps[:cut] in paths for cut in range(len(steps) + 1))


def is_optimizer(prefix: Steps) -> bool:
    return any(map(_OPTIMIZER.search, prefix))


def listed(state: SavedState, keys: Sequence[str], most: int = _SHOWN) -> str:
    """Keys for a message, a line each, with their shapes."""
    lines = [f"{key!r}: {state.tensors[key]}" for key in keys[:most]]
    if len(keys) > most:
        lines.append(f"and {len(keys) - most:,} more")
    return "".join(f"\n  {line}" for line in lines)


def _matches(
    keys: Iterable[str], wanted: Sequence[Wanted], ignored: Collection[str]
) -> list[dict[Steps, list[str]]]:
    """For each wanted tensor, the keys that end as its own does, by what comes before."""
    askers: dict[Steps, set[int]] = defaultdict(set)
    for index, item in enumerate(wanted):
        for key in item.keys:
            askers[steps_of(key, ignored)].add(index)
    matches: list[dict[Steps, list[str]]] = [{} for _ in wanted]
    for key in keys:
        steps = steps_of(key, ignored)
        for cut in range(len(steps)):
            for index in askers.get(steps[cut:], ()):
                matches[index].setdefault(steps[:cut], []).append(key)
    return matches


def _fitting(state: SavedState, item: Wanted, keys: list[str]) -> list[str]:
    """The keys with the wanted shape, or failing any, those of quantized tables of its height."""
    shapes = {key: state.tensors[key].shape for key in keys}
    return [key for key in keys if shapes[key] == item.shape] or [
        key
        for key in keys
        if state.tensors[key].dtype == torch.uint8 and shapes[key][:-1] == item.shape[:-1]
    ]


def _the_only(state: SavedState, wanted: Sequence[Wanted], found: list[list[str]]) -> list[str]:
    owners: dict[str, Wanted] = {}
    for item, keys in zip(wanted, found, strict=True):
        if len(keys) > 1:
            raise state.error(
                f"has several keys that could be {item.label}:{listed(state, keys)}\n"
                "Choose with a prefix: --prefix of `shardplan convert`, or that of load_dense()"
            )
        if (owner := owners.setdefault(keys[0], item)) is not item:
            raise state.error(f"has one key, {keys[0]!r}, for both {owner.label} and {item.label}")
    return list(owners)


def _missing(state: SavedState, item: Wanted) -> WeightsError:
    """The error, with the keys that have the tensor's name or shape, or else any of its rank."""
    name = item.keys[0].split(".")[-2:]
    last_steps = {key: key.split(".")[-2:] for key in state.tensors}
    slip = nearest(name[0], {steps[0] for steps in last_steps.values()})
    likeness = {
        key: (steps in (name, [slip, name[-1]]), state.tensors[key].shape == item.shape)
        for key, steps in last_steps.items()
        if len(state.tensors[key].shape) == len(item.shape)
    }
    keys = sorted((k for k in likeness if any(likeness[k])), key=likeness.__getitem__, reverse=True)
    keys = keys or list(likeness) or list(state.tensors)
    candidates = f"The candidates are:{listed(state, keys)}" if keys else "It has no tensors"
    ends = " or ".join(map(repr, item.keys))
    return state.error(
        f"has no {item.label}: no key ends in {ends} under the same prefix as the rest of the "
        f"model. {candidates}"
    )
