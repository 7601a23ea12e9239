"""An entry of the log: one file, with a header line and then the rows that it publishes.

The line is the CRC-32 of its JSON in hex, a space, and the JSON. Each part after it has one table's
rising ids as int64, and their whole rows in the checkpoint's type. The ids are the model's own, not
stored rows. A dense tensor is a table of one row, in no module, and a module's state is made of
tables too: see `state_key`. Rows that were carried over from another checkpoint have two more int64
columns beside their ids, as in a ledger. The parts of a large change lie in files of their own.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from shardplan_torch._fused.id_map import Array
from shardplan_torch._sources.source import Key

#: The columns of a ledger, which has a line for each published row: its id, the version that wrote
#: it last, that change's step or `NO_STEP`, and whether it was carried over uncompared.
ID, VERSION, STEP, SPENT = range(4)
NO_STEP = -1


def state_key(module: str | None, name: str) -> Key:
    """The table by which a tensor of a module's state is published. An id map has the raw id of
    each row of its table, and any other tensor is one row. No real table's name starts with a
    dot."""
    return module, f".{name}"


def state_name(key: Key) -> str | None:
    """The tensor's own name, if this is a `state_key`."""
    return key[1][1:] if key[0] is not None and key[1].startswith(".") else None


class Rows(NamedTuple):
    """New contents for some rows of one table."""

    ids: Array  # rising
    data: Array  # uint8, a row for each
    marks: Array | None = None  # if they are carried over: their `STEP` and `SPENT`


class Part(NamedTuple):
    """Where some rows of one table are. Of two parts of an entry with one id, the later counts."""

    module: str | None
    name: str
    height: int
    row_bytes: int
    is_marked: bool
    start: int  # after the header, or in its file
    checksum: int
    first: int = 0  # its lowest id
    last: int = 2**63 - 1
    file: str | None = None

    @property
    def key(self) -> Key:
        return self.module, self.name

    def reaches(self, ids: range) -> bool:
        return self.first < ids.stop and ids.start <= self.last

    @property
    def size_bytes(self) -> int:
        return self.height * (self.row_bytes + (24 if self.is_marked else 8))


class Entry(NamedTuple):
    """An entry's header, and where its body is."""

    position: int
    token: str  # which no other entry has
    parent: str  # the token of the entry before it, or "" for the first
    catalog_at: tuple[int, str]  # the position and the token of the last entry with a catalog
    catalog: Any  # as JSON, or None for a change
    version: int | None  # None for a compaction and for retention
    digest: int  # of that version
    base: int  # the digest of the version that its rows go on top of
    step: int | None
    parts: Sequence[Sequence[Any]]  # each with the fields of a `Part`
    name: str = ""
    body_at: int = 0
    body: bytes = b""  # if it is small enough to have been read with the header


class Body:
    """An entry's parts, with the bytes of those that are in no file. A writer that must try again
    encodes them only once."""

    def __init__(self, parts: Iterable[tuple[Part, bytes]] = ()) -> None:
        self.parts: list[Part] = []
        self.content: list[bytes] = []
        start, hashed = 0, hashlib.sha256()
        for part, data in parts:
            self.parts.append(part if part.file else part._replace(start=start))
            self.content.append(data)
            start += len(data)
            hashed.update(data)
        hashed.update(json.dumps(self.parts).encode())
        self.files = sorted({part.file for part in self.parts if part.file})
        self._hash = hashed.hexdigest()

    def digest_on(self, base: int | str) -> int:
        """The digest of the version that these rows make of another, or of a weights file."""
        return short_digest(hashlib.sha256(f"{base} {self._hash}".encode()).hexdigest())


_STORED = Entry._fields[:-3]
_stored_of = itemgetter(*_STORED)
_decode_json = json.JSONDecoder().raw_decode


def short_digest(hexadecimal: str) -> int:
    return int(hexadecimal[:15], 16)


def encode_header(entry: Entry) -> bytes:
    text = json.dumps(dict(zip(_STORED, entry, strict=False)), separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def decode_header(name: str, data: bytes, is_whole: bool) -> Entry | None:
    """The entry in the first bytes of the file `name`. None if they fail their checksum."""
    line, _, body = data.partition(b"\n")
    if line[:8] != b"%08x" % zlib.crc32(text := line[9:]) or not text:
        return None
    fields, _ = _decode_json(text.decode())
    # A load may hold 100,000 entries, and the garbage collector passes over plain tuples.
    fields["catalog_at"] = tuple(fields["catalog_at"])
    fields["parts"] = tuple(map(tuple, fields["parts"]))
    return Entry._make((*_stored_of(fields), name, len(line) + 1, body if is_whole else b""))


def encode_rows(key: Key, rows: Rows) -> tuple[Part, bytes]:
    ids, data, marks = rows
    numbers = ids if marks is None else np.concatenate([ids, marks.ravel()])
    content = numbers.astype("<i8").tobytes() + data.tobytes()
    form = len(ids), data.shape[1], marks is not None
    return Part(*key, *form, 0, zlib.crc32(content), int(ids[0]), int(ids[-1])), content


def decode_rows(part: Part, content: bytes) -> Rows:
    count = part.height
    numbers = np.frombuffer(content, "<i8", count * (3 if part.is_marked else 1))
    data = np.frombuffer(content, np.uint8, offset=numbers.nbytes).reshape(count, part.row_bytes)
    return Rows(numbers[:count], data, numbers[count:].reshape(-1, 2) if part.is_marked else None)
