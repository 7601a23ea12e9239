"""`Publisher` and `publish_rows`: they add changes to a folder."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from shardplan import BatchError, InvalidRequestError, ModelError
from shardplan._documents.messages import did_you_mean, shown
from shardplan_torch._arguments import checked_number
from shardplan_torch._rows.new_rows import as_tensor, checked_rows, quantized
from shardplan_torch._sources.source import Key
from shardplan_torch._sources.training.keys import unwrapped
from shardplan_torch._steps.collision import IDENTITIES, RAW_IDS
from shardplan_torch._store import commits
from shardplan_torch._store.carrying import joined
from shardplan_torch._store.commits import SupersededError
from shardplan_torch._store.entry import Body, Rows
from shardplan_torch._store.file_format import DENSE, STATE
from shardplan_torch._store.folder import (
    Folder,
    check_ours,
    log_to_write,
    open_log,
    path_of,
    root_of,
)
from shardplan_torch._store.folder_weights import has_landed
from shardplan_torch._store.log import Head, Proposal
from shardplan_torch._store.older_formats import OlderLog
from shardplan_torch._store.opening import current_file


class Publisher:
    """Publishes changes on top of the checkpoint that is current in `folder` when it is made.

    It is refused once another checkpoint is current, and after any rollback, since its rows may not
    belong there. Any number of processes and threads may publish at once.
    """

    def __init__(self, folder: Folder) -> None:
        check_ours(folder, "publishing")
        self._path, self._root = path_of(folder), root_of(folder)
        log = open_log(self._root)
        head = log.head()
        self._file, self._since = current_file(log, head), head.catalog.since
        self._head = None if isinstance(log, OlderLog) else head

    def publish(
        self,
        rows: Mapping[str, tuple[Any, Any]] | None = None,
        dense: Mapping[str, Any] | None = None,
        step: int | None = None,
    ) -> int:
        """Commits one change, and gives its version. No forward call sees a part of it.

        `rows` is `{table: (ids, values)}`, with float values of shape `[len(ids), embedding_dim]`.
        A table is a name, or `module.path:name`, and those tied to it change too. `dense` is a
        state dict with some or all of the dense layers. `step` is the trainer's.

        When it returns, the change is on disk. Bad input changes nothing, and neither does none.
        """
        return self._commit(self._rows(rows, False) | self._dense(dense), step)

    def _commit(self, rows: dict[Key, Rows], step: int | None) -> int:
        body, step = Body(rows), checked_number(step, "step")
        if (root := root_of(self._path)) != self._root:
            raise SupersededError(
                f"nothing was published, since {self._path} now leads to {root}. If these rows "
                "belong there, make a new Publisher"
            )
        log = log_to_write(root) if rows else open_log(root)

        def propose(head: Head) -> Proposal | None:
            change = commits.change(head, self._since, body, step)
            return change if rows else None

        head = log.commit(propose, self._head, partial(has_landed, log))
        self._head = head if rows else self._head
        return head.catalog.current.number

    def _rows(self, rows: Mapping[str, tuple[Any, Any]] | None, by_row: bool) -> dict[Key, Rows]:
        """With `by_row`, the ids of a table with managed collision are its rows."""
        model, found = self._file.model, dict[Key, Rows]()
        for name, given in _items(rows, "rows", "{table: (ids, values)}"):
            try:
                module, table = model.tables()[model.find(name)]
            except InvalidRequestError as error:
                raise ModelError(str(error)) from None
            if not (isinstance(given, tuple | list) and len(given) == 2):
                raise BatchError(f"the rows of table {name!r} must be a pair, (ids, values)")
            maps = {(module.path, f"{table.name}.{x}") for x in (RAW_IDS, IDENTITIES)}
            if not by_row and maps & self._file.tensors(STATE).keys():
                raise ModelError(
                    f"table {name!r} has managed collision, whose raw ids cannot be published. "
                    "publish_rows takes its rows"
                )
            ids, values = checked_rows(table, *given)
            for key in self._file.tables_tied_to((module.path, table.name)) if len(ids) else ():
                new = Rows(ids, quantized(ids, values, self._file.tables[key]))
                found[key] = joined(found[key], new) if key in found else new
        return found

    def _dense(self, dense: Mapping[str, Any] | None) -> dict[Key, Rows]:
        stored, found = self._file.tensors(DENSE), dict[Key, Rows]()
        plain = {unwrapped(key[1]): key for key in stored}
        # A whole model's state dict also has its tables, and whatever is tied to them.
        others = {unwrapped(module.path) for module in self._file.model.modules}
        others |= {unwrapped(key[1]) for tie in self._file.ties for key in tie if key[0] is None}
        for name, given in _items(dense, "dense", "a state dict"):
            steps = unwrapped(name)
            if (key := (None, name) if (None, name) in stored else plain.get(steps)) is None:
                if stored and any(steps[:cut] in others for cut in range(len(steps) + 1)):
                    continue
                names = [key for _, key in stored]
                hint = did_you_mean(name, names) if names else ". It was saved with none"
                raise ModelError(f"the checkpoint has no dense tensor {shown(name)}{hint}")
            values, (dtype, shape, _) = as_tensor(given, repr(name)), stored[key]
            if values.shape != shape or values.is_floating_point() != dtype.is_floating_point:
                raise BatchError(
                    f"{name!r} is {values.dtype} of shape {list(values.shape)}, and the checkpoint "
                    f"has {dtype} of {list(shape)}"
                )
            cast = values.to(dtype).contiguous()
            if (cast.isnan() | (cast.isinf() & values.isfinite())).any():
                raise BatchError(f"{name!r} has a NaN, or a value beyond the range of {dtype}")
            if cast.numel():
                data = cast.view(-1).view(torch.uint8).numpy()[None]
                tied = next((tie for tie in self._file.ties if key in tie), [key])
                found |= {x: Rows(np.zeros(1, np.int64), data) for x in tied if x in stored}
        if dense and not found:
            raise ModelError("dense has none of the checkpoint's dense tensors. Tables go in rows")
        return found


def publish_rows(folder: Folder, table: str, ids: Any, values: Any) -> int:
    """Publishes new rows of one table, as `Publisher.publish` does, and gives the new version.

    They go on top of whichever checkpoint is current.
    """
    if not isinstance(table, str):
        raise ModelError(f"no table is named {shown(table)}")
    while True:
        publisher = Publisher(folder)
        with suppress(SupersededError):
            return publisher._commit(publisher._rows({table: (ids, values)}, True), None)


def _items(given: Mapping[str, Any] | None, name: str, form: str) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise InvalidRequestError.at(name, f"is {form}, not {shown(given)}")
    return list(given.items())
