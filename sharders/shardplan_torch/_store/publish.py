"""`publish_rows`: adds a change to a checkpoint's folder."""

import os
from contextlib import closing
from typing import Any

from shardplan import InvalidRequestError, ModelError, WeightsError
from shardplan_torch._rows.new_rows import checked_rows, quantized
from shardplan_torch._store.changes import change_error, read_change, write_change
from shardplan_torch._store.file_format import Version, file_in
from shardplan_torch._store.folder import change_file, locked, published
from shardplan_torch._store.own_format import open_checkpoint
from shardplan_torch._store.weights_file import WeightsFile


def publish_rows(folder: str | os.PathLike[str], table: str, ids: Any, values: Any) -> int:
    """Adds float `values` of shape `[len(ids), embedding_dim]` to a checkpoint, as the rows at
    `ids`, and gives the checkpoint's new version.

    `table` is a name, or `module.path:name`. When it returns the rows are on disk: every later load
    has them, and models and workers that follow the folder apply them. Processes and threads may
    publish at once. Where an id is given twice, its last row wins. Bad input changes nothing, and
    neither do no ids.
    """
    path = file_in(folder)
    try:
        WeightsFile(path).close()
    except WeightsError:
        open_checkpoint(folder, "publish_rows").close()  # which says what else the folder is
    try:
        with locked(path.parent), closing(WeightsFile(path)) as file:
            return _publish(file, table, ids, values)
    except OSError as error:
        raise WeightsError(
            f"cannot publish to {error.filename or path.parent}: {error.strerror}"
        ) from None


def _publish(file: WeightsFile, name: str, ids: Any, values: Any) -> int:
    model = file.model()
    try:
        module, table = model.tables()[model.find(name)]
    except InvalidRequestError as error:
        raise ModelError(str(error)) from None
    ids, values = checked_rows(table, ids, values)
    folder, last = file.path.parent, _last_version(file)
    if not len(ids):
        return last.number
    rows = quantized(ids, values, table)
    file.mark_as_changed()
    return write_change(folder, file.lineage, last, module.path, table.name, ids, rows).number


def _last_version(file: WeightsFile) -> Version:
    folder = file.path.parent
    if (number := max(published(folder, file.lineage), default=0)) <= file.version.number:
        return file.version
    path = change_file(folder, file.lineage, number)
    if (change := read_change(path)) is None:
        raise change_error(path, "is missing")
    return change.version
