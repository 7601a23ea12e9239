"""A checkpoint's folder, and the file locks by which its readers and writers share it.

    weights.safetensors                  the rows, as they were at some version
    changes-LINEAGE/VERSION              what was published after that, a file for each version
    replaced-LINEAGE-VERSION-TOKEN       an earlier weights file that some process still serves

A lineage is one saved checkpoint and all that is published to it. Writers take turns through
`locked`. A reader `hold`s its weights file, and `tidy` keeps that file and the changes after it.
The system releases both kinds of lock when a process dies.
"""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

from shardplan._documents.write import DRAFTS
from shardplan_torch._store.file_format import FILE_NAME

_REPLACED = re.compile(r"replaced-([0-9a-f]{64})-([0-9]+)-[0-9a-f]+")
_CHANGES = re.compile(r"changes-([0-9a-f]{64})")
_VERSION_DIGITS = 12


def changes_in(folder: Path, lineage: str) -> Path:
    return folder / f"changes-{lineage}"


def change_file(folder: Path, lineage: str, version: int) -> Path:
    return changes_in(folder, lineage) / f"{version:0{_VERSION_DIGITS}}"


def published(folder: Path, lineage: str) -> list[int]:
    """The versions that have a file, in any order."""
    try:
        names = os.listdir(changes_in(folder, lineage))
    except FileNotFoundError:
        return []
    return [int(name) for name in names if len(name) == _VERSION_DIGITS and name.isdecimal()]


def replaced_files(folder: Path) -> Iterator[tuple[Path, str, int]]:
    """Each with its lineage and version."""
    for path in folder.glob("replaced-*"):
        if found := _REPLACED.fullmatch(path.name):
            yield path, found[1], int(found[2])


def set_aside(folder: Path, lineage: str, version: int) -> None:
    """Gives the weights file a second name, under which it outlasts being replaced."""
    with suppress(OSError):  # some file systems have no hard links
        os.link(folder / FILE_NAME, folder / f"replaced-{lineage}-{version}-{secrets.token_hex(4)}")


def hold(descriptor: int) -> None:
    """Marks an open file as in use, until it is closed or released."""
    with suppress(OSError):  # some file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def release(descriptor: int) -> None:
    """Closing is not enough: a memory map, or a forked child, would keep the lock."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other writers out of the folder."""
    path = folder / ".shardplan.lock"
    while True:
        with _lock_file(path) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:
                path.unlink(missing_ok=True)
                raise
            try:
                if is_at(file.fileno(), path):  # or else the last writer has removed it
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return
            finally:
                release(file.fileno())


def _lock_file(path: Path) -> BinaryIO:
    try:
        file = path.open(
            "ab", buffering=0
        )  # NFS gives an exclusive lock only on a file that is open for writing
    except PermissionError:  # it is another user's
        file = os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666), "rb", buffering=0)
    _lock_files.add(file)
    return file


def _close_lock_files() -> None:
    """A forked child would otherwise keep the folder locked if its parent were killed."""
    for file in list(_lock_files):
        file.close()


_lock_files: WeakSet[BinaryIO] = WeakSet()
os.register_at_fork(after_in_child=_close_lock_files)


def held_lineages(folder: Path) -> list[str]:
    """Those of the replaced files that some process still serves."""
    found = []
    for path, lineage, _ in replaced_files(folder):
        with suppress(OSError), _unless_held(path) as is_free:
            found += [] if is_free else [lineage]
    return list(dict.fromkeys(found))


def unused(folder: Path, lineage: str, version: int) -> list[Path]:
    """Removes the files that nobody needs, and gives the folded changes, which may be many, for
    the caller to remove after unlocking. The arguments are those of the folder's weights file."""
    needed_after = {lineage: version}
    for path, its_lineage, its_version in replaced_files(folder):
        if not _remove_unless_held(path):
            needed_after[its_lineage] = min(its_version, needed_after.get(its_lineage, its_version))
    for draft in folder.glob(DRAFTS):
        with suppress(FileNotFoundError):
            _remove_unless_held(draft)
    folded: list[Path] = []
    for path in folder.glob("changes-*"):
        if (found := _CHANGES.fullmatch(path.name)) is None:
            continue
        if (last := needed_after.get(found[1])) is None:
            shutil.rmtree(path)
        else:
            versions = sorted(n for n in published(folder, found[1]) if n <= last)
            folded += [*path.glob(DRAFTS), *(change_file(folder, found[1], n) for n in versions)]
    return folded


def _remove_unless_held(path: Path) -> bool:
    with _unless_held(path) as is_free:
        if is_free:
            path.unlink(missing_ok=True)
        return is_free


@contextmanager
def _unless_held(path: Path) -> Iterator[bool]:
    """Whether nobody holds a file. If so, nobody comes to hold it meanwhile."""
    with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
