"""The checkpoint's layout: one safetensors file, whose header is enough to check it.

Each table is one tensor: F32 or F16 values, or U8 whole rows. The tensor `checksums` has a
CRC-32 for every block of every table, so that a slice is verified without reading the rest.
The state of modules' steps follows the tables, as U8 tensors with checksums of the same kind.
So are the maps of the tables that have an order, which come before the tables.

The file is written and read here, not by the safetensors library, which holds every tensor in
memory to save and maps the file to load, so that the pages read count against the process.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from shardplan import WeightsError
from shardplan._schema import DataType, Model, row_bytes
from shardplan_torch._fused.row_order import Curve, RowOrder

FILE_NAME = "weights.safetensors"
FORMAT = "shardplan-weights"
# Format 2 has an order of rows, or changes beside it, which a reader of format 1 would miss. It is
# used only then. Format 3 has state, and may have those too.
FORMAT_VERSION = 3
BLOCK_BYTES = 64 << 10
CHECKSUM_BYTES = 4
LENGTH_BYTES = 8
_FLOAT_CODES = {DataType.FP32: "F32", DataType.FP16: "F16"}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Version(NamedTuple):
    """One state of a checkpoint. Copies of a folder that went different ways differ in `digest`."""

    number: int
    digest: str


#: That of weights which are not a checkpoint's.
UNVERSIONED = Version(0, "0" * 64)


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

    def __str__(self) -> str:
        return f"table {self.name!r} of module {self.module!r}"


class StoredState(NamedTuple):
    """A tensor of a module's state, as the checkpoint's header lists it."""

    module: str
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name!r} of module {self.module!r}"


class StoredOrder(NamedTuple):
    """The map of a table's `RowOrder`, as the checkpoint's header lists it. One more entry comes
    first, with its number of homes, so that a checksum covers all that a search depends on."""

    module: str
    name: str
    places: int
    bits: int
    curve: Curve

    @classmethod
    def of(cls, module: str, name: str, order: RowOrder) -> "StoredOrder":
        entries = order.moved.entries
        return cls(module, name, len(entries), 8 * entries.itemsize, order.curve)

    @property
    def row_bytes(self) -> int:
        return 2 * self.bits // 8

    @property
    def size_bytes(self) -> int:
        return (1 + self.places) * self.row_bytes

    def __str__(self) -> str:
        return f"the order of table {self.name!r} of module {self.module!r}"


Stored = StoredTable | StoredState | StoredOrder
_Stored = TypeVar("_Stored", bound=Stored, covariant=True)


class Extent(NamedTuple, Generic[_Stored]):
    """Where the checksums and the rows of a table, or of state, start after the header."""

    table: _Stored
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


def lay_out(stored: Sequence[Stored]) -> list[Extent[Stored]]:
    extents = []
    blocks = [-(-item.size_bytes // BLOCK_BYTES) for item in stored]
    checksums, start = 0, CHECKSUM_BYTES * sum(blocks)
    for item, count in zip(stored, blocks, strict=True):
        extents.append(Extent(item, checksums, start))
        checksums += CHECKSUM_BYTES * count
        start += item.size_bytes
    return extents


def encode_contents(stored: Sequence[Stored]) -> dict[str, str]:
    """The header's list of tables, and those of state and of orders if there are any."""
    tables = [[*t[:4], t.data_type.name] for t in stored if isinstance(t, StoredTable)]
    state = [[*s[:2], str(s.dtype), s.shape] for s in stored if isinstance(s, StoredState)]
    orders = [order for order in stored if isinstance(order, StoredOrder)]
    lists: dict[str, Any] = {"tables": tables, "state": state, "orders": orders}
    return {key: json.dumps(items) for key, items in lists.items() if items}


def decode_contents(metadata: Mapping[str, str]) -> list[Stored]:
    tables = [
        StoredTable(module, name, int(rows), int(columns), DataType[data_type])
        for module, name, rows, columns, data_type in json.loads(metadata["tables"])
    ]
    state = [
        StoredState(module, name, _DTYPES[dtype], tuple(map(int, shape)))
        for module, name, dtype, shape in json.loads(metadata.get("state", "[]"))
    ]
    orders = [
        StoredOrder(module, name, int(places), int(bits), tuple(map(tuple, curve)))
        for module, name, places, bits, curve in json.loads(metadata.get("orders", "[]"))
    ]
    return [*orders, *tables, *state]


def digest_of(stored: Sequence[Stored], checksums: bytes) -> str:
    """Equal for equal weights, whenever and from whichever plan they were saved."""
    return hashlib.sha256(
        "".join(encode_contents(stored).values()).encode() + checksums
    ).hexdigest()


def tensor_index(extents: Sequence[Extent[Stored]]) -> dict[str, Any]:
    """The header's entries as safetensors defines them."""
    end = extents[0].start
    index = {"checksums": _entry("U32", [end // CHECKSUM_BYTES], 0, end)}
    ordered = {x.table[:2] for x in extents if isinstance(x.table, StoredOrder)}
    for extent in extents:
        table = extent.table
        if not isinstance(table, StoredTable):
            # As bytes, since it follows rows of any width, and so may not be aligned.
            entry = _entry("U8", [table.size_bytes], extent.start, extent.stop)
            kind = "state" if isinstance(table, StoredState) else "order"
            index[f"{kind}:{table.module}:{table.name}"] = entry
            continue
        code = _FLOAT_CODES.get(table.data_type, "U8")
        shape = [table.rows, table.row_bytes if code == "U8" else table.columns]
        # A module's name cannot hold a dot, so no two tables get one key.
        # Another program that looks for a `weight` must not take stored rows for those of ids.
        last = "ordered_rows" if table[:2] in ordered else "weight"
        key = ".".join(filter(None, [table.module, table.name, last]))
        index[key] = _entry(code, shape, extent.start, extent.stop)
    return index


def encode_header(
    extents: Sequence[Extent[Stored]], digest: str, lineage: str, version: Version, changed: bool
) -> bytes:
    contents = encode_contents([extent.table for extent in extents])
    number = 3 if "state" in contents else 2 if changed or "orders" in contents else 1
    metadata = {
        "format": FORMAT,
        "format_version": str(number),
        "digest": digest,
        "lineage": lineage,
        "version": str(version.number),
        "version_digest": version.digest,
        **contents,
    }
    text = json.dumps({"__metadata__": metadata, **tensor_index(extents)}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _entry(code: str, shape: list[int], start: int, stop: int) -> dict[str, Any]:
    return {"dtype": code, "shape": shape, "data_offsets": [start, stop]}
