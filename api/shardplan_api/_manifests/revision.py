"""A revision: the launchers, workers and plan that serve one plan from one folder.

A launcher takes only workers with its own shards and credentials, so a fleet cannot go to another
plan or folder pod by pod. Each revision therefore has objects with names of its own, and starts
beside the one before it. Any other change, such as an image or a count, rolls in place.
"""

import gzip
import hashlib
from typing import Any

from shardplan import Fleet, InvalidRequestError
from shardplan._documents.messages import shown
from shardplan_api._manifests.options import LABEL_VALUE, ManifestOptions

Data = dict[str, Any]

FLEET, ROLE = "app.kubernetes.io/instance", "app.kubernetes.io/component"
REVISION, RANK = "shardplan/revision", "shardplan/rank"

# `kubectl apply` copies an object, with its bytes in base64, into an annotation of at most 256 KiB.
_PART_BYTES = 180_000


class Revision:
    """A fleet and its options, with the names and labels that follow from them."""

    def __init__(self, fleet: Fleet, options: ManifestOptions) -> None:
        self.fleet, self.options = fleet, options
        self.launchers = fleet.pools[0]
        self.workers = next((pool for pool in fleet.pools if pool.role == "worker"), None)
        self._check()
        self.id = _digest(repr((fleet.plan.id, *options.folder)).encode())
        self.name = f"{options.name}-{self.id}"
        self.workers_service = f"{self.name}-workers"
        #: The labels of all the fleet's objects, and those of this revision's.
        self.fleet_labels = {"app.kubernetes.io/name": "shardplan", FLEET: options.name}
        self.labels = self.fleet_labels | {REVISION: self.id}
        packed = gzip.compress(fleet.plan.to_json().encode(), mtime=0)
        # A ConfigMap of ours never changes, and another zlib may pack a plan in other bytes.
        prefix = f"{options.name}-plan-{_digest(self.id.encode() + packed)}"
        #: The compressed plan, by the names of the ConfigMaps that hold it.
        self.plan_parts = {
            f"{prefix}-{number}": packed[start : start + _PART_BYTES]
            for number, start in enumerate(range(0, len(packed), _PART_BYTES))
        }

    def warnings(self) -> list[str]:
        found = []
        if not self.fleet.request.spare:
            found.append(
                "The fleet has no spare machine, so its disruption budget lets no node be drained. "
                "Size it with `spare: 1` to allow that."
            )
        if self.options.folder.claim and any(pool.disk_bytes for pool in self.fleet.pools):
            found.append(
                "The plan has rows on disk, which pods will read from the claim. The predicted p99 "
                "is for each machine's own disk, which they use if --weights is a bucket."
            )
        return found

    def _check(self) -> None:
        if self.workers and not self.options.worker_image:
            raise InvalidRequestError.at("--worker-image", "is needed, since the fleet has workers")
        for pool in self.fleet.pools:
            if self.options.node_label and not LABEL_VALUE.allows(pool.machine):
                raise InvalidRequestError.at(
                    "--node-label",
                    f"needs machines whose names a label can hold: {LABEL_VALUE.in_words}. "
                    f"Rename {shown(pool.machine)}, and size the fleet again",
                )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
