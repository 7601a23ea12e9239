"""What an operator does to a folder: `shardplan versions`, `rollback` and `compact`."""

import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardplan import WeightsError
from shardplan_torch._store import commits, verified
from shardplan_torch._store.carrying import Ledgers
from shardplan_torch._store.catalog import Catalog, Span
from shardplan_torch._store.file_format import HISTORY, LEDGER
from shardplan_torch._store.folder import (
    Folder,
    check_ours,
    log_to_write,
    open_log,
    path_of,
    root_of,
)
from shardplan_torch._store.folder_weights import FolderWeights, has_landed, open_version
from shardplan_torch._store.leases import claims
from shardplan_torch._store.log import Head, Log, Proposal
from shardplan_torch._store.older_formats import remove_older_files
from shardplan_torch._store.retention import apply_retention
from shardplan_torch._store.write import drafted

# A follower lets go of the folded changes once it has seen the compaction.
_FOLLOWERS_S = 3.0
# A history has the checkpoint's own version, and so many of the last.
_LONGEST_HISTORY = 1 << 20


class Compaction(NamedTuple):
    """What a compaction did."""

    changes: int
    version: int
    is_held_back: bool  # some process still serves what retention would otherwise remove


def versions(folder: Folder) -> dict[str, Any]:
    """What `shardplan versions --json` prints."""
    check_ours(folder, "versions")
    head = open_log(root_of(folder)).head()
    catalog, listed = head.catalog, []
    for each in catalog.checkpoints:
        number, last = each.version.number, catalog.last_of(each)
        is_current = last == catalog.current.number
        ranges: list[list[int]] = []
        for own in catalog.versions_in(Span(number, number, None)):
            first = ranges.pop()[0] if ranges and ranges[-1][1] + 1 == own.start else own.start
            ranges.append([first, own[-1]])
        listed.append(
            {
                "version": number,
                "step": each.step,
                "saved_at": each.saved_at,
                "state": "staged" if each.is_staged else "current" if is_current else "earlier",
                "changes": catalog.changes_at(last),
                "versions": ranges,
            }
        )
    current = None if catalog.current.number < 0 else catalog.current.number
    return {"current": current, "checkpoints": listed, "damage": head.damage}


def rollback(folder: Folder, number: int | None) -> tuple[int, Catalog]:
    """Makes an earlier version current again. Gives that version, and the catalog afterwards."""
    check_ours(folder, "rollback")
    log = open_log(root_of(folder))
    if number is None:
        if not (earlier := (catalog := log.head().catalog).earlier()):
            raise WeightsError(
                "no other checkpoint was current before this one. With --to VERSION it goes back "
                "within this one, and `shardplan versions` lists what there is"
            )
        number = catalog.last_of(earlier[0])
    target = open_version(log, path_of(folder), number)
    target.ledgers()  # which finds a damaged change
    log = log_to_write(log.storage.root)
    propose = partial(commits.rollback, target=target.version)
    return number, log.commit(propose, has_landed=partial(has_landed, log)).catalog


def compact(folder: Folder, keep: int = 1, discard: int | None = None) -> Compaction:
    """Folds the current version's changes into a new weights file, and applies retention.

    Publishers and followers may go on meanwhile. `discard` is a staged checkpoint to remove.
    """
    check_ours(folder, "compact")
    catalog = open_log(root_of(folder)).head().catalog
    staged = [each.version.number for each in catalog.checkpoints if each.is_staged]
    if discard is not None and discard not in staged:
        raise WeightsError(f"version {discard} is no staged checkpoint, so it cannot be discarded")
    log = log_to_write(root_of(folder))
    changes, number = 0, catalog.current.number
    if number >= 0 or discard is None:
        current = open_version(log, path_of(folder))
        if changes := current.count_unfolded():
            _fold(log, current)
        number = current.version.number
        del current  # and with it its lease
    catalog = tidy(log, keep, discard).catalog
    if discard is not None and catalog.has(discard):
        raise WeightsError(
            f"version {discard} is still staged, since some process serves it. Stop that canary, "
            "and discard it again"
        )
    return Compaction(changes, number, catalog != catalog.retained([], discard))


def tidy(log: Log, keep: int | None = None, discard: int | None = None) -> Head:
    """Applies retention, also to what lies around the log."""
    head = apply_retention(log, keep, discard)
    held = head.catalog.files().union(*(claim.files for claim in claims(log.storage)))
    verified.forget_all_but(log.storage, held)
    if isinstance(root := log.storage.root, Path):
        remove_older_files(root)
    return head


def _fold(log: Log, current: FolderWeights) -> None:
    history = current.history()
    history = np.r_[history[:1], history[1:][-_LONGEST_HISTORY:]]
    records: dict[str, Ledgers] = {LEDGER: current.ledgers(), HISTORY: {(None, ""): history}}
    model, dense, ties = current.file.model, current.dense(), current.ties()
    with drafted(log, model, current, dense, ties, records) as (file, _):

        def propose(head: Head) -> Proposal | None:
            log.check_not_doomed(head, [file.name])
            return commits.compaction(head, current.version.number, file)

        log.commit(propose)
    own, deadline = current.checkpoint.version.number, time.monotonic() + _FOLLOWERS_S
    while time.monotonic() < deadline and any(
        (x.versions.checkpoint, x.versions.last) == (own, None) and x.files != (file.name,)
        for x in claims(log.storage)
        if x.versions
    ):
        time.sleep(0.02)
