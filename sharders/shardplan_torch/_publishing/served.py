"""What a publisher knows of the version that is served: a hash of each row, and the id maps.

Each is read from the folder when it is first needed, and from then on kept up with the log.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from shardplan import WeightsError
from shardplan_torch._bucket.place import Place, unless_unreadable
from shardplan_torch._fused.id_map import Array
from shardplan_torch._fused.row_hashes import row_hashes
from shardplan_torch._fused.row_order import stored_rows
from shardplan_torch._sources.source import Key
from shardplan_torch._steps.collision import MAPS
from shardplan_torch._steps.known_ids import KnownIds
from shardplan_torch._store.catalog import UNVERSIONED, Span, Version
from shardplan_torch._store.entry import Entry, Part, Rows, decode_rows, state_name
from shardplan_torch._store.folder_weights import FolderWeights, open_version
from shardplan_torch._store.log import Head, Log

_IDS_AT_ONCE = 1 << 16


class ServedHashes:
    """The row hashes and the id maps of one `version`. Only changes come after that, since a
    publisher ends at a save, a promotion or a rollback."""

    def __init__(self, path: Place) -> None:
        self._path, self.version = path, UNVERSIONED
        self._log: Log | None = None
        self._weights: FolderWeights | None = None
        self._hashes: dict[Key, dict[range, Array]] = defaultdict(dict)
        self._maps: dict[Key, tuple[Array, KnownIds]] = {}

    def forget_hashes(self) -> None:
        self._hashes.clear()

    def advance(self, version: Version) -> None:
        """Moves to a change whose rows are those that the caller has put into the hashes."""
        self.version = version
        self._maps.clear()

    def catch_up(self, log: Log, head: Head) -> None:
        """Takes in what has been published since, by any process."""
        if self._hashes or self._maps:
            try:
                for entry in entries_since(log, head, self.version):
                    for part in (Part(*fields) for fields in entry.parts):
                        if part.key in self._hashes or part.key in self._maps:
                            self._take(part.key, decode_rows(part, log.content(entry, part)))
            except WeightsError:  # they were folded in, so all is read again
                self._hashes.clear()
                self._maps.clear()
        self._log, self.version = log, head.catalog.current
        self.let_go()

    def let_go(self) -> None:
        """Lets go of the folder's files, which retention would otherwise keep."""
        self._weights = None

    def hashes(self, key: Key, ids: range) -> Array:
        """The hashes of these rows. Whoever changes them must commit those rows, or forget them."""
        if (hashes := self._hashes[key].get(ids)) is None:
            hashes = np.empty(len(ids), np.uint64)
            for own, rows in self._read(key, ids):
                hashes[own - ids.start] = row_hashes(rows)
            self._hashes[key][ids] = hashes
        return hashes

    def rows_of(self, id_map: Key, ids: Array) -> Array:
        """The row of each raw id, or -1."""
        if id_map not in self._maps:
            owners = self._opened().state_rows(id_map).view(np.int64).ravel()
            self._maps[id_map] = owners, KnownIds.of(owners, np.arange(len(owners)), len(owners))
        known = self._maps[id_map][1]
        return np.where((rows := known.find(ids)) == known.missing, -1, rows)

    def _take(self, key: Key, new: Rows) -> None:
        for ids, hashes in self._hashes.get(key, {}).items():
            own = slice(*new.ids.searchsorted([ids.start, ids.stop]))
            hashes[new.ids[own] - ids.start] = row_hashes(new.data[own])
        if key in self._maps:
            (owners, known), raw_ids = self._maps[key], new.data.copy().view(np.int64).ravel()
            self._maps[key] = owners, known.after(owners, new.ids, raw_ids)
            owners[new.ids] = raw_ids

    def _opened(self) -> FolderWeights:
        assert self._log is not None
        self._weights = self._weights or open_version(self._log, self._path, self.version.number)
        return self._weights

    def _read(self, key: Key, ids: range) -> Iterator[tuple[Array, Array]]:
        """Reads the rows of these ids, some at a time. Under an order they may be stored anywhere
        in the table."""
        weights = self._opened()
        if key[0] is None or (table := weights.file.tables.get(key)) is None:
            every = weights.state_rows(key, ids)
            for first in range(0, len(ids), _IDS_AT_ONCE):
                own = every[first : first + _IDS_AT_ONCE]
                yield ids.start + first + np.arange(len(own)), own
            return
        order = weights.order(key[0], table.name)
        back = order and order.inverse()
        stored = range(table.num_embeddings) if order else ids
        for start, rows in weights.runs(key[0], table, stored.start, stored.stop):
            found = stored_rows(back, np.arange(start, start + len(rows)))
            is_asked = (found >= ids.start) & (found < ids.stop)
            yield found[is_asked], rows.numpy()[is_asked]


def entries_since(log: Log, head: Head, version: Version) -> list[Entry]:
    """The changes from a version up to the current one. It raises if any is gone."""
    current = head.catalog.current
    own = head.catalog.checkpoint_of(current.number).version.number
    entries = log.entries(head, head.catalog.versions_in(Span(own, version.number + 1, None)))
    digests = [version.digest, *(entry.digest for entry in entries)]
    if digests != [*(entry.base for entry in entries), current.digest]:
        raise WeightsError(f"the changes after version {version.number} are gone")
    return entries


def has_same_maps(log: Log, head: Head, version: Version) -> bool:
    """Whether no id map can have changed since that version."""
    with unless_unreadable():
        keys = {(x[0], x[1]) for entry in entries_since(log, head, version) for x in entry.parts}
        return not any(state_name(key) and key[1].endswith(MAPS) for key in keys)
    return False
