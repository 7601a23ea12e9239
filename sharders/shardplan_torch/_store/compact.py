"""`shardplan compact`: folds a checkpoint's published changes into its weights file."""

import os
import time
from contextlib import closing
from typing import NamedTuple

from shardplan import WeightsError
from shardplan_torch._store.file_format import file_in
from shardplan_torch._store.folder import replaced_files
from shardplan_torch._store.own_format import open_checkpoint
from shardplan_torch._store.weights_file import WeightsFile
from shardplan_torch._store.write import tidy, write_checkpoint

# Followers let go of the old file once they have seen the new one.
_FOLLOWERS_S = 3.0


class Compaction(NamedTuple):
    """What a compaction did."""

    changes: int
    version: int
    kept_files: int  # earlier weights files that some process still serves


def compact(folder: str | os.PathLike[str]) -> Compaction:
    """Publishers and followers may go on meanwhile."""
    with closing(open_checkpoint(folder, "compact")) as checkpoint:
        lineage, version = checkpoint.lineage, checkpoint.version
        changes = version.number - checkpoint.file.version.number
        if changes:
            write_checkpoint(folder, checkpoint.file.model(), checkpoint, (lineage, version))
    target, deadline = file_in(folder), time.monotonic() + (_FOLLOWERS_S if changes else 0)
    with closing(WeightsFile(target)) as file:
        if file.lineage != lineage:
            raise WeightsError(f"a new checkpoint was saved to {folder}, so nothing was folded")
    while True:
        tidy(target)
        kept = [its_lineage for _, its_lineage, _ in replaced_files(target.parent)]
        if lineage not in kept or time.monotonic() > deadline:
            return Compaction(changes, version.number, len(kept))
        time.sleep(0.05)
