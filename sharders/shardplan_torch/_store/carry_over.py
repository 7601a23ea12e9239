"""Keeps what is published to a folder while it is being saved anew from itself."""

from contextlib import closing

from shardplan import BatchError, WeightsError
from shardplan._schema import Model
from shardplan_torch._store.changes import write_change
from shardplan_torch._store.checkpoint import Checkpoint
from shardplan_torch._store.file_format import Version, file_in
from shardplan_torch._store.weights_file import WeightsFile


def carry_over(old: Checkpoint, model: Model, lineage: str, version: Version) -> None:
    """Publishes to a new lineage what came after `old`, as one change for each table.

    The caller has locked the folder, and puts the new file in place before it unlocks it.
    """
    try:
        with closing(WeightsFile(file_in(old.folder))) as current:
            if current.lineage != old.lineage:
                raise WeightsError("another checkpoint was saved there meanwhile")
            last = max(current.version.number, old.newest())
        tables = {(module.path, table.name): table for module, table in model.tables()}
        for change in old.merged_changes(last):
            if table := tables.get((change.module, change.table)):
                new = change.module, change.table, change.ids, old.rows_of(change, table)
                version = write_change(old.folder, lineage, version, *new)
    except (WeightsError, BatchError) as error:
        raise WeightsError(
            f"{old.folder} is left as it was, since saving over it would lose rows: {error}"
        ) from None
