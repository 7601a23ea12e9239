"""Storage: the five things that the store asks of the place where a folder is kept.

They are those that a bucket has too: creating a name if it is absent, writing, ranged reading,
listing and deleting. A listing may be stale. A read is not.
"""

import os
import re
import secrets
import stat
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from shardplan import ShardplanError, WeightsError
from shardplan._documents.write import sync_folder
from shardplan_torch._bucket.place import Place

#: The file by which a folder is known as ours. New files take its mode and its owner.
MARKER = "weights.safetensors"
#: What a name ends in until all of its file is written.
DRAFT = ".tmp"

#: How the names start that we make up. Retention leaves any other file alone, since it is a user's.
OWN_NAME = re.compile(r"[0-9a-f]{16}(\.|$)")

Content = Iterable[bytes | memoryview]


class OpenFile(ABC):
    """One large file, for many ranged reads."""

    path: Place
    size: int

    @abstractmethod
    def read(self, start: int, size: int) -> bytearray:
        """Reads a range, which has fewer bytes if the file ends before."""


class Storage(ABC):
    """Where a folder is kept. Names are paths under `root`, and faults are `WeightsError`s."""

    root: Place
    #: The least time between a follower's looks for the next entry, and between its listings.
    poll_s, listing_s = 0.0, 1.0

    @abstractmethod
    def create(self, name: str, content: Content) -> bool:
        """Writes a file durably, unless its name is taken. Readers see all of it or nothing.

        A winner can be told that it lost, as when NFS loses a reply, so the caller reads it back.
        """

    @abstractmethod
    def write(self, name: str, content: Content, durable: bool = True, size_bytes: int = 0) -> None:
        """Writes or replaces a file that no other process writes. Give a large one's size."""

    @abstractmethod
    def read(self, name: str, start: int, size: int) -> bytes | None:
        """Reads up to `size` bytes, or gives None if there is no such file."""

    @abstractmethod
    def open(self, name: str) -> OpenFile: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What a folder holds, in any order."""

    @abstractmethod
    def delete(self, name: str) -> None: ...


class LocalStorage(Storage):
    """A folder in a file system."""

    root: Path

    def __init__(self, root: Path) -> None:
        self.root = root
        self._prefix = f"{root}/"  # joining strings is quicker, and a load may read 100,000 files

    def create(self, name: str, content: Content) -> bool:
        path = self.root / name
        draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}{DRAFT}")
        with self._faults("write", name):
            try:
                self._fill(draft, content, durable=True)
                is_made = _link(draft, path)
            except FileNotFoundError:  # retention has removed the draft, or its empty folder
                os.stat(self.root)
                return False
            finally:
                draft.unlink(missing_ok=True)
            sync_folder(path.parent)
        return is_made

    def write(self, name: str, content: Content, durable: bool = True, size_bytes: int = 0) -> None:
        path, draft = self.root / name, self.root / f"{name}{DRAFT}"
        with self._faults("write", name):
            try:
                self._fill(draft, content, durable)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            if durable:
                sync_folder(path.parent)

    def read(self, name: str, start: int, size: int) -> bytes | None:
        path = self._prefix + name
        try:
            if (descriptor := _open(path)) is None:
                return None
            try:
                data = os.pread(descriptor, size, start)
                # One call reads at most 2 GiB.
                while 2**30 < len(data) < size and (
                    more := os.pread(descriptor, size - len(data), start + len(data))
                ):
                    data += more
                return data
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._error("read", name, error) from None

    def open(self, name: str) -> OpenFile:
        with self._faults("open", name):
            return LocalFile(self.root / name)

    def names(self, folder: str) -> list[str]:
        with self._faults("list", folder):
            try:
                return os.listdir(self.root / folder)
            except FileNotFoundError:
                if dangling_link(self.root / folder):
                    raise
                return []

    def delete(self, name: str) -> None:
        with self._faults("remove", name):
            (self.root / name).unlink(missing_ok=True)
        if name.count("/") > 1:
            with suppress(OSError):  # unless it was the last in its folder
                (self.root / name).parent.rmdir()

    def _fill(self, path: Path, content: Content, durable: bool) -> None:
        self._make_folder(path.parent)
        # Nobody may open it in the moment before it has the marker's mode.
        mode = 0o600 if os.path.exists(self.root / MARKER) else 0o666
        with open(path, "wb", opener=partial(os.open, mode=mode)) as file:
            _take_after(file.fileno(), self.root / MARKER)
            file.writelines(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())

    def _make_folder(self, path: Path) -> None:
        if path != self.root and not path.is_dir():
            self._make_folder(path.parent)
            with suppress(FileExistsError):
                path.mkdir()
                _take_after(path, self.root)
            sync_folder(path.parent)

    @contextmanager
    def _faults(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, ShardplanError):  # a worker that was to give the content is down
                raise
            raise self._error(verb, name, error) from None

    def _error(self, verb: str, name: str, error: OSError) -> WeightsError:
        path = self.root / name
        return WeightsError(f"cannot {verb} {path}: {dangling_link(path) or error.strerror}")


class LocalFile(OpenFile):
    """A file that stays readable for as long as this object lives, even if it is deleted."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.size = os.fstat(self.descriptor).st_size

    def read(self, start: int, size: int) -> bytearray:
        data, done = bytearray(size), 0
        while done < size and (
            count := os.preadv(self.descriptor, [memoryview(data)[done:]], start + done)
        ):
            done += count
        return data if done == size else data[:done]


def dangling_link(path: Path) -> str | None:
    """Names the symbolic link on this path that leads nowhere, if there is one."""
    for part in (path, *path.parents):
        if os.path.islink(part) and not os.path.exists(part):
            return f"{part} is a link to {os.readlink(part)}, which does not exist"
    return None


def _open(path: str) -> int | None:
    try:
        return os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise
    try:
        # NFS remembers a missing name for up to a minute, unless its folder is opened again.
        os.close(os.open(os.path.dirname(path), os.O_RDONLY))
        return os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _link(draft: Path, path: Path) -> bool:
    try:
        os.link(draft, path)
    except OSError:
        if not os.path.lexists(path):
            raise
        return False
    return True


def _take_after(target: int | Path, model: Path) -> None:
    """Gives `target` the mode and the owner of `model`, so that root does not take a user's
    folder."""
    with suppress(OSError):
        status = model.stat()
        os.chmod(target, stat.S_IMODE(status.st_mode))
        with suppress(PermissionError):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
