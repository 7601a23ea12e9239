"""Both sides keep the checkpoint open, to undo updates from, even if another is saved over it."""

import os

from shardplan import WeightsError
from shardplan_torch._weights import Checkpoint


def kept_open(source: Checkpoint, folder: str | os.PathLike[str]) -> Checkpoint:
    """The same content as `source`, which its `loading` will close."""
    kept = Checkpoint(folder)
    if kept.digest != source.digest:
        raise WeightsError(f"the checkpoint in {folder} was replaced while it was being opened")
    return kept
