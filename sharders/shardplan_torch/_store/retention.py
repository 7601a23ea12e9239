"""Retention: deletes the files that no kept version, no live process and no writer needs."""

from dataclasses import replace

from shardplan import WeightsError
from shardplan_torch._store.leases import claims
from shardplan_torch._store.log import Head, Log, Proposal
from shardplan_torch._store.storage import DRAFT, OWN_NAME


def apply_retention(log: Log, keep: int | None = None, discard: int | None = None) -> Head:
    """Commits what is to go, and then deletes it.

    `keep` earlier checkpoints stay, from now on. `discard` is a staged one that is not wanted.
    """

    def propose(head: Head) -> Proposal | None:
        if head.damage:
            raise WeightsError(head.damage)
        catalog, held = head.catalog, list(claims(log.storage, sweep=True))
        kept = replace(catalog, keep=keep or catalog.keep).retained(
            (claim.versions for claim in held if claim.versions), discard
        )
        # A writer whose lease has run out finds its file in `doomed`, or gone, and commits nothing.
        own = filter(OWN_NAME.match, log.storage.names("weights"))
        there = {f"weights/{name.removesuffix(DRAFT)}" for name in own} | catalog.files()
        used = kept.files().union(*(claim.files for claim in held))
        pending = {x for x in catalog.doomed if log.exists(x + DRAFT) or log.exists(x)}
        doomed = {name for name in there - used if name.endswith(".safetensors")} | pending
        if kept == catalog and doomed <= set(catalog.doomed):
            return None
        return Proposal(None, replace(kept, doomed=tuple(sorted(doomed))))

    head = log.commit(propose)
    for name in head.catalog.doomed:
        log.storage.delete(name + DRAFT)
        log.storage.delete(name)
    log.sweep(head)
    return head


def check_not_doomed(log: Log, head: Head, name: str) -> None:
    """For a writer that is about to commit a weights file on top of `head`."""
    if name in head.catalog.doomed or not log.exists(name):
        raise WeightsError(
            f"{log.storage.root / name} was removed before it was committed, since this process "
            "stood still for longer than its lease. Nothing has changed: try again"
        )
