"""Reads slices of a weights file, and verifies every block that it reads."""

import json
import zlib
from collections import defaultdict
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from shardplan import WeightsError
from shardplan._schema import Model, Table
from shardplan_torch._fused.id_map import Array, IdMap
from shardplan_torch._fused.row_order import RowOrder
from shardplan_torch._rows.quantize import FLOAT_DTYPES, Quantizer
from shardplan_torch._sources.source import Key, StateTensor
from shardplan_torch._sources.training.safetensors import LENGTH_BYTES
from shardplan_torch._steps.collision import MAPS
from shardplan_torch._store import file_format
from shardplan_torch._store.entry import state_key, state_name
from shardplan_torch._store.file_format import (
    BLOCK_BYTES,
    CHECKSUM_BYTES,
    DENSE,
    FORMAT_VERSION,
    HISTORY,
    KINDS,
    STATE,
    Extent,
    Layout,
    Stored,
    StoredOrder,
    StoredState,
    StoredTable,
)
from shardplan_torch._store.storage import MARKER, LocalFile, OpenFile, Storage

_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors itself
_PART_BYTES = 32 * BLOCK_BYTES


class Blocks(NamedTuple):
    """Whole blocks of one tensor: their bytes in the file, and the tensor."""

    start: int
    stop: int
    extent: Extent[Stored]


class WeightsFile:
    """An open weights file. A local one stays readable while this lives, whatever retention does.

    `digest` is what the catalog says of it, which is checked before any values are read.
    """

    def __init__(self, storage: Storage, name: str, digest: str | None) -> None:
        self.storage, self.name, self.digest = storage, name, digest
        self.opened = storage.open(name)
        self._header, self.metadata, index = read_header(self.opened)
        self.data_start = len(self._header)
        self.quantizer: Quantizer = (
            "refit" if self.metadata.get("quantizer") == "refit" else "minmax"
        )
        self._layout = self._parse(index)
        self._check_size()
        self._extents: dict[tuple[str, str], Extent[StoredTable]] = {}
        self._others: dict[str, dict[Key, Extent[StoredState]]] = {kind: {} for kind in KINDS}
        self._orders: dict[tuple[str, str], Extent[StoredOrder]] = {}
        self._mapped_orders: dict[tuple[str, str], RowOrder | None] = {}
        for stored, *place in self._layout.extents:
            if isinstance(stored, StoredTable):
                self._extents[stored.module, stored.name] = Extent(stored, *place)
            elif isinstance(stored, StoredOrder):
                self._orders[stored.module, stored.name] = Extent(stored, *place)
            else:
                self._others[stored.kind][stored.module, stored.name] = Extent(stored, *place)

    @cached_property
    def tables(self) -> dict[Key, Table]:
        return {(module.path, table.name): table for module, table in self.model.tables()}

    @cached_property
    def history(self) -> Array:
        """The number and the digest of each version that a compaction folded into it."""
        found = self.tensors(HISTORY).get((None, ""))
        return found.whole().numpy() if found else np.empty((0, 2), np.int64)

    @cached_property
    def checksums(self) -> bytearray:
        where = self._layout.checksums
        checksums = self._read_bytes(self.data_start + where.start, len(where), "its checksums")
        if int(self.metadata["format_version"]) < 4:
            own = self.metadata["digest"]
        else:
            own = file_format.digest_of(self._header, checksums)
        if self.digest not in (None, own):
            raise self._error(
                "is damaged: its header or its checksums are not those that were saved"
            )
        return checksums

    @cached_property
    def model(self) -> Model:
        """A model with the file's table names, shapes and types. The rest is made up."""
        modules = defaultdict(list)
        for module, name, rows, columns, data_type in (x.table for x in self._extents.values()):
            shape = {"num_embeddings": rows, "embedding_dim": columns}
            modules[module].append({"name": name, "data_type": data_type, **shape})
        listed = [{"path": p, "kind": "embedding_bag", "tables": t} for p, t in modules.items()]
        return Model.model_validate({"modules": listed})

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        """Whole rows in the file's type, which the caller owns."""
        return self._read_rows(self.extent(module_path, table), start, stop)

    def blocks(self, extent: Extent[Stored], start: int, stop: int) -> Blocks:
        """The blocks that hold these bytes of a tensor."""
        end = min(stop + -stop % BLOCK_BYTES, extent.table.size_bytes)
        origin = self.data_start + extent.start
        return Blocks(origin + start - start % BLOCK_BYTES, origin + end, extent)

    def read_blocks(self, blocks: Blocks, copy: OpenFile | None = None) -> bytearray:
        """The verified bytes of these blocks, from this file or from a copy of it."""
        start, stop, extent = blocks
        file, table, begin = (
            copy or self.opened,
            extent.table,
            start - self.data_start - extent.start,
        )
        at = extent.checksums + CHECKSUM_BYTES * (begin // BLOCK_BYTES)
        checksums = np.frombuffer(self.checksums, "<u4", -((start - stop) // BLOCK_BYTES), at)
        view = memoryview(data := _read_bytes(file, start, stop - start, str(table)))
        for block, expected in enumerate(checksums):
            if zlib.crc32(view[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]) != expected:
                row = (begin + block * BLOCK_BYTES) // table.row_bytes
                raise _error(file, f"is damaged: {table} fails its checksum near row {row:,}")
        return data

    def order(self, module_path: str, table: str, in_place: bool) -> RowOrder | None:
        """The order of a table's stored rows, as `WeightSource.order` gives it. Its map is verified
        either way."""
        if not in_place:
            return self._read_order(module_path, table, False)
        if (module_path, table) not in self._mapped_orders:
            self._mapped_orders[module_path, table] = self._read_order(module_path, table, True)
        return self._mapped_orders[module_path, table]

    def _read_order(self, module_path: str, table: str, in_place: bool) -> RowOrder | None:
        if (extent := self._orders.get((module_path, table))) is None:
            return None
        stored = extent.table
        size = stored.size_bytes
        local = self.opened if in_place and isinstance(self.opened, LocalFile) else None
        data = self._mapped(local, extent) if local else np.empty(size, np.uint8)
        for start in range(0, size, _PART_BYTES):
            part = self._read_verified(extent, start, min(start + _PART_BYTES, size))
            if not local:
                data[start : start + len(part)] = part.numpy()
        numbers = data.view(f"<u{stored.bits // 8}").reshape(-1, 2)
        moved = IdMap(numbers[1:], int(numbers[0, 0]))
        if not moved.stays_within(self._extents[module_path, table].table.rows):
            raise self._error(f"is damaged: {stored} points outside the table")
        return RowOrder(moved, stored.curve)

    def tables_tied_to(self, key: Key) -> list[Key]:
        """This table, if the file has it, and those that share its tensor."""
        return [each for each in self.tie_of(key) if each in self.tables and key[0] is not None]

    def tie_of(self, key: Key) -> list[Key]:
        """All names of its tensor, itself included."""
        return next((list(tie) for tie in self.ties if key in tie), [key])

    def tensors(self, kind: str) -> dict[Key, StateTensor]:
        """The file's tensors of one of the `KINDS`."""
        return {
            key: StateTensor(x.table.dtype, x.table.shape, partial(self._read_rows, x))
            for key, x in self._others[kind].items()
        }

    def map_of(self, table: Key) -> Key | None:
        """The key by which a table's id map is published, if it has managed collision."""
        names = (f"{table[1]}.{kind}" for kind in MAPS)
        return next(
            (state_key(table[0], x) for x in names if (table[0], x) in self._others[STATE]), None
        )

    def as_tensor(self, key: Key, data: Array) -> StateTensor:
        """A dense tensor or one of a module's state, from all the rows that it is published as."""
        name = state_name(key)
        stored = (self._others[STATE][key[0], name] if name else self._others[DENSE][key]).table
        return StateTensor.of(
            torch.from_numpy(data.flatten()).view(stored.dtype).view(stored.shape)
        )

    def _error(self, problem: str) -> WeightsError:
        return _error(self.opened, problem)

    def extent(self, module_path: str, table: Table) -> Extent[StoredTable]:
        extent = self._extents.get((module_path, table.name))
        if extent is None:
            others = [repr(path) for path, name in self._extents if name == table.name]
            cure = "`shardplan convert --model PLAN` gives tables the plan's paths"
            hint = f"; it has that table in module {', '.join(others)}. {cure}" if others else ""
            raise self._error(f"has no table {table.name!r} of module {module_path!r}{hint}")
        stored = extent.table
        if (stored.rows, stored.columns) != (table.num_embeddings, table.embedding_dim):
            raise self._error(
                f"has {stored} as {stored.rows} x {stored.columns}, "
                f"but the plan has {table.num_embeddings} x {table.embedding_dim}"
            )
        if stored.data_type != table.data_type and stored.data_type not in FLOAT_DTYPES:
            raise self._error(
                f"has {stored} as {stored.data_type.name}, but the plan has "
                f"{table.data_type.name}; only a float checkpoint can be quantized to another type"
            )
        return extent

    def _parse(self, index: dict[str, Any]) -> Layout:
        try:
            stored = file_format.decode_contents(self.metadata)
            self.ties = file_format.decode_ties(self.metadata)
            layout = file_format.lay_out(stored, int(self.metadata["format_version"]))
            where = index.pop("checksums")["data_offsets"]
            if (range(*where), index) == (layout.checksums, file_format.tensor_index(layout[0])):
                return layout
        except (LookupError, TypeError, ValueError, OverflowError):
            pass
        raise self._error("has a damaged header")

    def _check_size(self) -> None:
        extents, checksums = self._layout
        whole, size = self.data_start + max(extents[-1].stop, checksums.stop), self.opened.size
        if size < whole:
            cut = [str(x.table) for x in extents if self.data_start + x.stop > size]
            cut = cut or ["its checksums"]
            more = f" and {len(cut) - 1} more" if len(cut) > 1 else ""
            raise self._error(
                f"is truncated: it has {size:,} of {whole:,} bytes, which cuts off {cut[0]}{more}"
            )

    def _mapped(self, local: LocalFile, extent: Extent[Stored]) -> Array:
        try:
            with open(local.descriptor, "rb", closefd=False) as file:
                start = self.data_start + extent.start
                return np.asarray(np.memmap(file, np.uint8, "c", start, extent.table.size_bytes))
        except (OSError, ValueError) as error:
            raise self._error(f"cannot be mapped at {extent.table}: {error}") from None

    def _read_rows(self, extent: Extent[Stored], start: int, stop: int) -> torch.Tensor:
        width = extent.table.row_bytes
        return self._read_verified(extent, start * width, stop * width).view(stop - start, width)

    def _read_verified(self, extent: Extent[Stored], start: int, stop: int) -> torch.Tensor:
        blocks = self.blocks(extent, start, stop)
        skipped = self.data_start + extent.start + start - blocks.start
        data = torch.frombuffer(self.read_blocks(blocks), dtype=torch.uint8)
        return data[skipped : skipped + stop - start]

    def _read_bytes(self, offset: int, size: int, what: str) -> bytearray:
        return _read_bytes(self.opened, offset, size, what)


def read_header(file: OpenFile) -> tuple[bytearray, dict[str, str], dict[str, Any]]:
    """The bytes, the metadata and the tensors of a header of ours, of a format that is known."""
    length = int.from_bytes(_read_bytes(file, 0, LENGTH_BYTES, "its header"), "little")
    if length > _MAX_HEADER_BYTES:
        raise _error(file, "is not a safetensors file")
    data = _read_bytes(file, 0, LENGTH_BYTES + length, "its header")
    try:
        index = json.loads(data[LENGTH_BYTES:])
    except (ValueError, RecursionError):
        raise _error(file, "is not a safetensors file, or its header is damaged") from None
    metadata = index.pop("__metadata__", None) if isinstance(index, dict) else None
    if not isinstance(metadata, dict) or metadata.get("format") != file_format.FORMAT:
        raise ForeignFileError(f"the checkpoint {file.path} was not written by save_weights")
    if not (version := str(metadata.get("format_version"))).isdecimal():
        raise _error(file, "has a damaged header")
    if int(version) > FORMAT_VERSION:
        raise NewerFormatError(
            f"the checkpoint {file.path} has format version {version}, which is newer than this "
            f"shardplan reads ({FORMAT_VERSION}). Upgrade shardplan"
        )
    return data, metadata, index


class ForeignFileError(WeightsError):
    """A safetensors file is another program's."""


class NewerFormatError(WeightsError):
    """A file is from a later shardplan."""


class DamagedMarkerError(WeightsError):
    """A folder's marker, or the weights file of an older format, is not what it should be."""


def _error(file: OpenFile, problem: str) -> WeightsError:
    kind = DamagedMarkerError if file.path.name == MARKER else WeightsError
    return kind(f"the checkpoint {file.path} {problem}")


def _read_bytes(file: OpenFile, offset: int, size: int, what: str) -> bytearray:
    try:
        data = file.read(offset, size)
    except OSError as error:
        problem = f"cannot be read at {what}: {error.strerror}"
        raise WeightsError(f"the checkpoint {file.path} {problem}") from None
    if len(data) < size:
        raise _error(file, f"is truncated within {what}")
    return data
