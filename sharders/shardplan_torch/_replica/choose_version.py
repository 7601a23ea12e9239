"""Which version a launcher serves next, from what its workers have."""

from collections.abc import Container, Sequence

from shardplan_torch._store.catalog import Version


def choose_version(
    own: Sequence[Version], ranks: Sequence[Sequence[Container[Version]]]
) -> Version | None:
    """The last of the launcher's `own` versions that some replica of every rank has, if any.

    A rank with no replica holds it back, and so does one whose replicas all lag or have other
    digests. So the launcher never moves to where a call would fail.
    """
    for version in reversed(own):
        if all(any(version in replica for replica in rank) for rank in ranks):
            return version
    return None
