"""From a `weights` argument to the source that reads it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from shardplan import WeightsError
from shardplan._schema import Model, Module, Shard
from shardplan_torch._bucket.client import BucketError
from shardplan_torch._bucket.place import is_named, matching, place_of, unless_unreadable
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._sources.training.formats import open_state
from shardplan_torch._sources.training.source import TrainingWeights
from shardplan_torch._store.bucket_storage import storage_at
from shardplan_torch._store.file_weights import FileWeights
from shardplan_torch._store.folder import Folder, check_ours, is_ours, open_log, path_of, root_of
from shardplan_torch._store.folder_weights import FolderWeights, open_version
from shardplan_torch._store.log import Head, Log
from shardplan_torch._store.weights_file import NewerFormatError, WeightsFile, read_header

#: The path or URL of our folder or of a trainer's checkpoint, or a state dict.
Weights = Folder | Mapping[str, Any]


def open_weights(
    weights: Weights | WeightSource, modules: Iterable[Module] = (), version: int | None = None
) -> WeightSource:
    """Opens a `weights` argument, of which `modules` are all that will be read. Together they tell
    a training checkpoint's prefix."""
    if isinstance(weights, WeightSource):
        return weights
    if is_named(weights) and version is not None:
        return open_folder(weights, "version", version)
    return open_own(weights) or TrainingWeights(open_state(weights), modules)


def open_own(weights: object) -> FileWeights | None:
    """Our folder's current version, or one of our weights files under any name, if it is either."""
    if not is_named(weights):
        return None
    if is_ours(weights):
        return open_folder(weights, "weights")
    path = place_of(weights).absolute()
    if len(inside := matching(path, "*.safetensors")) == 1:
        (path,) = inside
    try:
        read_header(storage_at(path.parent).open(path.name))
    except (NewerFormatError, BucketError):
        raise
    except WeightsError:
        return None
    if path.parent.name == "weights" and is_ours(path.parent.parent):
        raise WeightsError(
            f"{path} is a part of the folder {path.parent.parent}, and lacks what was published "
            "there. Give that folder"
        )
    return FileWeights(WeightsFile(storage_at(path.parent), path.name, None))


def open_folder(folder: Folder, user: str, version: int | None = None) -> FolderWeights:
    """Opens one version of our own folder. `user` is what needs our own format, for the error if it
    is another."""
    check_ours(folder, user)
    try:
        return open_version(open_log(root_of(folder)), path_of(folder), version)
    except WeightsError:  # it may have been moved on from an older format in the middle of that
        return open_version(open_log(root_of(folder)), path_of(folder), version)


def current_file(log: Log, head: Head) -> WeightsFile:
    """The weights file of the current checkpoint, which has its tables' shapes and types."""
    if head.catalog.current.number < 0:
        raise WeightsError(head.damage or f"{log.storage.root} has no current checkpoint")
    file = head.catalog.checkpoint_of(head.catalog.current.number).file
    return WeightsFile(log.storage, file.name, file.digest)


def present_file(folder: Folder) -> WeightsFile | None:
    """The weights file that is current in a folder, if it has one that can be read."""
    with unless_unreadable():
        log = open_log(root_of(folder))
        return current_file(log, log.head())
    return None


def present_model(folder: Folder) -> Model | None:
    return file.model if (file := present_file(folder)) else None


@contextmanager
def naming_tables(disk_shards: Sequence[Shard]) -> Iterator[None]:
    """Makes an error in opening a checkpoint also say which tables cannot do without its file."""
    try:
        yield
    except WeightsError as error:
        if not disk_shards:
            raise
        first, count = disk_shards[0], len({(shard.module, shard.table) for shard in disk_shards})
        more = f", and {count - 1:,} more," if count > 1 else ""
        raise WeightsError(
            f"table {first.table!r} of module {first.module!r}{more} cannot be served from disk: "
            f"{error}"
        ) from None
