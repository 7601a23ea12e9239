"""`Publisher` and `publish_rows`: they add changes to a folder."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain
from threading import Lock
from typing import Any

from torch import nn

from shardplan import BatchError, ModelError, WeightsError
from shardplan._documents.messages import shown
from shardplan_torch._arguments import checked_number
from shardplan_torch._fused.id_map import Array
from shardplan_torch._publishing.differences import Differences
from shardplan_torch._publishing.given import given_dense, given_rows
from shardplan_torch._publishing.served import ServedHashes, has_same_maps
from shardplan_torch._sources.source import Key
from shardplan_torch._sources.trainer.peers import Peers
from shardplan_torch._sources.trainer.trainer import Trainer, TrainerState
from shardplan_torch._steps.collision import IDENTITIES, OPAQUE, Remap, SortedRemap
from shardplan_torch._steps.known_ids import FREE
from shardplan_torch._store import commits
from shardplan_torch._store.catalog import Version
from shardplan_torch._store.commits import SupersededError
from shardplan_torch._store.entry import Body, Rows
from shardplan_torch._store.file_format import STATE
from shardplan_torch._store.folder import (
    Folder,
    check_ours,
    log_to_write,
    open_log,
    path_of,
    root_of,
)
from shardplan_torch._store.folder_weights import has_landed
from shardplan_torch._store.leases import Lease
from shardplan_torch._store.log import Head, Log, Proposal
from shardplan_torch._store.older_formats import OlderLog
from shardplan_torch._store.opening import current_file
from shardplan_torch._store.row_files import Parts, stored_parts

_MOST_TRIES = 20


class Publisher:
    """Publishes changes on top of the checkpoint that is current in `folder` when it is made.

    With a trainer's `model`, it finds what differs from the folder. If that model is sharded, every
    rank makes one, and calls `publish` at the same step.

    It is refused once another checkpoint is current, and after any rollback, since its rows may not
    belong there. Any number of processes and threads may publish at once.
    """

    def __init__(self, folder: Folder, model: nn.Module | None = None) -> None:
        self._trainer = None if model is None else Trainer(model)
        self._peers, self._lock = self._trainer.peers if self._trainer else Peers(), Lock()
        if len(set(self._peers.each(partial(self._open, folder)))) > 1:
            raise WeightsError(
                f"the trainer's ranks see different checkpoints in {folder}. All must reach the "
                "same folder, on a shared file system or in a bucket"
            )

    def publish(
        self,
        rows: Mapping[str, tuple[Any, Any]] | None = None,
        dense: Mapping[str, Any] | None = None,
        step: int | None = None,
    ) -> int:
        """Commits one change, and gives its version. No forward call sees a part of it.

        `rows` is `{table: (ids, values)}`, with float values of shape `[len(ids), embedding_dim]`.
        A table is a name, or `module.path:name`, and those tied to it change too. Under managed
        collision the ids are raw ones that the served map has. `dense` is a state dict with some or
        all of the dense layers. With a `model`, each defaults to what has changed, and `{}` leaves
        it out. `step` is the trainer's.

        When it returns, the change is stored. Bad input changes nothing, and neither does none.
        """
        with self._lock:
            for _ in range(_MOST_TRIES):
                try:
                    if (number := self._try(rows, dense, step)) is not None:
                        return number
                finally:
                    self._served.let_go()
        raise WeightsError(
            f"nothing was published: another trainer keeps changing the id maps in {self._path}"
        )

    def _open(self, folder: Folder) -> Version:
        check_ours(folder, "publishing")
        self._path, self._root = path_of(folder), root_of(folder)
        log = open_log(self._root)
        head = log.head()
        self._file, self._since = current_file(log, head), head.catalog.since
        self._remember(log, head)
        self._served = ServedHashes(self._path)
        self._differences = self._trainer and Differences(self._trainer.twin, self._file)
        return self._since

    def _try(self, rows: object, dense: object, step: int | None) -> int | None:
        """Publishes once, and gives the version, or None if an id map has changed meanwhile, so
        that the rows may be other ids' now."""
        self._lease: Lease | None = None
        with self._trainer.state() if self._trainer else nullcontext() as state:
            try:
                written = self._peers.each(partial(self._write, state, rows, dense, step))
                body = Body(chain.from_iterable(parts for parts, _ in written))
                base = min((version for _, version in written if version), default=None)
                made = self._peers.first(partial(self._commit, body, step, base))
            except BaseException:
                self._served.forget_hashes()
                raise
            finally:
                self._lease = None
        if made is None:
            self._served.forget_hashes()
            return None
        under, version = made
        if state and rows is None and dense is None and under == self._served.version:
            self._served.advance(version)
        return version.number

    def _write(
        self, state: TrainerState | None, rows: object, dense: object, step: int | None
    ) -> tuple[Parts, Version | None]:
        """Writes this rank's parts, and gives them with the version whose id maps they depend on,
        if any."""
        checked_number(step, "step")
        if (root := root_of(self._path)) != self._root:
            raise SupersededError(
                f"nothing was published, since {self._path} now leads to {root}. If these rows "
                "belong there, make a new Publisher"
            )
        self._log, self._is_caught_up = open_log(root), False
        is_first = self._peers.rank == 0
        changes: Iterable[tuple[Key, Rows]] = [
            *given_rows(self._file, rows, self._rows_of),
            *(given_dense(self._file, dense) if is_first else ()),
        ]
        if state and self._differences and (rows is None or dense is None):
            source, served = self._differences.source(state), self._caught_up()
            if dense is None and is_first:
                changes = chain(changes, self._differences.dense(source, served))
            if rows is None:
                changes = chain(changes, self._differences.rows(state, source, served))
        parts, self._lease = stored_parts(self._log.storage, changes, self._peers.count)
        has_maps = self._is_caught_up and any(map(self._file.map_of, self._file.tables))
        return parts, self._served.version if has_maps else None

    def _commit(
        self, body: Body, step: int | None, base: Version | None
    ) -> tuple[Version, Version] | None:
        """The version that it went on top of, and the one that it made."""
        log = log_to_write(self._root) if body.parts else open_log(self._root)
        under: list[Version | None] = []

        def propose(head: Head) -> Proposal | None:
            change = commits.change(head, self._since, body, checked_number(step, "step"))
            is_right = base is None or has_same_maps(log, head, base)
            under.append(head.catalog.current if is_right else None)
            return change if body.parts and is_right else None

        head = log.commit(propose, self._head, partial(has_landed, log))
        self._remember(log, head)
        return under[-1] and (under[-1], head.catalog.current)

    def _remember(self, log: Log, head: Head) -> None:
        """Keeps the log's head, which spares the next look a listing. An older folder's means
        nothing once that has moved on."""
        self._head = None if isinstance(log, OlderLog) else head

    def _caught_up(self) -> ServedHashes:
        if not self._is_caught_up:
            head = self._log.head(self._head)
            commits.change(head, self._since, Body(), None)  # which may refuse
            self._remember(self._log, head)
            self._served.catch_up(self._log, head)
            self._is_caught_up = True
        return self._served

    def _rows_of(self, table: Key, ids: Array) -> Array:
        (path, name), id_map, known_as = table, self._file.map_of(table), ids
        assert path is not None
        assert id_map is not None
        steps = self._differences.steps[path] if self._differences else []
        step = next((x for x in steps if isinstance(x, Remap) and x.table == name), None)
        if isinstance(step, SortedRemap):
            known_as = step.hashed(ids)
        elif step.is_opaque if step else (path, f"{name}.{OPAQUE}") in self._file.tensors(STATE):
            raise ModelError(
                f"the id map of table {name!r} holds hashes or parts of ids, so a raw id cannot be "
                "found there. Publisher(folder, model) publishes the trainer's own rows"
            )
        rows = self._caught_up().rows_of(id_map, known_as)
        is_free = known_as == (-1 if id_map[1].endswith(IDENTITIES) else FREE)
        if len(unknown := ids[(rows < 0) | is_free]):
            raise BatchError(
                f"the id map of table {name!r} lacks {len(unknown):,} of these raw ids, such as "
                f"{unknown[0]}. Only the trainer admits ids, through Publisher(folder, model)"
            )
        return rows


class _RowPublisher(Publisher):
    def _rows_of(self, table: Key, ids: Array) -> Array:
        raise ModelError(
            f"table {table[1]!r} has managed collision, so a row may be another id's by the time "
            "that it is served. Publisher(folder).publish takes its raw ids"
        )


def publish_rows(folder: Folder, table: str, ids: Any, values: Any) -> int:
    """Publishes new rows of one table, as `Publisher.publish` does, and gives the new version.

    They go on top of whichever checkpoint is current. A table with managed collision is refused.
    """
    if not isinstance(table, str):
        raise ModelError(f"no table is named {shown(table)}")
    while True:
        publisher = _RowPublisher(folder)
        with suppress(SupersededError):
            return publisher.publish({table: (ids, values)})
