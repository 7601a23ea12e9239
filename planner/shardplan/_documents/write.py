"""Writing a file so that a reader, or a crash, finds all of the old one or all of the new."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shardplan._documents.read import FilePath, file_errors, file_name

#: The names of files that are not whole yet. A writer that is killed leaves one behind.
DRAFTS = ".shardplan-*.tmp"


def write_atomically(path: FilePath, content: bytes) -> None:
    name = file_name(path)
    with file_errors(name, "cannot be written"):
        if os.path.exists(name) and not os.path.isfile(name):
            Path(name).write_bytes(content)  # a pipe or a device must not be replaced
        else:
            with replacing(Path(os.path.realpath(name))) as file:
                file.write(content)


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place, mode and owner of `target` once it is whole and synced."""
    # Not `tempfile`, whose files only their owner can read.
    draft = target.with_name(DRAFTS.replace("*", secrets.token_hex(8)))
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
                with suppress(OSError, AttributeError):  # so that root does not take a user's file
                    os.chown(draft, target.stat().st_uid, target.stat().st_gid)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(target.parent)


def sync_folder(path: Path) -> None:
    """Makes the names in a folder last."""
    if os.access(path, os.R_OK):  # a folder may allow writing and no listing
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
