"""Published rows that a new checkpoint lacks: finding them, and carrying them over to it."""

import logging
from collections.abc import Callable, Container, Iterator

import numpy as np
import torch

from shardplan import BatchError, WeightsError
from shardplan_torch._fused.id_map import Array
from shardplan_torch._rows.new_rows import requantized
from shardplan_torch._sources.source import Key
from shardplan_torch._sources.step_state import owners_in
from shardplan_torch._steps.collision import MAPS
from shardplan_torch._store.catalog import Checkpoint
from shardplan_torch._store.entry import ID, NO_STEP, SPENT, STEP, VERSION, Rows, state_name
from shardplan_torch._store.file_format import DENSE, STATE
from shardplan_torch._store.file_weights import FileWeights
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
        state = sum(len(lines) for key, lines in ledgers.items() if state_name(key))
        rows = sum(map(len, ledgers.values())) - tensors - state
        lost = {_counted(rows, "published row"): rows, folded: unlisted}
        lost[_counted(tensors, "published dense tensor")] = tensors
        lost[f"{_counted(state, 'published value')} of id maps or feature processors"] = state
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


def count_changes(ledgers: Ledgers) -> int:
    versions = [lines[:, VERSION] for lines in ledgers.values()]
    return len(np.unique(np.concatenate(versions))) if versions else 0


def carried(
    current: FolderWeights, ledgers: Ledgers, new: WeightsFile
) -> Iterator[tuple[Key, Rows]]:
    """These rows in the types of the new checkpoint, a table at a time."""
    for table in current.file.tables:
        if table in ledgers or current.file.map_of(table) in ledgers:
            _check_table(current, ledgers, new, table)
    for key, lines in ledgers.items():
        ids, marks = lines[:, ID].copy(), lines[:, STEP:]
        if key in current.file.tables:
            for tied in new.tables_tied_to(key):
                yield tied, Rows(ids, _rows(current, key, ids, new, tied), marks)
        elif key[0] is not None and key[1].endswith(MAPS):
            yield key, Rows(ids, current.rows_at(key, ids), marks)
        else:
            yield key, Rows(ids, _tensor(current, key, new), marks)


def _check_table(current: FolderWeights, ledgers: Ledgers, new: WeightsFile, table: Key) -> None:
    """Raises unless a table's rows can be carried over. Under managed collision, the entries that
    are carried over must make the maps equal."""
    if table not in new.tables:
        raise _refusal(_rows_of(table), "it has no such table")
    is_same = (key := current.file.map_of(table)) == new.map_of(table)
    if is_same and key and key[0] is not None:
        was = current.state_rows(key)
        now = owners_in(FileWeights(new).step_state(key[0]), state_name(key) or "")
        if (is_same := len(was) == len(now)) and key in ledgers:
            now[ledgers[key][:, ID]] = was[ledgers[key][:, ID]]
        is_same = is_same and np.array_equal(was, now)
    if not is_same:
        raise _refusal(_rows_of(table), "it has another id map, so they would go to other ids")


def _rows(current: FolderWeights, key: Key, ids: Array, new: WeightsFile, tied: Key) -> Array:
    was, now, what = current.file.tables[key], new.tables[tied], _rows_of(key)
    if was.embedding_dim != now.embedding_dim:
        raise _refusal(what, f"their width is {was.embedding_dim}, and its is {now.embedding_dim}")
    if ids[-1] >= now.num_embeddings:
        raise _refusal(what, f"one has id {ids[-1]}, and its table has {now.num_embeddings} rows")
    try:
        return requantized(ids, current.rows_at(key, ids), was.data_type, now, new.quantizer)
    except BatchError as error:
        raise _refusal(what, str(error)) from None


def _tensor(current: FolderWeights, key: Key, new: WeightsFile) -> Array:
    was, name = current.file.as_tensor(key, current.state_rows(key)), state_name(key)
    now = new.tensors(STATE).get((key[0], name)) if name else new.tensors(DENSE).get(key)
    if now is None or now.shape != was.shape:
        kind = "state" if name else "dense tensor"
        found = f"no such {kind}" if now is None else f"the shape {list(now.shape)}"
        what = f"values of {name or key[1]!r}"
        raise _refusal(what, f"their shape is {list(was.shape)}, and it has {found}")
    return was.whole().to(now.dtype).view(-1).view(torch.uint8).numpy()[None]


def _rows_of(table: Key) -> str:
    return f"rows of table {table[1]!r} of module {table[0]!r}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _refusal(what: str, cause: str) -> WeightsError:
    return WeightsError(
        f"the published {what} cannot be carried over to the new checkpoint: {cause}. Nothing has "
        'changed. With published="drop", or --published drop, it goes ahead without them'
    )
