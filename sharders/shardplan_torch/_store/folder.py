"""From the path that a user gives to the log of one of our folders."""

import os
import shlex
from pathlib import Path

from shardplan import WeightsError
from shardplan_torch._sources.training.formats import open_state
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
from shardplan_torch._store.storage import MARKER, Storage, dangling_link
from shardplan_torch._store.weights_file import DamagedMarkerError, ForeignFileError, read_header

Folder = str | os.PathLike[str]


def path_of(folder: object) -> Path:
    """The folder as the user named it, whatever the working directory becomes."""
    if not isinstance(folder, str | os.PathLike):
        raise WeightsError(f"a checkpoint's folder must be a path, not {type(folder).__name__}")
    path = Path(folder).absolute()
    return path.parent if path.name == MARKER and not path.is_dir() else path


def root_of(folder: Folder) -> Path:
    """Where the folder really is now. If its files were linked one by one, what is published lies
    beside the originals, unless those are only stored there under other names."""
    marker = Path(os.path.realpath(path_of(folder) / MARKER))
    return marker.parent if marker.name == MARKER else Path(os.path.realpath(path_of(folder)))


def is_ours(weights: object) -> bool:
    """Whether it names a folder of ours. One whose marker is damaged counts."""
    if not isinstance(weights, str | os.PathLike):
        return False
    if cause := dangling_link(path_of(weights) / MARKER):
        raise WeightsError(f"cannot open the checkpoint {weights}: {cause}")
    storage = Storage(root_of(weights))
    if not os.path.isfile(storage.root / MARKER):
        return os.path.isdir(storage.root / "log") and os.path.isdir(storage.root / "weights")
    try:
        read_header(storage.open(MARKER))
    except WeightsError as error:
        return not isinstance(error, ForeignFileError)
    return True


def not_our_format(weights: object, user: str) -> WeightsError:
    if isinstance(weights, str | os.PathLike):
        cure = f"`shardplan convert {shlex.quote(os.fspath(weights))} FOLDER` writes one, and "
        cure += "with `--model PLAN` it has the plan's types"
    else:
        cure = "save_weights(model, folder, weights=...) writes one"
    return WeightsError(f"{user} needs a checkpoint in shardplan's own format. {cure}")


def check_ours(folder: Folder, user: str) -> None:
    """Workers, disks, mapping and publishing need our own folder. Others get the way to one."""
    if not is_ours(path_of(folder)):
        if not os.path.exists(folder):
            raise WeightsError(f"cannot open the checkpoint {folder}: it does not exist")
        open_state(folder)  # which raises if they are no weights at all
        raise not_our_format(folder, user)


def open_log(root: Path) -> Log:
    """For reading. It changes nothing in the folder, whatever its format."""
    log = Log(storage := Storage(root))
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


def log_to_write(root: Path) -> Log:
    """Marks the folder as ours, and moves one of an older format on."""
    log = Log(storage := Storage(root))
    try:
        if not log.exists(MARKER):
            storage.create(MARKER, [MARKER_BYTES])
        if storage.read(MARKER, 0, len(MARKER_BYTES) + 1) != MARKER_BYTES:
            with older_writers_locked_out(root):
                _move_on(log)
                remove_older_files(root)
    except OSError as error:
        raise WeightsError(f"cannot write to {root}: {error.strerror}") from None
    return log


def _move_on(log: Log) -> None:
    try:
        found = open_log(log.storage.root)
    except ForeignFileError as error:
        raise WeightsError(f"{error}, and would be replaced. Choose another folder") from None
    except DamagedMarkerError:  # nothing could be served from it, so it may be saved over
        found = log
    if isinstance(found, OlderLog):
        found.copy_as_log()
    write_marker(log.storage.root)
