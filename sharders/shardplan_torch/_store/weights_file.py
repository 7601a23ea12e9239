"""Reads slices of a checkpoint's weights file, and verifies every block that it reads."""

import json
import os
import re
import weakref
import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardplan import WeightsError
from shardplan._schema import Model, Table
from shardplan_torch._fused.id_map import Array, IdMap
from shardplan_torch._fused.row_order import RowOrder
from shardplan_torch._rows.quantize import FLOAT_DTYPES
from shardplan_torch._sources.source import StateTensor
from shardplan_torch._store import file_format, folder, stamp
from shardplan_torch._store.file_format import (
    BLOCK_BYTES,
    CHECKSUM_BYTES,
    LENGTH_BYTES,
    Extent,
    Stored,
    StoredOrder,
    StoredState,
    StoredTable,
    Version,
)

_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors itself
_PART_BYTES = 32 * BLOCK_BYTES
_FORMAT_1 = re.compile(rb'"format_version": *"(1)"')


class WeightsFile:
    """An open weights file, which has the rows of one `version` of a `lineage`.

    It is held open, so that a checkpoint saved over it meanwhile is never mixed in.
    """

    digest: str  # of its own content
    lineage: str
    version: Version

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = _held(path)
        self._closer = weakref.finalize(self, _close, self.descriptor, os.getpid())
        try:
            self.data_start, header = self._read_header()
            extents = self._parse(header)
            self._check_size(extents)
        except BaseException:
            self.close()
            raise
        self._extents: dict[tuple[str, str], Extent[StoredTable]] = {}
        self._state: list[Extent[StoredState]] = []
        self._orders: dict[tuple[str, str], Extent[StoredOrder]] = {}
        for stored, *place in extents:
            if isinstance(stored, StoredTable):
                self._extents[stored.module, stored.name] = Extent(stored, *place)
            elif isinstance(stored, StoredOrder):
                self._orders[stored.module, stored.name] = Extent(stored, *place)
            else:
                self._state.append(Extent(stored, *place))

    def model(self) -> Model:
        """Its tables' names, shapes and types. The rest is made up."""
        modules = defaultdict(list)
        for module, name, rows, columns, data_type in (x.table for x in self._extents.values()):
            shape = {"num_embeddings": rows, "embedding_dim": columns}
            modules[module].append({"name": name, "data_type": data_type, **shape})
        listed = [{"path": p, "kind": "embedding_bag", "tables": t} for p, t in modules.items()]
        return Model.model_validate({"modules": listed})

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        """Whole rows in the file's type, which the caller owns."""
        return self._read_rows(self.extent(module_path, table), start, stop)

    def order(self, module_path: str, table: str, in_place: bool) -> RowOrder | None:
        """As `WeightSource.order`. Its map is verified either way."""
        if (extent := self._orders.get((module_path, table))) is None:
            return None
        stored = extent.table
        size = stored.size_bytes
        data = self._mapped(extent) if in_place else np.empty(size, np.uint8)
        for start in range(0, size, _PART_BYTES):
            part = self._read_verified(extent, start, min(start + _PART_BYTES, size))
            if not in_place:
                data[start : start + len(part)] = part.numpy()
        numbers = data.view(f"<u{stored.bits // 8}").reshape(-1, 2)
        moved = IdMap(numbers[1:], int(numbers[0, 0]))
        if not moved.stays_within(self._extents[module_path, table].table.rows):
            raise self._error(f"is damaged: {stored} points outside the table")
        return RowOrder(moved, stored.curve)

    def step_state(self, module_path: str) -> dict[str, StateTensor]:
        return {
            x.table.name: StateTensor(x.table.dtype, x.table.shape, partial(self._read_rows, x))
            for x in self._state
            if x.table.module == module_path
        }

    def mark_as_changed(self) -> None:
        """Gives the file format 2, by writing one byte in place, which no reader minds."""
        if found := _FORMAT_1.search(self._read_bytes(0, self.data_start, "its header")):
            verified = stamp.has_stamp(self.descriptor)
            with self.path.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), b"2", found.start(1))
                os.fsync(file.fileno())
                if verified:
                    stamp.stamp_written(file.fileno())

    def close(self) -> None:
        self._closer()
        self.descriptor = -1

    def _error(self, problem: str) -> WeightsError:
        return WeightsError(f"the checkpoint {self.path} {problem}")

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

    def _read_header(self) -> tuple[int, Any]:
        length = int.from_bytes(self._read_bytes(0, LENGTH_BYTES, "its header"), "little")
        if length > _MAX_HEADER_BYTES:
            raise self._error("is not a safetensors file")
        text = self._read_bytes(LENGTH_BYTES, length, "its header")
        try:
            return LENGTH_BYTES + length, json.loads(text)
        except (ValueError, RecursionError):
            raise self._error("is not a safetensors file, or its header is damaged") from None

    def _parse(self, header: Any) -> list[Extent[Stored]]:
        metadata = header.pop("__metadata__", None) if isinstance(header, dict) else None
        if not isinstance(metadata, dict) or metadata.get("format") != file_format.FORMAT:
            raise self._error("was not written by save_weights")
        try:
            version = int(metadata["format_version"])
            if version > file_format.FORMAT_VERSION:
                raise self._error(
                    f"has format version {version}, which is newer than this shardplan reads "
                    f"({file_format.FORMAT_VERSION}). Upgrade shardplan"
                )
            extents = file_format.lay_out(file_format.decode_contents(metadata))
            self.digest = str(metadata["digest"])
            self.lineage = metadata.get("lineage", self.digest)
            number = int(metadata.get("version", 0))
            self.version = Version(number, metadata.get("version_digest", self.digest))
            named = re.fullmatch("[0-9a-f]{128}", self.lineage + self.version.digest)
            if named and number >= 0 and header == file_format.tensor_index(extents):
                return extents
        except (LookupError, TypeError, ValueError, OverflowError):
            pass
        raise self._error("has a damaged header")

    def _check_size(self, extents: list[Extent[Stored]]) -> None:
        size = os.fstat(self.descriptor).st_size
        cut = [extent.table for extent in extents if self.data_start + extent.stop > size]
        if cut:
            more = f" and {len(cut) - 1} more" if len(cut) > 1 else ""
            raise self._error(
                f"is truncated: it has {size:,} of {self.data_start + extents[-1].stop:,} "
                f"bytes, which cuts off {cut[0]}{more}"
            )

    def _mapped(self, extent: Extent[Stored]) -> Array:
        try:
            with open(self.descriptor, "rb", closefd=False) as file:
                start = self.data_start + extent.start
                return np.asarray(np.memmap(file, np.uint8, "c", start, extent.table.size_bytes))
        except (OSError, ValueError) as error:
            raise self._error(f"cannot be mapped at {extent.table}: {error}") from None

    def _read_rows(self, extent: Extent[Stored], start: int, stop: int) -> torch.Tensor:
        width = extent.table.row_bytes
        return self._read_verified(extent, start * width, stop * width).view(stop - start, width)

    def _read_verified(self, extent: Extent[Stored], start: int, stop: int) -> torch.Tensor:
        table = extent.table
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        checksums = self._read_bytes(
            self.data_start + extent.checksums + CHECKSUM_BYTES * first,
            CHECKSUM_BYTES * (last - first),
            str(table),
        )
        begin, end = first * BLOCK_BYTES, min(last * BLOCK_BYTES, table.size_bytes)
        data = self._read_bytes(self.data_start + extent.start + begin, end - begin, str(table))
        view = memoryview(data)
        for block, expected in enumerate(np.frombuffer(checksums, dtype="<u4")):
            if zlib.crc32(view[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]) != expected:
                row = (begin + block * BLOCK_BYTES) // table.row_bytes
                raise self._error(f"is damaged: {table} fails its checksum near row {row:,}")
        return torch.frombuffer(data, dtype=torch.uint8)[start - begin : stop - begin]

    def _read_bytes(self, offset: int, size: int, what: str) -> bytearray:
        data = bytearray(size)
        done = 0
        while done < size:
            try:
                count = os.preadv(self.descriptor, [memoryview(data)[done:]], offset + done)
            except OSError as error:
                raise self._error(f"cannot be read at {what}: {error.strerror}") from None
            if not count:
                raise self._error(f"is truncated within {what}")
            done += count
        return data


def _held(path: Path) -> int:
    while True:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise WeightsError(
                f"cannot open the checkpoint {path}: {error.strerror}. "
                "save_weights(model, folder) writes one"
            ) from None
        folder.hold(descriptor)
        if folder.is_at(descriptor, path):
            return descriptor
        os.close(descriptor)  # it was replaced before it was held, and its changes may be gone


def _close(descriptor: int, opener: int) -> None:
    if os.getpid() == opener:  # a forked child shares its parent's lock
        folder.release(descriptor)
    os.close(descriptor)
