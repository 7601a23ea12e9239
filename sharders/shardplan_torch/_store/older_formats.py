"""Folders of formats 1 to 3: reading one as a log, and moving it on to today's format.

weights.safetensors             the rows, as they were at some version of one lineage
changes-LINEAGE/VERSION         a line with the SHA-256 of the rest, a line of JSON, ids, rows
replaced-*                      earlier weights files that were still being served
.shardplan.lock                 which writers locked with `flock`
"""

import fcntl
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from shardplan import WeightsError
from shardplan._documents.write import DRAFTS, replacing, sync_folder
from shardplan_torch._store.catalog import Catalog, CatalogFile, Checkpoint, Version
from shardplan_torch._store.entry import Entry, Part, encode_header, short_digest
from shardplan_torch._store.file_format import encode_header as file_header
from shardplan_torch._store.log import TOMBSTONE, Head, Log, catalog_json, name_of
from shardplan_torch._store.storage import MARKER, Storage
from shardplan_torch._store.weights_file import WeightsFile

MARKER_BYTES = file_header([], [])
_SMALL_BYTES = 4096
_TOKEN_DIGITS = 64  # of a digest, which stands for a token. Those that a commit makes have fewer


class OlderLog(Log):
    """Such a folder as a log, which takes no commit. A position is the version's number."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        file = WeightsFile(storage, MARKER, None)
        try:
            digest = file.metadata["digest"]
            self._changes = f"changes-{file.metadata.get('lineage', digest)}"
            self._first = int(file.metadata.get("version", 0))
            self._token = file.metadata.get("version_digest", digest)
            version = Version(self._first, short_digest(self._token))
        except (KeyError, TypeError, ValueError):
            raise WeightsError(f"the checkpoint {file.opened.path} has a damaged header") from None
        saved_at = datetime.fromtimestamp(file.opened.path.stat().st_mtime_ns / 1e9, UTC)
        self.checkpoint = Checkpoint(
            version=version,
            file=CatalogFile(MARKER, digest),
            saved_at=saved_at.isoformat(timespec="seconds"),
            unlisted=self._first,
        )

    def head(self, known: Head | None = None) -> Head:
        if known and not known.damage and not self.has_entry(known.position + 1):
            return known
        names = self.storage.names(self._changes)
        last = max([self._first, *(int(x) for x in names if len(x) == 12 and x.isdecimal())])
        token, digest, damage = "", 0, None
        try:
            token, digest = (entry := self.entry(last)).token, entry.digest
        except WeightsError as error:
            damage = str(error)
        written = self._catalog(self.checkpoint)
        catalog = written.after_changes(self._first + 1, last - self._first, digest)
        return Head(last, token, (self._first, self._token), written, catalog, damage)

    def has_entry(self, position: int) -> bool:
        return self.exists(self._name(position))

    def entry(self, position: int) -> Entry:
        at, name = (self._first, self._token), self._name(position)
        if position == self._first:
            digest = self.checkpoint.version.digest
            return Entry(position, self._token, "", at, None, position, digest, 0, None, [])
        try:
            data = (self.storage.root / name).read_bytes()
        except OSError as error:
            raise self.fault(name, f"is missing: {error.strerror}") from None
        token, _, rest = data.partition(b"\n")
        if hashlib.sha256(rest).hexdigest().encode() != token:
            raise self.fault(name, "is damaged: it fails its checksum")
        line, _, body = rest.partition(b"\n")
        old, own = json.loads(line), token.decode()
        part = [old["module"], old["table"], *old["shape"], False, 0, zlib.crc32(body)]
        return Entry(
            *(position, own, old["parent"], at, None, old["version"], short_digest(own)),
            *(short_digest(old["parent"]), None, [part], name, len(data) - len(body)),
            body if len(body) < _SMALL_BYTES else b"",
        )

    def copy_as_log(self, root: Path) -> None:
        """Writes today's files beside the older ones. A damaged change stays damaged."""
        storage = self.storage
        for _, _, name in list(self._listed()):  # of a process that was killed doing this
            storage.delete(name)
        file = CatalogFile(f"weights/{self._token[:16]}.safetensors", self.checkpoint.file.digest)
        storage.write(file.name, [])
        (root / file.name).unlink()
        try:
            os.link(os.path.realpath(root / MARKER), root / file.name)
        except OSError:  # another user's file, or one on another device
            with (root / MARKER).open("rb") as old:
                storage.write(file.name, iter(lambda: old.read(1 << 22), b""))
        sync_folder(root / "weights")
        catalog = catalog_json(self._catalog(replace(self.checkpoint, file=file)))
        first = self.entry(self._first)._replace(catalog=catalog)
        storage.write(name_of(self._first), [encode_header(first)])
        if self._first:  # so that no stale listing passes for an empty log
            storage.write(name_of(0) + TOMBSTONE, [])
        for position in range(self._first + 1, self.head().position + 1):
            content = [b"damaged before it was moved here\n"]
            with suppress(WeightsError):
                entry = self.entry(position)
                content = [encode_header(entry), self.content(entry, Part(*entry.parts[0]))]
            storage.write(name_of(position), content)

    def _catalog(self, checkpoint: Checkpoint) -> Catalog:
        return Catalog().after(self._first, checkpoint.version, checkpoint, None, self._first)

    def _name(self, position: int) -> str:
        return f"{self._changes}/{position:012}"


def has_own_commits(log: Log) -> bool:
    """Whether a log has more than a copy of an older folder, which may have been cut short."""
    return 0 < len(log.head().token) < _TOKEN_DIGITS


@contextmanager
def older_writers_locked_out(root: Path) -> Iterator[None]:
    path = root / ".shardplan.lock"
    while True:
        # NFS gives an exclusive lock only on a file that is open for writing.
        writable = os.access(path, os.W_OK) or not path.exists()
        descriptor = os.open(path, os.O_CREAT | (os.O_WRONLY if writable else os.O_RDONLY), 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if path.exists() and os.path.samestat(os.fstat(descriptor), path.stat()):
                break  # or else the last writer has removed it
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def write_marker(root: Path) -> None:
    """The one step after which the log counts, and older processes refuse the folder."""
    with replacing(root / MARKER) as file:
        file.write(MARKER_BYTES)


def remove_older_files(root: Path) -> None:
    """An older process whose draft is gone cannot put it in the marker's place."""
    with suppress(OSError):
        for path in (*root.glob(DRAFTS), *root.glob("replaced-" + "[0-9a-f]" * 64 + "-*")):
            path.unlink(missing_ok=True)
        for path in root.glob("changes-" + "[0-9a-f]" * 64):
            shutil.rmtree(path)
