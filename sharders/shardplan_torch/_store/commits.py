"""The five kinds of commit, each as what it proposes on top of a head. None of them reads rows."""

import secrets
from dataclasses import replace

from shardplan import WeightsError
from shardplan_torch._store.catalog import CatalogFile, Checkpoint, Version
from shardplan_torch._store.entry import Body
from shardplan_torch._store.log import Head, Proposal


class SupersededError(WeightsError):
    """What a writer began on is no longer current."""


def change(head: Head, since: Version, body: Body, step: int | None) -> Proposal:
    """Proposes a change. `since` is the catalog's from when the publisher was made."""
    catalog = head.catalog
    if head.damage:
        raise WeightsError(head.damage)
    if catalog.since != since:
        raise SupersededError(
            f"nothing was published, since a save, a promotion or a rollback has made version "
            f"{catalog.since.number} current after this publisher was made. If these rows belong "
            "on top of that, make a new Publisher"
        )
    base = catalog.current.digest
    return Proposal(Version(catalog.newest + 1, body.digest_on(base)), None, base, body, step)


def save(head: Head, checkpoint: Checkpoint, carried: Body, changes: int) -> Proposal:
    """Proposes a checkpoint, which gets its version here. That is above its origin's, even in a
    folder that was put back from a backup, so that followers which are still there can go on to
    it."""
    last = max(head.catalog.newest, checkpoint.origin.number if checkpoint.origin else -1)
    version = Version(last + 1, carried.digest_on(checkpoint.file.digest))
    saved = replace(checkpoint, version=version)
    catalog = head.catalog.after(head.position + 1, version, saved, None, changes)
    return Proposal(version, catalog, body=carried)


def promotion(head: Head, staged: Checkpoint, carried: Body, changes: int) -> Proposal:
    return _on_top_of(head, staged.version, replace(staged, is_staged=False), carried, changes)


def rollback(head: Head, target: Version) -> Proposal:
    catalog = head.catalog
    checkpoint = catalog.checkpoint_of(target.number)
    if checkpoint.is_staged:
        raise WeightsError(f"version {target.number} is staged: `shardplan promote` takes it")
    return _on_top_of(head, target, checkpoint, Body(), catalog.changes_at(target.number))


def compaction(head: Head, number: int, file: CatalogFile) -> Proposal | None:
    """Proposes a compaction, or gives None if that version is gone or another compaction has got at
    least as far."""
    catalog = head.catalog
    if head.damage or not catalog.has(number):
        return None
    own = catalog.run_of(number).checkpoint
    if any(at >= number and catalog.run_of(at).checkpoint == own for at in catalog.compactions):
        return None
    return Proposal(None, replace(catalog, compactions=catalog.compactions | {number: file}))


def _on_top_of(
    head: Head, base: Version, checkpoint: Checkpoint, body: Body, changes: int
) -> Proposal:
    # Two operators may do the same at once, and one that stalls knows its commit by the digest.
    digest = body.digest_on(f"{base.digest} {secrets.token_hex(8)}")
    version = Version(head.catalog.newest + 1, digest)
    catalog = head.catalog.after(head.position + 1, version, checkpoint, base.number, changes)
    return Proposal(version, catalog, base.digest, body)
