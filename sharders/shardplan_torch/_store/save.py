"""Adds a checkpoint to a folder, and makes a staged one current."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from shardplan import InvalidRequestError, WeightsError
from shardplan._documents.write import sync_folder
from shardplan._schema import Model
from shardplan_torch._arguments import checked_number
from shardplan_torch._bucket.place import Place, unless_unreadable
from shardplan_torch._rows.quantize import FLOAT_DTYPES, Quantizer, checked_quantizer
from shardplan_torch._sources.order.reordered import NewOrders
from shardplan_torch._sources.source import Key, Ties, WeightSource
from shardplan_torch._sources.training.source import TrainingWeights
from shardplan_torch._store import commits
from shardplan_torch._store.bookmark import Bookmark
from shardplan_torch._store.bucket_storage import storage_at
from shardplan_torch._store.carrying import Ledgers, carried, count_changes, lacking, only
from shardplan_torch._store.catalog import UNVERSIONED, Catalog, CatalogFile, Checkpoint, Published
from shardplan_torch._store.entry import VERSION, Body, state_key
from shardplan_torch._store.file_format import DENSE, LEDGER, STATE
from shardplan_torch._store.folder import (
    Folder,
    check_ours,
    is_ours,
    log_to_write,
    open_log,
    path_of,
    root_of,
)
from shardplan_torch._store.folder_weights import FolderWeights, has_landed, open_version, reopened
from shardplan_torch._store.log import Head, Log, Proposal
from shardplan_torch._store.opening import present_file
from shardplan_torch._store.row_files import stored_parts
from shardplan_torch._store.storage import MARKER
from shardplan_torch._store.upkeep import tidy
from shardplan_torch._store.weights_file import DamagedMarkerError, WeightsFile
from shardplan_torch._store.write import drafted


class SaveOptions(NamedTuple):
    """The options of `save_weights`."""

    step: int | None = None
    published: Published | None = None
    stage: bool = False
    quantizer: Quantizer | None = None

    def checked(self) -> "SaveOptions":
        if self.published not in (None, *get_args(Published)):
            problem = f'is "keep" or "drop", not {self.published!r}'
            raise InvalidRequestError.at("published", problem)
        quantizer = None if self.quantizer is None else checked_quantizer(self.quantizer)
        step = checked_number(self.step, "step")
        return SaveOptions(step, self.published, bool(self.stage), quantizer)


UNTOLD = SaveOptions()


class Origin(NamedTuple):
    """The version of a folder that a source has, or was loaded from."""

    bookmark: Bookmark
    follows: bool  # the source stands for the folder, and not for one moment of it
    has_own_layers: bool = False  # its dense layers are not that version's


def check_source(source: WeightSource, spec: Model, folder: Folder) -> None:
    """Raises unless the source has these tables, and writing to `folder` would leave it intact."""
    origin = source.state.path if isinstance(source, TrainingWeights) else None
    targets = path_of(folder), path_of(folder) / MARKER
    if origin and any(_is_same(path, origin) for path in targets):
        raise WeightsError(
            f"writing to {folder} would replace or hide the training checkpoint {origin}. "
            "Choose another folder"
        )
    for module in spec.modules:
        source.check(module)


def save_checkpoint(
    folder: Folder,
    model: Model,
    source: WeightSource,
    options: SaveOptions = UNTOLD,
    ties: Ties | None = None,
    orders: NewOrders | None = None,
    origin: Origin | None = None,
    flags: Iterable[Key] = (),
) -> int:
    """Writes these tables with their state and the source's dense layers, and gives the version.
    `flags` are empty tensors to add to the state."""
    exists, root = is_ours(path_of(folder)), root_of(folder)
    origin = Origin(source, True) if isinstance(source, FolderWeights) else origin
    source.quantizer = _quantizer(options.quantizer, model, source, origin, folder)
    dense = source.dense()
    if origin and not dense and origin.bookmark.file.tensors(DENSE):
        with unless_unreadable():  # a model that is only tables has those of its version
            dense = reopened(origin.bookmark).dense()
    own = origin if origin and origin.bookmark.log.storage.root == root else None
    inherited = own.bookmark.checkpoint.step if own and own.follows else None
    new = Checkpoint(
        version=UNVERSIONED,
        file=CatalogFile(MARKER, ""),
        step=inherited if options.step is None else options.step,
        saved_at="",
        is_staged=options.stage,
        published=options.published,
        origin=own.bookmark.version if own else None,
        carries=bool(own and own.follows),
    )
    succession = _Succession(path_of(folder), new, own.bookmark if own else None, source)
    tables: set[Key] = {(module.path, table.name) for module, table in model.tables()}
    kept = tables.union((None, key) for key in dense if not (own and own.has_own_layers))
    kept |= {state_key(m.path, name) for m in model.modules for name in source.step_state(m.path)}
    held = succession.check(root, kept) if exists else {}
    ties = [[x for x in tie if x[0] is None or x in tables] for tie in ties or source.ties()]
    log = _log_for_drafts(root)
    records = {LEDGER: held, STATE: dict.fromkeys(flags, np.empty(0, np.uint8))}
    with drafted(log, model, source, dense, ties, records, orders) as (file, opened):

        def propose(head: Head) -> Proposal | None:
            if file.name in head.catalog.files():
                return None
            try:
                log.check_not_doomed(head, [file.name])
                rows = (Body(), 0) if options.stage else succession.carried(log, head, opened)
            except WeightsError:
                log.storage.delete(file.name)
                raise
            saved_at = datetime.now(UTC).isoformat(timespec="seconds")
            return commits.save(head, replace(new, file=file, saved_at=saved_at), *rows)

        catalog = log_to_write(root).commit(propose, has_landed=partial(has_landed, log)).catalog
    with suppress(WeightsError):  # the save has been made, and the next one tries again
        tidy(log)
    return next(each.version.number for each in catalog.checkpoints if each.file == file)


def promote(folder: Folder, number: int | None, published: Published | None) -> Catalog:
    """Makes a staged checkpoint current: by default the newest, as its save was told to."""
    check_ours(folder, "promote")
    log = open_log(root_of(folder))
    staged = _staged(log.head().catalog, number)
    file = open_version(log, path_of(folder), staged.version.number).file
    new = replace(staged, is_staged=False, published=published or staged.published)
    succession = _Succession(path_of(folder), new, None, None)

    def propose(head: Head) -> Proposal:
        _staged(head.catalog, staged.version.number)
        return commits.promotion(head, staged, *succession.carried(log, head, file))

    catalog = log.commit(propose, has_landed=partial(has_landed, log)).catalog
    with suppress(WeightsError):
        tidy(log)
    return catalog


class _Succession:
    """Works out what a new checkpoint takes over from whichever version is current."""

    def __init__(
        self, path: Place, new: Checkpoint, origin: Bookmark | None, source: WeightSource | None
    ) -> None:
        self._path, self._new, self._origin = path, new, origin
        self._is_the_folder = isinstance(source, Bookmark) and origin is source
        listed = [new.origin] if new.origin else []
        self._history = origin.history() if origin else np.array(listed, np.int64).reshape(-1, 2)

    def check(self, root: Place, kept: set[Key]) -> Ledgers:
        """Refuses at once what the commit would refuse. It gives the ledger of the published rows
        that the source has, since those go on counting as published. It has those of `kept`."""
        current, common, origin = None, None, self._origin
        with suppress(DamagedMarkerError):
            log = open_log(root)
            current, common = self._current(log, log.head())
        if current and not self._new.is_staged:
            lacking(current, self._new, common, kept)
        with unless_unreadable():  # a damaged change, whose rows the source has
            if current and common is not None:
                return only(
                    current.ledgers(-1, kept.__contains__), lambda x: x[:, VERSION] <= common
                )
            if origin and not current:  # which could not be read just now
                again = origin if isinstance(origin, FolderWeights) else reopened(origin)
                return again.ledgers(-1, kept.__contains__)
        return {}

    def carried(self, log: Log, head: Head, file: WeightsFile) -> tuple[Body, int]:
        current, common = self._current(log, head)
        if current is None:
            return Body(), 0
        ledgers = lacking(current, self._new, common, file.tensors(LEDGER))
        parts, self._lease = stored_parts(log.storage, carried(current, ledgers, file))
        return Body(parts), count_changes(ledgers)

    def _current(self, log: Log, head: Head) -> tuple[FolderWeights | None, int | None]:
        """The current version if it matters, and the last that it shares with the source."""
        new, origin, number = self._new, self._origin, head.catalog.current.number
        is_unread = new.is_staged or new.published == "drop"
        if number < 0 or (is_unread and not origin):
            return None, None
        try:
            current = open_version(log, self._path, number, head)
        except WeightsError as error:
            own = head.catalog.checkpoint_of(number).version
            has_all = (
                origin and origin.checkpoint.version == own and origin.version.number >= number
            )
            # If the log has moved on, a commit on this head is lost, and is proposed again.
            if is_unread or has_all or log.head().position > head.position:
                return None, None
            raise WeightsError(
                f"cannot tell which published rows this would drop: {error}. With "
                'published="drop", or --published drop, it goes ahead without them'
            ) from None
        common = current.last_in_common(self._history)
        if new.carries and new.origin and common != new.origin.number and not new.is_staged:
            # It stands for the folder, so it must not undo what was done to the folder since.
            is_overtaken = head.catalog.since.number > new.origin.number and not new.published
            if self._is_the_folder or is_overtaken:
                raise WeightsError(
                    f"{log.storage.root} is left as it was: this was saved from its version "
                    f"{new.origin.number}, and since then it was rolled back, or another "
                    "checkpoint was saved there. Save it again from what is current"
                    + ', or pass published="keep" or "drop"'
                    * (not self._is_the_folder)
                )
        return current, common


def _quantizer(
    asked: Quantizer | None,
    model: Model,
    source: WeightSource,
    origin: Origin | None,
    folder: Folder,
) -> Quantizer:
    """A checkpoint's quantizer: that of rows which are quantized already; else the one asked for;
    else the folder's."""
    own = origin.bookmark.file.quantizer if origin else source.quantizer
    for module, table in model.tables():
        if table.data_type not in FLOAT_DTYPES and not source.has_floats(module.path, table):
            if asked in (None, own):
                return own
            raise WeightsError(
                f"table {table.name!r} of module {module.path!r} is already quantized, with "
                f"{own!r}. The quantizer {asked!r} needs its float rows"
            )
    return asked or (present.quantizer if (present := present_file(folder)) else own)


def _is_same(first: Place, second: Place) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.exists() and first.samefile(second)
    return first == second


def _log_for_drafts(root: Place) -> Log:
    """The log to write a save's drafts beside. A local folder gets its marker, or is moved on from
    an older format, only at the commit."""
    if not isinstance(root, Path):
        return log_to_write(root) if (root / MARKER).is_file() else Log(storage_at(root))
    try:
        if not root.is_dir():
            root.mkdir(parents=True, exist_ok=True)
            sync_folder(root.parent)
    except OSError as error:
        raise WeightsError(f"cannot write the checkpoint {root}: {error.strerror}") from None
    is_foreign = os.path.lexists(root / MARKER) and not is_ours(root)
    return log_to_write(root) if is_foreign else Log(storage_at(root))  # the first refuses it


def _staged(catalog: Catalog, number: int | None) -> Checkpoint:
    staged = {each.version.number: each for each in catalog.checkpoints if each.is_staged}
    if not staged:
        raise WeightsError("no checkpoint is staged. `shardplan convert --stage` saves one")
    if number is not None and number not in staged:
        raise WeightsError(f"version {number} is no staged checkpoint. These are: {list(staged)}")
    return staged[max(staged) if number is None else number]
