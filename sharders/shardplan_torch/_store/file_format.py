"""The layout of a weights file: safetensors, with a header that is enough to check it.

Each table is one tensor: F32 or F16 values, or U8 whole rows. The maps of the tables that have an
order come before them, and all other tensors after them, as U8. The last is `checksums`, a CRC-32
for every block of each, so that a slice is verified without reading the rest.

The file is written and read here, not by the safetensors library, which holds every tensor in
memory to save and maps the file to load, so that the pages read count against the process.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from shardplan._schema import DataType, Model, row_bytes
from shardplan_torch._fused.row_order import Curve, RowOrder
from shardplan_torch._sources.source import Ties
from shardplan_torch._sources.training.safetensors import LENGTH_BYTES

FORMAT = "shardplan-weights"
#: Before 4 a folder had one weights file, whose checksums came first.
FORMAT_VERSION = 4
BLOCK_BYTES = 64 << 10
CHECKSUM_BYTES = 4
#: The state of a module's steps; dense layers; which rows were published; the versions folded in.
KINDS = STATE, DENSE, LEDGER, HISTORY = "state", "dense", "ledger", "history"
_FLOAT_CODES = {DataType.FP32: "F32", DataType.FP16: "F16"}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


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
    """A tensor that is no table, as the checkpoint's header lists it."""

    module: str | None  # None for a dense tensor, for its ledger and for the history
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    kind: str  # one of `KINDS`

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        where = "" if self.module is None else f" of module {self.module!r}"
        return f"{self.kind} {self.name!r}{where}"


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
    """Where a tensor starts after the header, and where its checksums start among all."""

    table: _Stored
    checksums: int
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.table.size_bytes


def stored_tables(model: Model) -> list[StoredTable]:
    """A model's tables in file order: wider elements first, to align every tensor, then by name."""
    tables = [
        StoredTable(module.path, t.name, t.num_embeddings, t.embedding_dim, t.data_type)
        for module, t in model.tables()
    ]
    order = {DataType.FP32: 0, DataType.FP16: 1}
    return sorted(tables, key=lambda t: (order.get(t.data_type, 2), t.module, t.name))


class Layout(NamedTuple):
    """Where everything is in a file, after its header."""

    extents: list[Extent[Stored]]
    checksums: range


def lay_out(stored: Sequence[Stored], format_version: int = FORMAT_VERSION) -> Layout:
    extents = []
    sizes = [CHECKSUM_BYTES * -(-item.size_bytes // BLOCK_BYTES) for item in stored]
    checksums, start = 0, sum(sizes) if format_version < 4 else 0
    for item, size in zip(stored, sizes, strict=True):
        extents.append(Extent(item, checksums, start))
        checksums, start = checksums + size, start + item.size_bytes
    first = 0 if format_version < 4 else start
    return Layout(extents, range(first, first + checksums))


def decode_contents(metadata: Mapping[str, str]) -> list[Stored]:
    tables = [
        StoredTable(module, name, int(rows), int(columns), DataType[data_type])
        for module, name, rows, columns, data_type in json.loads(metadata["tables"])
    ]
    others = [
        StoredState(module, name, _DTYPES[dtype], tuple(map(int, shape)), kind)
        for kind in KINDS
        for module, name, dtype, shape in json.loads(metadata.get(kind, "[]"))
    ]
    orders = [
        StoredOrder(module, name, int(places), int(bits), tuple(map(tuple, curve)))
        for module, name, places, bits, curve in json.loads(metadata.get("orders", "[]"))
    ]
    return [*orders, *tables, *others]


def decode_ties(metadata: Mapping[str, str]) -> Ties:
    return [[(module, name) for module, name in x] for x in json.loads(metadata.get("ties", "[]"))]


def digest_of(header: bytes | bytearray, checksums: bytes | bytearray) -> str:
    """A file's digest, which is equal for equal weights, whenever and from whichever plan they were
    saved."""
    return hashlib.sha256(header + checksums).hexdigest()


def tensor_index(extents: Sequence[Extent[Stored]]) -> dict[str, Any]:
    """The header's entries as safetensors defines them, but for `checksums`."""
    index = {}
    ordered = {x.table[:2] for x in extents if isinstance(x.table, StoredOrder)}
    for extent in extents:
        table = extent.table
        if not isinstance(table, StoredTable):
            # As bytes, since it follows rows of any width, and so may not be aligned.
            kind = table.kind if isinstance(table, StoredState) else "order"
            key = ":".join(part for part in (kind, table.module, table.name) if part is not None)
            index[key] = _entry("U8", [table.size_bytes], extent.start, extent.stop)
            continue
        code = _FLOAT_CODES.get(table.data_type, "U8")
        shape = [table.rows, table.row_bytes if code == "U8" else table.columns]
        # A module's name cannot hold a dot, so no two tables get one key.
        # Another program that looks for a `weight` must not take stored rows for those of ids.
        last = "ordered_rows" if table[:2] in ordered else "weight"
        key = ".".join(filter(None, [table.module, table.name, last]))
        index[key] = _entry(code, shape, extent.start, extent.stop)
    return index


def encode_header(stored: Sequence[Stored], ties: Ties, quantizer: str = "minmax") -> bytes:
    """A weights file's header. With nothing stored, it is the whole of a folder's marker."""
    lists: dict[str, list[Any]] = {"tables": [], "orders": [], **{kind: [] for kind in KINDS}}
    for item in stored:
        if isinstance(item, StoredState):
            lists[item.kind].append([*item[:2], str(item.dtype), item.shape])
        else:
            lists["tables" if isinstance(item, StoredTable) else "orders"].append(item)
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    metadata |= {key: json.dumps(x) for key, x in (*lists.items(), ("ties", ties)) if x}
    metadata |= {} if quantizer == "minmax" else {"quantizer": quantizer}
    extents, checksums = lay_out(stored)
    index = tensor_index(extents)
    if stored:
        index["checksums"] = _entry("U8", [len(checksums)], checksums.start, checksums.stop)
    text = json.dumps({"__metadata__": metadata, **index}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _entry(code: str, shape: list[int], start: int, stop: int) -> dict[str, Any]:
    return {"dtype": code, "shape": shape, "data_offsets": [start, stop]}
