"""From the path that a user gives to the log of one of our folders."""

import os
import shlex
from pathlib import Path

from shardplan import WeightsError
from shardplan_torch._bucket.client import BucketError
from shardplan_torch._bucket.place import BucketPath, Named, Place, is_named, place_of
from shardplan_torch._sources.training.formats import open_state
from shardplan_torch._store.bucket_storage import storage_at
from shardplan_torch._store.credentials import make_credentials
from shardplan_torch._store.file_format import FORMAT_VERSION
from shardplan_torch._store.log import Log
from shardplan_torch._store.older_formats import (
    MARKER_BYTES,
    OlderLog,
    has_own_commits,
    older_writers_locked_out,
    remove_older_files,
    write_marker,
)
from shardplan_torch._store.storage import MARKER, dangling_link
from shardplan_torch._store.weights_file import DamagedMarkerError, ForeignFileError, read_header

Folder = Named


def path_of(folder: object) -> Place:
    """The folder as the user named it, whatever the working directory becomes."""
    path = place_of(folder).absolute()
    return path.parent if path.name == MARKER and not path.is_dir() else path


def root_of(folder: object) -> Place:
    """Where the folder really is now. If its files were linked one by one, what is published lies
    beside the originals, unless those are only stored there under other names."""
    if isinstance(path := path_of(folder), BucketPath):
        return path
    marker = Path(os.path.realpath(path / MARKER))
    return marker.parent if marker.name == MARKER else Path(os.path.realpath(path))


def is_ours(weights: object) -> bool:
    """Whether `weights` names a folder of ours. One whose marker is damaged counts."""
    if not is_named(weights):
        return False
    if isinstance(path := path_of(weights), Path) and (cause := dangling_link(path / MARKER)):
        raise WeightsError(f"cannot open the checkpoint {weights}: {cause}")
    root = root_of(weights)
    try:
        if not (root / MARKER).is_file():
            return (root / "log").is_dir() and (root / "weights").is_dir()
        read_header(storage_at(root).open(MARKER))
    except BucketError:
        raise
    except (WeightsError, OSError) as error:
        return not isinstance(error, ForeignFileError | OSError)
    return True


def not_our_format(weights: object, user: str) -> WeightsError:
    if is_named(weights):
        cure = f"`shardplan convert {shlex.quote(str(place_of(weights)))} FOLDER` writes one, and "
        cure += "with `--model PLAN` it has the plan's types"
    else:
        cure = "save_weights(model, folder, weights=...) writes one"
    return WeightsError(f"{user} needs a checkpoint in shardplan's own format. {cure}")


def check_ours(folder: Folder, user: str) -> None:
    """Raises unless it is our own folder, which workers, disks, mapping and publishing need. The
    error says how to make one."""
    if not is_ours(path_of(folder)):
        path = place_of(folder)
        if not (path.exists() if isinstance(path, BucketPath) else os.path.exists(path)):
            raise WeightsError(f"cannot open the checkpoint {folder}: it does not exist")
        open_state(folder)  # which raises if they are no weights at all
        raise not_our_format(folder, user)


def open_log(root: Place) -> Log:
    """Opens a folder's log for reading. It changes nothing in the folder, whatever its format."""
    log = Log(storage := storage_at(root))
    marker = storage.read(MARKER, 0, len(MARKER_BYTES) + 1)
    if marker == MARKER_BYTES or (marker is None and storage.names("log")):
        return log
    if int(read_header(storage.open(MARKER))[1]["format_version"]) == FORMAT_VERSION:
        return log
    if has_own_commits(log):
        if storage.read(MARKER, 0, len(MARKER_BYTES) + 1) == MARKER_BYTES:  # it was just moved on
            return log
        raise WeightsError(
            f"{root / MARKER} was written by an older shardplan, over a folder of today's format. "
            "Move that file to another folder. If it is the checkpoint that you want, "
            "`shardplan convert` then saves it here"
        )
    return OlderLog(storage)


def log_to_write(root: Place) -> Log:
    """Marks the folder as ours, or moves one of an older format on. Either gives it credentials."""
    log = Log(storage := storage_at(root))
    try:
        if not log.exists(MARKER):
            make_credentials(storage)
            storage.create(MARKER, [MARKER_BYTES])
        if storage.read(MARKER, 0, len(MARKER_BYTES) + 1) != MARKER_BYTES:
            if isinstance(root, BucketPath):
                raise WeightsError(
                    f"{root / MARKER} is another program's or an older shardplan's, and a bucket "
                    "has no safe way to replace it. Choose another folder: `shardplan convert "
                    f"{shlex.quote(str(root))} FOLDER` copies these weights there"
                )
            with older_writers_locked_out(root):
                _move_on(log, root)
                remove_older_files(root)
    except OSError as error:
        raise WeightsError(f"cannot write to {root}: {error.strerror}") from None
    return log


def _move_on(log: Log, root: Path) -> None:
    try:
        found = open_log(root)
    except ForeignFileError as error:
        raise WeightsError(f"{error}, and would be replaced. Choose another folder") from None
    except DamagedMarkerError:  # nothing could be served from it, so it may be saved over
        found = log
    if isinstance(found, OlderLog):
        found.copy_as_log(root)
    make_credentials(log.storage)
    write_marker(root)
