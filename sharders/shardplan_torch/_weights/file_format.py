"""The checkpoint's layout: one safetensors file, whose header is enough to check it.

Each table is one tensor: F32 or F16 values, or U8 whole rows. The tensor `checksums` has a
CRC-32 for every block of every table, so that a slice is verified without reading the rest.

The file is written and read here, not by the safetensors library, which holds every tensor in
memory to save and maps the file to load, so that the pages read count against the process.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardplan import WeightsError
from shardplan._schema import DataType, Model, row_bytes

FILE_NAME = "weights.safetensors"
FORMAT = "shardplan-weights"
# Format 2 has changes beside it, which a reader of format 1 would miss. It is used only then.
FORMAT_VERSION = 2
BLOCK_BYTES = 64 << 10
CHECKSUM_BYTES = 4
LENGTH_BYTES = 8
_FLOAT_CODES = {DataType.FP32: "F32", DataType.FP16: "F16"}


class Version(NamedTuple):
    """One state of a checkpoint. Copies of a folder that went different ways differ in `digest`."""

    number: int
    digest: str


class StoredTable(NamedTuple):
    """A table as the checkpoint's header lists it."""

    module: str
    name: str
    rows: int
    columns: int
    data_type: DataType

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.data_type, self.columns, "cpu")

    @property
    def size_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def blocks(self) -> int:
        return -(-self.size_bytes // BLOCK_BYTES)

    def __str__(self) -> str:
        return f"table {self.name!r} of module {self.module!r}"


class Extent(NamedTuple):
    """Where a table's checksums and rows start, counted from the end of the header."""

    table: StoredTable
    checksums: int
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.table.size_bytes


def file_in(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise WeightsError(f"a checkpoint's folder must be a path, not {type(folder).__name__}")
    path = Path(folder)
    return path if path.name == FILE_NAME else path / FILE_NAME


def stored_tables(model: Model) -> list[StoredTable]:
    """In file order: wider elements first, to align every tensor, then by name."""
    tables = [
        StoredTable(module.path, t.name, t.num_embeddings, t.embedding_dim, t.data_type)
        for module, t in model.tables()
    ]
    order = {DataType.FP32: 0, DataType.FP16: 1}
    return sorted(tables, key=lambda t: (order.get(t.data_type, 2), t.module, t.name))


def lay_out(tables: Sequence[StoredTable]) -> list[Extent]:
    extents = []
    checksums, start = 0, CHECKSUM_BYTES * sum(table.blocks for table in tables)
    for table in tables:
        extents.append(Extent(table, checksums, start))
        checksums += CHECKSUM_BYTES * table.blocks
        start += table.size_bytes
    return extents


def encode_tables(tables: Sequence[StoredTable]) -> str:
    return json.dumps([[t.module, t.name, t.rows, t.columns, t.data_type.name] for t in tables])


def decode_tables(text: str) -> list[StoredTable]:
    return [
        StoredTable(module, name, int(rows), int(columns), DataType[data_type])
        for module, name, rows, columns, data_type in json.loads(text)
    ]


def digest_of(tables: Sequence[StoredTable], checksums: bytes) -> str:
    """Equal for equal weights, whenever and from whichever plan they were saved."""
    return hashlib.sha256(encode_tables(tables).encode() + checksums).hexdigest()


def tensor_index(extents: Sequence[Extent]) -> dict[str, Any]:
    """The header's entries as safetensors defines them."""
    end = extents[0].start
    index = {"checksums": _entry("U32", [end // CHECKSUM_BYTES], 0, end)}
    for extent in extents:
        table = extent.table
        code = _FLOAT_CODES.get(table.data_type, "U8")
        shape = [table.rows, table.row_bytes if code == "U8" else table.columns]
        # A module's name cannot hold a dot, so no two tables get one key.
        key = ".".join(filter(None, [table.module, table.name, "weight"]))
        index[key] = _entry(code, shape, extent.start, extent.stop)
    return index


def encode_header(
    extents: Sequence[Extent], digest: str, lineage: str, version: Version, changed: bool
) -> bytes:
    metadata = {
        "format": FORMAT,
        "format_version": "2" if changed else "1",
        "digest": digest,
        "lineage": lineage,
        "version": str(version.number),
        "version_digest": version.digest,
        "tables": encode_tables([extent.table for extent in extents]),
    }
    text = json.dumps({"__metadata__": metadata, **tensor_index(extents)}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _entry(code: str, shape: list[int], start: int, stop: int) -> dict[str, Any]:
    return {"dtype": code, "shape": shape, "data_offsets": [start, stop]}
