"""Published rows that a new checkpoint lacks: finding them, and carrying them over to it."""

import logging
from collections.abc import Callable, Container

import numpy as np
import torch

from shardplan import BatchError, WeightsError
from shardplan_torch._fused.id_map import Array
from shardplan_torch._rows.new_rows import last_of_each, requantized
from shardplan_torch._sources.source import Key
from shardplan_torch._steps.collision import id_map_in
from shardplan_torch._store.catalog import Checkpoint
from shardplan_torch._store.entry import ID, NO_STEP, SPENT, STEP, VERSION, Body, Rows
from shardplan_torch._store.file_format import DENSE, STATE
from shardplan_torch._store.folder_weights import FolderWeights
from shardplan_torch._store.weights_file import WeightsFile

Ledgers = dict[Key, Array]

_LOG = logging.getLogger("shardplan.follow")


def lacking(
    current: FolderWeights, new: Checkpoint, common: int | None, kept: Container[Key]
) -> Ledgers:
    """The lines of the rows to carry over. It raises if the save was not told, and must be.

    `common` is the last version that both the current one and the new one's origin were made from.
    The new one has what was published up to there, but only for the tables and tensors in `kept`.
    """
    if new.published == "drop":
        return {}
    ledgers = current.ledgers(after=-1 if common is None else common)
    unasked, left_out = {}, {}
    if common is not None:
        others = current.ledgers(-1, lambda key: key not in kept)
        left_out = {key: x for key, x in others.items() if (x[:, VERSION] <= common).any()}
    if new.carries and new.origin and common == new.origin.number:
        unasked, ledgers = {key: x for key, x in ledgers.items() if key not in left_out}, {}
    ledgers |= left_out

    def is_compared(lines: Array) -> Array:
        compared: Array = (lines[:, STEP] != NO_STEP) & (new.step is not None)
        return compared

    ledgers = only(ledgers, lambda x: ~is_compared(x) | (x[:, STEP] > (new.step or 0)))
    unlisted = current.checkpoint.unlisted if common is None else 0
    folded = f"the rows of {_counted(unlisted, 'change')} that an older shardplan compacted"
    if new.published is None and (ledgers or unlisted):
        tensors = sum(module is None for module, _ in ledgers)
        rows = sum(map(len, ledgers.values())) - tensors
        lost = {_counted(rows, "published row"): rows, folded: unlisted}
        lost[_counted(tensors, "published dense tensor")] = tensors
        raise WeightsError(
            f"this would drop {' and '.join(text for text, count in lost.items() if count)}, which "
            f"{current.log.storage.root} has at version {current.version.number}. Nothing has "
            'changed. Pass published="keep" to carry them over to the new checkpoint, or '
            'published="drop". On the command line that is --published keep or drop'
        )
    if unlisted:
        _LOG.warning("%s cannot be told from the others, and are not carried over", folded)
    ledgers = only(ledgers, lambda lines: is_compared(lines) | (lines[:, SPENT] == 0))
    for lines in ledgers.values():
        lines[:, SPENT] |= ~is_compared(lines)
    return unasked | ledgers


def only(ledgers: Ledgers, chosen: Callable[[Array], Array]) -> Ledgers:
    return {key: kept for key, lines in ledgers.items() if len(kept := lines[chosen(lines)])}


def carried(current: FolderWeights, ledgers: Ledgers, new: WeightsFile) -> tuple[Body, int]:
    """These rows in the types of the new checkpoint, and how many changes they are from."""
    rows: dict[Key, Rows] = {}
    for key, lines in ledgers.items():
        ids, marks = lines[:, ID].copy(), lines[:, STEP:]
        if key[0] is None:
            rows[key] = Rows(ids, _dense(current, key, new), marks)
        elif key not in new.tables:
            raise _refusal(f"rows of table {key[1]!r} of module {key[0]!r}", "it has no such table")
        for tied in new.tables_tied_to(key):
            own = Rows(ids, _rows(current, key, ids, new, tied), marks)
            rows[tied] = joined(rows[tied], own) if tied in rows else own
    versions = [lines[:, VERSION] for lines in ledgers.values()]
    return Body(rows), len(np.unique(np.concatenate(versions))) if versions else 0


def joined(first: Rows, second: Rows) -> Rows:
    """Where both have an id, the second wins."""
    every = [
        None if a is None else np.concatenate([a, b]) for a, b in zip(first, second, strict=True)
    ]
    _, last = last_of_each(
        np.r_[first.ids, second.ids], np.arange(len(first.ids) + len(second.ids))
    )
    return Rows._make(None if field is None else field[last] for field in every)


def id_map(file: WeightsFile, table: Key) -> list[torch.Tensor]:
    """Empty unless the table has managed collision."""
    state = file.tensors(STATE)
    return id_map_in(
        lambda x: state[table[0], x].whole() if (table[0], x) in state else None, table[1]
    )


def _rows(current: FolderWeights, key: Key, ids: Array, new: WeightsFile, target: Key) -> Array:
    was, now = current.file.tables[key], new.tables[target]
    what = f"rows of table {key[1]!r} of module {key[0]!r}"
    if was.embedding_dim != now.embedding_dim:
        raise _refusal(what, f"their width is {was.embedding_dim}, and its is {now.embedding_dim}")
    if ids[-1] >= now.num_embeddings:
        raise _refusal(what, f"one has id {ids[-1]}, and its table has {now.num_embeddings} rows")
    maps = id_map(current.file, key), id_map(new, target)
    if len(maps[0]) != len(maps[1]) or not all(map(torch.equal, *maps)):
        raise _refusal(what, "it has another id map, so they would go to other ids")
    try:
        return requantized(ids, current.rows_at(key, ids), was.data_type, now)
    except BatchError as error:
        raise _refusal(what, str(error)) from None


def _dense(current: FolderWeights, key: Key, new: WeightsFile) -> Array:
    was = current.file.as_dense(key, current.rows_at(key, np.zeros(1, np.int64)))
    now = new.tensors(DENSE).get(key)
    if now is None or now.shape != was.shape:
        found = "no such dense tensor" if now is None else f"the shape {list(now.shape)}"
        what = f"values of {key[1]!r}"
        raise _refusal(what, f"their shape is {list(was.shape)}, and it has {found}")
    return was.whole().to(now.dtype).view(-1).view(torch.uint8).numpy()[None]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _refusal(what: str, cause: str) -> WeightsError:
    return WeightsError(
        f"the published {what} cannot be carried over to the new checkpoint: {cause}. Nothing has "
        'changed. With published="drop", or --published drop, it goes ahead without them'
    )
