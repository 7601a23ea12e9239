"""The log: numbered files that never change. To commit is to create the next one, if it is absent.

Retention deletes old entries, and so frees their names. A writer that was stalled can then win one,
and leaves a *stray*: an entry that looks right, and that nothing will ever follow. So writers and
readers both prove that an entry's name was never freed. The entry before it is still there, and it
has no tombstone, which retention leaves on the first of each row of entries that it deletes.

docs/folder-format.md lists the duties of each side.
"""

import random
import re
import secrets
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import count
from time import monotonic, sleep
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from shardplan import WeightsError
from shardplan_torch._bucket.client import BucketError, uncertain
from shardplan_torch._bucket.place import read_ahead
from shardplan_torch._store.catalog import Catalog, Version
from shardplan_torch._store.entry import Body, Entry, Part, decode_header, encode_header
from shardplan_torch._store.storage import DRAFT, Storage

TOMBSTONE = ".gone"
_NAME = re.compile(r"(\d{12})(.*)")
_PER_FOLDER = 1000  # so that finding the last entry lists few names
_FIRST_READ_BYTES = 4096
_LOOKS = 12  # at a log whose end makes no sense, before it counts as damaged
_PAUSE = "log/pause"
_LONGEST_PAUSE_S = 60.0
_CATALOG = TypeAdapter(Catalog)


class Head(NamedTuple):
    """The end of the log at one moment."""

    position: int  # -1 if it is empty
    token: str
    catalog_at: tuple[int, str]
    written: Catalog  # as that entry has it
    catalog: Catalog  # with the changes since
    #: If set, its end cannot be read, and counts as changes. Only a save or a rollback may follow.
    damage: str | None = None


EMPTY = Head(-1, "", (-1, ""), Catalog(), Catalog())


class Proposal(NamedTuple):
    """What a writer wants to add. With no `catalog` it is a change."""

    version: Version | None
    catalog: Catalog | None = None
    base: int = 0
    body: Body = Body()
    step: int | None = None


class Log:
    """A folder's log. It holds no state, so threads may share it."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def head(self, known: Head | None = None) -> Head:
        """Finds the end of the log. `known` is an earlier head. It spares a listing, but hides
        entries beyond a gap."""
        last = None
        for look in count():
            position = known.position if known and not look else next(self._positions(), -1)
            while self.has_entry(position + 1):
                position += 1
            try:
                return self._head_at(position, known)
            except _BadEntryError as error:
                # Others may have moved on and deleted what was being read, or the listing is stale.
                if look >= _LOOKS and position == last:
                    if self._may_have_been_freed(position + 1):
                        raise WeightsError(
                            f"cannot find the end of the log in {self.storage.root}: its listing "
                            "is stale, or its last entries are lost. Try again, or restore them"
                        ) from None
                    return self._damaged_head(position, str(error))
                last = position
                sleep(look / 2000)
        raise AssertionError

    def has_entry(self, position: int) -> bool:
        return self.exists(name_of(position))

    def entry(self, position: int) -> Entry:
        """What has that name, which may be a stray."""
        name, size = name_of(position), _FIRST_READ_BYTES
        while (data := self.storage.read(name, 0, size)) is not None:
            if len(data) < size or b"\n" in data:
                entry = decode_header(name, data, len(data) < size)
                if entry is None:
                    raise self.fault(name, "is damaged: it fails its checksum")
                if entry.position != position:
                    raise self.fault(name, f"is damaged: it holds entry {entry.position}")
                return entry
            size *= 16
        raise self.fault(name, "is missing")

    def entries(self, head: Head, versions: list[range]) -> list[Entry]:
        """The entries of these versions, none of them a stray. Each range is within one run."""
        entries = []
        for numbers in filter(None, versions):
            shift = head.catalog.position_of(numbers.start) - numbers.start
            positions = range(numbers.start + shift, numbers.stop + shift)
            found = read_ahead(self.storage.root, self.entry, positions)
            for number, entry in zip(numbers, found, strict=True):
                entries.append(entry)
                if entry.version != number:
                    raise self.fault(entry.name, f"is damaged: it is not version {number}")
        if len(entries) > 1 or (entries and entries[0].token != head.token):
            # What the catalog still has, after it was read, has never been deleted.
            now = self.head(head).catalog
            for numbers in filter(None, versions):
                if now.run_of(numbers.start).last < numbers[-1]:
                    raise WeightsError(f"version {numbers[-1]} is gone from the folder")
        return entries

    def content(self, entry: Entry, part: Part) -> bytes:
        """The verified bytes of one of an entry's parts."""
        name, start, size = part.file or entry.name, part.start, part.size_bytes
        if entry.body and not part.file:
            content: bytes | None = entry.body[start : start + size]
        else:
            content = self.storage.read(name, start + (0 if part.file else entry.body_at), size)
        if content is None:
            raise self.fault(name, "is missing")
        if zlib.crc32(content) != part.checksum:
            raise self.fault(name, "is damaged: it fails its checksum")
        return content

    def commit(
        self,
        propose: Callable[[Head], Proposal | None],
        known: Head | None = None,
        has_landed: Callable[[Version], bool | None] = lambda _: None,
    ) -> Head:
        """Adds what `propose` makes of the head, asking again whenever another writer was first.

        It gives the head right after that entry, or else the one that needed none. `has_landed`
        says whether the folder has folded a version in, for a writer that stalled after its commit.
        """
        quickest_s = _LONGEST_PAUSE_S
        for losses in count():
            self._give_way()
            with ExitStack() as pause:
                if losses > 1:
                    self._ask_for_pause(pause, 0.05 + losses * quickest_s)
                start, known = monotonic(), self.head(None if losses % 8 == 7 else known)
                if (proposal := propose(known)) is None:
                    return known
                self.check_not_doomed(known, proposal.body.files)
                entry, after = _entry_after(known, proposal)
                content = [encode_header(entry), *proposal.body.content]
                is_made = self.storage.create(name_of(entry.position), content)
            try:
                if self._is_committed(entry, is_made, has_landed):
                    return after
            except BucketError as error:
                raise uncertain(self.storage.root / name_of(entry.position), error) from None
            quickest_s = min(quickest_s, monotonic() - start)
            sleep(random.uniform(0, min(quickest_s, 0.01)))
        raise AssertionError

    def check_not_doomed(self, head: Head, names: list[str]) -> None:
        """Raises if retention is to delete, or has deleted, files that a writer is about to commit
        on top of `head`."""
        found = read_ahead(self.storage.root, self.exists, names)
        for name, is_there in zip(names, found, strict=True):
            if name in head.catalog.doomed or not is_there:
                raise WeightsError(
                    f"{self.storage.root / name} was removed before it was committed, since its "
                    "writer stood still for longer than its lease. Nothing has changed: try again"
                )

    def sweep(self, head: Head) -> None:
        """Deletes the entries that this head's catalog does not need, and so no later one's."""
        needed = [range(x.position, x.position + x.last - x.first + 1) for x in head.catalog.runs]
        for position, suffix, name in reversed(list(self._listed())):
            if suffix == TOMBSTONE:
                is_spent = position > 0 and not self.has_entry(position - 1)
            elif suffix:  # a draft, whose name another entry has taken
                is_spent = position <= head.position
            else:
                is_needed = position == head.catalog_at[0] or any(position in x for x in needed)
                is_spent = position < head.position - 1 and not is_needed
                if is_spent and (position == 0 or self.has_entry(position - 1)):
                    while not self.exists(name + TOMBSTONE):
                        self.storage.create(name + TOMBSTONE, [])
            if is_spent:
                self.storage.delete(name)
        for name in self.storage.names("log"):
            if f"log/{name}".startswith(_PAUSE) and name.endswith(DRAFT):
                self.storage.delete(f"log/{name}")

    def fault(self, name: str, problem: str) -> WeightsError:
        return _BadEntryError(
            f"{self.storage.root / name} {problem}. No version after it can be made: restore that "
            "file from a copy, or go back before it with `shardplan rollback --to VERSION`"
        )

    def exists(self, name: str) -> bool:
        return self.storage.read(name, 0, 1) is not None

    def _listed(self) -> Iterator[tuple[int, str, str]]:
        """The position, the suffix and the name of each file, the last first."""
        for folder in sorted(filter(str.isdecimal, self.storage.names("log")), reverse=True):
            for name in sorted(self.storage.names(f"log/{folder}"), reverse=True):
                if found := _NAME.fullmatch(name):
                    yield int(found[1]), found[2], f"log/{folder}/{name}"

    def _positions(self) -> Iterator[int]:
        return (position for position, suffix, _ in self._listed() if not suffix)

    def _head_at(self, position: int, known: Head | None) -> Head:
        """The head at an entry after which the caller has found no other. The order of the reads is
        the proof."""
        if self.exists(name_of(position + 1) + TOMBSTONE):
            raise self.fault(name_of(position + 1), "is missing, and so are all after it")
        if position < 0:
            return EMPTY
        entry = self.entry(position)
        if known and not known.damage and entry.token == known.token:
            return known
        self._check_never_freed(entry)
        at, token = entry.catalog_at
        if known and (at, token) == known.catalog_at:
            written = known.written
        elif (holder := entry if at == position else self.entry(at)).token == token:
            written = self._catalog_in(holder)
        else:
            raise self.fault(holder.name, "is from another log")
        catalog = written.after_changes(at + 1, position - at, entry.digest)
        return Head(position, entry.token, (at, token), written, catalog)

    def _may_have_been_freed(self, position: int) -> bool:
        """Whether a tombstone lies at or before it, with nothing but strays in between."""
        for at in range(position, -1, -1):
            if self.exists(name_of(at) + TOMBSTONE):
                return True
            if at < position and self.has_entry(at):
                try:
                    entry = self.entry(at)
                except _BadEntryError:
                    if self.has_entry(at):  # damaged, which stale listings cannot explain
                        return False
                    continue
                with suppress(_BadEntryError):
                    self._check_never_freed(entry)
                    return False
        return False

    def _damaged_head(self, position: int, damage: str) -> Head:
        """A head from the last catalog that can be read, so that a writer takes no number twice."""
        token, written, at = "", Catalog(), (-1, "")
        with suppress(_BadEntryError):
            token = self.entry(position).token
        for earlier in (each for each in self._positions() if each <= position):
            with suppress(_BadEntryError):
                if (entry := self.entry(earlier)).catalog is not None:
                    written, at = self._catalog_in(entry), (earlier, entry.token)
                    break
        catalog = written.after_changes(at[0] + 1, position - at[0], 0)
        return Head(position, token, at, written, catalog, damage)

    def _catalog_in(self, entry: Entry) -> Catalog:
        try:
            return _CATALOG.validate_python(entry.catalog)
        except ValidationError:
            raise self.fault(entry.name, "is damaged: it has no catalog") from None

    def _check_never_freed(self, entry: Entry) -> None:
        if self.exists(name_of(entry.position) + TOMBSTONE):
            raise self.fault(name_of(entry.position), "was deleted, and no later entry is there")
        if entry.parent and self.entry(entry.position - 1).token != entry.parent:
            raise self.fault(name_of(entry.position), "does not follow from the entry before it")

    def _is_committed(
        self, entry: Entry, is_made: bool, has_landed: Callable[[Version], bool | None]
    ) -> bool:
        is_mine = is_made
        with suppress(_BadEntryError):
            found = entry if is_made else self.entry(entry.position)
            is_mine = found.token == entry.token
            self._check_never_freed(found)  # another's stray may lie where this one once did
            return is_mine
        if entry.version is None:
            return False
        # Its name had been freed, or else others have gone on and compacted before it could look.
        if (catalog := self.head().catalog).has(entry.version):
            return is_mine and catalog.position_of(entry.version) == entry.position
        if entry.version > catalog.newest:
            return False
        if (landed := has_landed(Version(entry.version, entry.digest))) is None:
            raise WeightsError(
                f"this process stood still while it committed version {entry.version} to "
                f"{self.storage.root}, which has since removed that number. So it cannot tell "
                "whether the commit was made, but that is no longer in effect"
            )
        return landed

    def _ask_for_pause(self, until: ExitStack, seconds: float) -> None:
        """Asks the other writers to wait. A slow writer would otherwise lose to quick ones for
        ever. It is a plea, and no lock."""
        until.callback(self._end_pause)
        self.storage.create(_PAUSE, [f"{seconds:.3f} {secrets.token_hex(8)}".encode()])

    def _end_pause(self) -> None:
        with suppress(WeightsError):  # it runs out by itself, and the commit may have been made
            self.storage.delete(_PAUSE)

    def _give_way(self) -> None:
        start, plea = monotonic(), self.storage.read(_PAUSE, 0, 64)
        seconds = float(found[0]) if plea and (found := re.match(rb"\d+\.\d+", plea)) else 0.0
        while plea is not None and self.storage.read(_PAUSE, 0, 64) == plea:
            if monotonic() > start + min(seconds, _LONGEST_PAUSE_S):
                self.storage.delete(_PAUSE)  # its writer is stopped or dead
            sleep(0.001)


class _BadEntryError(WeightsError):
    """An entry is missing or damaged, as opposed to storage that does not answer."""


def name_of(position: int) -> str:
    return f"log/{position // _PER_FOLDER:09}/{position:012}"


def catalog_json(catalog: Catalog) -> object:
    return _CATALOG.dump_python(catalog, mode="json")


def _entry_after(head: Head, proposal: Proposal) -> tuple[Entry, Head]:
    version, catalog, base, body, step = proposal
    position, token = head.position + 1, secrets.token_hex(8)
    number, digest = version or (None, 0)
    at, written = ((position, token), catalog) if catalog else (head.catalog_at, head.written)
    stored = catalog and catalog_json(catalog)
    entry = Entry(position, token, head.token, at, stored, number, digest, base, step, body.parts)
    after = written.after_changes(at[0] + 1, position - at[0], digest)
    return entry, Head(position, token, at, written, after)
