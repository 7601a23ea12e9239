"""Workers, disks, mapping and publishing need our own checkpoint. Others get the way to one."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardplan import WeightsError
from shardplan._schema import Shard
from shardplan_torch._sources.training.formats import is_training_checkpoint
from shardplan_torch._store.checkpoint import Checkpoint
from shardplan_torch._store.opening import open_weights


def open_checkpoint(
    folder: str | os.PathLike[str],
    user: str,
    lineage: str | None = None,
    version: int | None = None,
) -> Checkpoint:
    if is_training_checkpoint(folder):
        open_weights(folder).close()  # which raises if they are no weights at all
        raise not_our_format(folder, user)
    return Checkpoint(folder, lineage, version)


def not_our_format(weights: object, user: str) -> WeightsError:
    if isinstance(weights, str | os.PathLike):
        cure = f"`shardplan convert {shlex.quote(os.fspath(weights))} FOLDER` writes one, and "
        cure += "with `--model PLAN` it has the plan's types"
    else:
        cure = "save_weights(model, folder, weights=...) writes one"
    return WeightsError(f"{user} needs a checkpoint in shardplan's own format. {cure}")


@contextmanager
def naming_tables(disk_shards: Sequence[Shard]) -> Iterator[None]:
    """Around opening a checkpoint: an error also says which tables cannot do without its file."""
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
