"""What a process remembers of a version that it holds. It has no rows, so it is small."""

from array import array
from dataclasses import dataclass

import numpy as np

from shardplan_torch._bucket.place import Place
from shardplan_torch._fused.id_map import Array
from shardplan_torch._store.catalog import Checkpoint, Version
from shardplan_torch._store.log import Log
from shardplan_torch._store.weights_file import WeightsFile


@dataclass(eq=False)
class Bookmark:
    """A version, and the way by which it was made from its checkpoint. It never changes."""

    log: Log
    path: Place  # the folder as it was named, which may be a link
    checkpoint: Checkpoint
    file: WeightsFile
    start: int  # the version of that file
    version: Version
    #: The number and the digest of each version after the file's. Later ones add theirs behind.
    trail: "array[int]"
    length: int

    def after(self, version: Version | None = None) -> "Bookmark":
        """The bookmark of the version on top of this one, or with none, of this one."""
        trail = self.trail if len(self.trail) == self.length else self.trail[: self.length]
        trail.extend(version or ())
        place = self.log, self.path, self.checkpoint, self.file, self.start
        return Bookmark(*place, version or self.version, trail, len(trail))

    def history(self) -> Array:
        """The number and the digest of each version that it was made from, itself included."""
        own = np.array(self.trail[: self.length], np.int64).reshape(-1, 2)
        return np.concatenate([self.file.history, own])

    def last_in_common(self, theirs: Array) -> int | None:
        """The last version in both its history and another, or None if they share none."""
        ours = self.history()
        numbers, here, there = np.intersect1d(ours[:, 0], theirs[:, 0], True, return_indices=True)
        same = numbers[ours[here, 1] == theirs[there, 1]]
        return int(same[-1]) if len(same) else None
