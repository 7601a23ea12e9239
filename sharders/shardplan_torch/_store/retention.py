"""Retention: deletes the files that no kept version, no live process and no writer needs."""

from dataclasses import replace

from shardplan import WeightsError
from shardplan_torch._bucket.place import unless_unreadable
from shardplan_torch._store.catalog import Catalog
from shardplan_torch._store.entry import Part
from shardplan_torch._store.leases import claims
from shardplan_torch._store.log import Head, Log, Proposal
from shardplan_torch._store.storage import DRAFT, OWN_NAME


def apply_retention(log: Log, keep: int | None = None, discard: int | None = None) -> Head:
    """Commits what is to go, and then deletes it.

    `keep` earlier checkpoints stay, from now on. `discard` is a staged one that is not wanted.
    """
    known: dict[int, set[str]] = {}

    def listed(folder: str) -> set[str]:
        own = filter(OWN_NAME.match, log.storage.names(folder))
        return {f"{folder}/{name.removesuffix(DRAFT)}" for name in own}

    def propose(head: Head) -> Proposal | None:
        if head.damage:
            raise WeightsError(head.damage)
        # A writer takes its lease before it writes, so the leases are read after the files.
        there, row_files = listed("weights"), listed("rows")
        catalog, held = head.catalog, list(claims(log.storage, sweep=True))
        kept = replace(catalog, keep=keep or catalog.keep).retained(
            (claim.versions for claim in held if claim.versions), discard
        )
        # A writer whose lease has run out finds its file in `doomed`, or gone, and commits nothing.
        there = {name for name in there | catalog.files() if name.endswith(".safetensors")}
        with unless_unreadable():  # a damaged entry may name any of them
            there |= row_files and row_files - _row_files(log, head, kept, known)
        used = kept.files().union(*(claim.files for claim in held))
        pending = {x for x in catalog.doomed if log.exists(x + DRAFT) or log.exists(x)}
        doomed = (there - used) | pending
        if kept == catalog and doomed <= set(catalog.doomed):
            return None
        return Proposal(None, replace(kept, doomed=tuple(sorted(doomed))))

    head = log.commit(propose)
    for name in head.catalog.doomed:
        log.storage.delete(name + DRAFT)
        log.storage.delete(name)
    log.sweep(head)
    return head


def _row_files(log: Log, head: Head, kept: Catalog, known: dict[int, set[str]]) -> set[str]:
    """The row files of the versions that are kept. `known` has them by version, for the next
    try."""
    spans = (range(run.first, run.last + 1) for run in kept.runs)
    for numbers in spans:
        unread = next((number for number in numbers if number not in known), numbers.stop)
        for entry in log.entries(head, [range(unread, numbers.stop)]):
            known[entry.version or 0] = {x for part in entry.parts if (x := Part(*part).file)}
    return set().union(*(files for number, files in known.items() if kept.has(number)))
