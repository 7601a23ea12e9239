"""The cache: local copies of the rows that are mapped from a weights file in a bucket.

A copy is a sparse file with the original's layout, and only the rows of one set of shards. It is
named after the original's digest and those rows, so a host's processes that need the same shards
share it, on disk and in memory. Each holds a shared `flock` on it, which keeps it there. Beside it
lies a note, as in `verified.py`, which is touched at each use.
"""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shardplan import InvalidRequestError, WeightsError
from shardplan._documents.scalars import read_size
from shardplan._schema import Shard, Table, format_bytes
from shardplan_torch._bucket.place import read_ahead, unless_unreadable
from shardplan_torch._sources.source import progress_bar
from shardplan_torch._store import verified
from shardplan_torch._store.storage import LocalFile
from shardplan_torch._store.weights_file import Blocks, WeightsFile

_LIMIT = "SHARDPLAN_CACHE_SIZE"
_UNUSED_S = 3600.0  # for which a copy is kept for a process that restarts, while there is room
_PIECE_BYTES = 4 << 20
_COPIES = "[0-9a-f]" * 64


def cached_copy(file: WeightsFile, shards: Sequence[tuple[Table, Shard]]) -> LocalFile:
    """A verified copy that has these shards' rows. It is downloaded unless the cache has one."""
    pieces, folder = _pieces(file, shards), verified.cache_folder() / "weights"
    contents = repr((file.digest, [piece[:2] for piece in pieces]))
    path = folder / hashlib.sha256(contents.encode()).hexdigest()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with _locked(folder / f".{path.name[:2]}"):  # whoever needs the same rows waits here
            with suppress(FileNotFoundError), unless_unreadable():
                with _locked(folder / ".all"):
                    copy = _held(path)
                if not _note_of(path, copy).exists():
                    for piece in pieces:
                        file.read_blocks(piece, copy)
                _note_of(path, copy).touch()
                return copy
            return _download(file, pieces, path)
    except OSError as error:
        raise WeightsError(
            f"cannot keep the rows of {file.opened.path} in {folder}: {error.strerror}. "
            "SHARDPLAN_CACHE_DIR names another folder"
        ) from None


def _pieces(file: WeightsFile, shards: Sequence[tuple[Table, Shard]]) -> list[Blocks]:
    """The pieces of the file to download: rising, and the same however the rows are cut into
    shards."""
    spans: list[Blocks] = []
    for table, shard in shards:
        extent, top = file.extent(shard.module, table), shard.offsets[0]
        width = extent.table.row_bytes
        spans.append(file.blocks(extent, top * width, (top + shard.sizes[0]) * width))
    joined: list[Blocks] = []
    for span in sorted(spans, key=lambda span: span[:2]):
        if joined and joined[-1].extent == span.extent and span.start <= joined[-1].stop:
            joined[-1] = joined[-1]._replace(stop=max(span.stop, joined[-1].stop))
        else:
            joined.append(span)
    return [
        Blocks(first, min(first + _PIECE_BYTES, stop), extent)
        for start, stop, extent in joined
        for first in range(start, stop, _PIECE_BYTES)
    ]


def _download(file: WeightsFile, pieces: list[Blocks], path: Path) -> LocalFile:
    """Downloads pieces into a local copy. One that is cut short has no note, and fails its
    checksums."""
    size_bytes = sum(piece.stop - piece.start for piece in pieces)
    try:
        with _locked(path.parent / ".all"):
            _remove(path)
            _make_room(path.parent, size_bytes)
            with path.open("xb") as out:
                out.truncate(file.opened.size)
                for start, stop, _ in pieces:  # so that others count it in full
                    os.posix_fallocate(out.fileno(), start, stop - start)
            copy = _held(path)
        with path.open("r+b") as out, progress_bar("Downloading", size_bytes) as advance:
            downloaded = read_ahead(file.storage.root, file.read_blocks, pieces)
            for piece, data in zip(pieces, downloaded, strict=True):
                out.seek(piece.start)
                advance(out.write(data))
            out.flush()
            os.fsync(out.fileno())
    except BaseException:
        _remove(path)
        raise
    _note_of(path, copy).touch()
    return copy


def _make_room(folder: Path, needed: int) -> None:
    """Removes copies that no process holds: all that are old, and the oldest until it fits."""
    limit, used_at = _limit(folder), dict[Path, float]()
    sizes = {path: 512 * path.stat().st_blocks for path in folder.glob(_COPIES)}
    for path in sizes:
        used_at[path] = max(each.stat().st_mtime for each in folder.glob(f"{path.name}*"))
    for path in sorted(sizes, key=used_at.__getitem__):
        room = min(limit - sum(sizes.values()), shutil.disk_usage(folder).free)
        if room < needed or used_at[path] < time.time() - _UNUSED_S:
            with suppress(BlockingIOError), path.open("rb") as copy:
                fcntl.flock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path)
                del sizes[path]
    if sum(sizes.values()) + needed > limit:
        raise WeightsError(
            f"the cache {folder} may hold {format_bytes(limit)}, of which "
            f"{format_bytes(sum(sizes.values()))} is in use, and these shards need "
            f"{format_bytes(needed)}. Raise {_LIMIT}, or name a larger disk in SHARDPLAN_CACHE_DIR"
        )


def _limit(folder: Path) -> int:
    try:
        return read_size(os.environ.get(_LIMIT) or f"{shutil.disk_usage(folder).total // 2}B")
    except ValueError as error:
        raise InvalidRequestError.at(_LIMIT, str(error)) from None


def _held(path: Path) -> LocalFile:
    fcntl.flock((copy := LocalFile(path)).descriptor, fcntl.LOCK_SH)
    return copy


def _note_of(path: Path, copy: LocalFile) -> Path:
    return path.with_suffix(f".{verified.identity(verified.settled_status(copy.descriptor))}")


def _remove(path: Path) -> None:
    for each in path.parent.glob(f"{path.name}*"):
        each.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # or a fork that was made meanwhile would keep it
