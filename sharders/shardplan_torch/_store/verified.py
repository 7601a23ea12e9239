"""Notes that all of a weights file's checksums held, so that it can be mapped unread.

A note is an empty file, named after the device, inode, size and ctime. No program can set a ctime,
so a note counts neither for a copy of the file nor after a write to it. It lies in the folder, or
for a process that cannot write there, in the user's cache.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from shardplan import WeightsError
from shardplan_torch._store.storage import MARKER, OWN_NAME, LocalStorage, Storage
from shardplan_torch._store.weights_file import WeightsFile

_TICK_NS = 11_000_000  # the clock for files moves in steps of up to 10 ms


def settled_status(descriptor: int) -> os.stat_result:
    """A file's status, once the next write to it is sure to change that."""
    status = os.fstat(descriptor)
    time.sleep(min(max(status.st_ctime_ns + _TICK_NS - time.time_ns(), 0), _TICK_NS) / 1e9)
    return status


def is_noted(file: WeightsFile, status: os.stat_result) -> bool:
    return any(os.path.exists(root / _name(file, status)) for root in _places(file))


def note(file: WeightsFile, status: os.stat_result) -> None:
    """Notes that a file was verified. `status` is the file's from before it was read."""
    for root in _places(file):
        with suppress(OSError, WeightsError):
            root.mkdir(parents=True, exist_ok=True)
            LocalStorage(root).write(_name(file, status), [], durable=False)
            return


def forget_all_but(storage: Storage, files: set[str]) -> None:
    stems = {Path(name).stem for name in files}
    for name in filter(OWN_NAME.match, storage.names("verified")):
        if name.partition(".")[0] not in stems:
            storage.delete(f"verified/{name}")


def identity(status: os.stat_result) -> str:
    return "-".join(map(str, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)))


def cache_folder() -> Path:
    own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardplan")
    return Path(named).absolute() if (named := os.environ.get("SHARDPLAN_CACHE_DIR")) else own


def _name(file: WeightsFile, status: os.stat_result) -> str:
    return f"verified/{Path(file.name).stem}.{identity(status)}"


def _places(file: WeightsFile) -> list[Path]:
    """The folders in which a file's note may lie. A reader writes nothing into a folder of an older
    format."""
    places = [cache_folder()] if file.name == MARKER else [file.storage.root, cache_folder()]
    return [place for place in places if isinstance(place, Path) and place.is_absolute()]
