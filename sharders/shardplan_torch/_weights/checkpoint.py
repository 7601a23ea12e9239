"""Reads slices of a checkpoint, and verifies every block that it reads."""

import json
import os
import weakref
import zlib
from typing import Any

import numpy as np
import torch

from shardplan import WeightsError
from shardplan._schema import Module, Table
from shardplan_torch._weights import file_format
from shardplan_torch._weights.file_format import BLOCK_BYTES, CHECKSUM_BYTES, LENGTH_BYTES, Extent
from shardplan_torch._weights.quantize import FLOAT_DTYPES, quantize_table
from shardplan_torch._weights.source import WeightSource

_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors itself


class Checkpoint(WeightSource):
    """A folder written by `save_weights`. `digest` identifies its content."""

    digest: str

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._path = file_format.file_in(folder)
        try:
            # Held open, so that a checkpoint saved over this one meanwhile is never mixed in.
            self._descriptor = os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise WeightsError(
                f"cannot open the checkpoint {self._path}: {error.strerror}. "
                "save_weights(model, folder) writes one"
            ) from None
        self._closer = weakref.finalize(self, os.close, self._descriptor)
        try:
            self._data_start, header = self._read_header()
            self.digest, extents = self._parse(header)
            self._check_size(extents)
        except BaseException:
            self.close()
            raise
        self._extents = {(extent.table.module, extent.table.name): extent for extent in extents}

    def check(self, module: Module) -> None:
        for table in module.tables:
            self._extent(module.path, table)

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        extent = self._extent(module_path, table)
        stored = extent.table
        data = self._read_verified(extent, start * stored.row_bytes, stop * stored.row_bytes)
        rows = data.view(stop - start, stored.row_bytes)
        if stored.data_type == table.data_type:
            return rows
        return quantize_table(rows.view(FLOAT_DTYPES[stored.data_type]), module_path, table, start)

    def close(self) -> None:
        self._closer()
        self._descriptor = -1

    def _error(self, problem: str) -> WeightsError:
        return WeightsError(f"the checkpoint {self._path} {problem}")

    def _extent(self, module_path: str, table: Table) -> Extent:
        extent = self._extents.get((module_path, table.name))
        if extent is None:
            others = [repr(path) for path, name in self._extents if name == table.name]
            hint = f"; it has that table in module {', '.join(others)}" if others else ""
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

    def _parse(self, header: Any) -> tuple[str, list[Extent]]:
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
            extents = file_format.lay_out(file_format.decode_tables(metadata["tables"]))
            if header == file_format.tensor_index(extents):
                return str(metadata["digest"]), extents
        except (LookupError, TypeError, ValueError, OverflowError):
            pass
        raise self._error("has a damaged header")

    def _check_size(self, extents: list[Extent]) -> None:
        size = os.fstat(self._descriptor).st_size
        cut = [extent.table for extent in extents if self._data_start + extent.stop > size]
        if cut:
            more = f" and {len(cut) - 1} more" if len(cut) > 1 else ""
            raise self._error(
                f"is truncated: it has {size:,} of {self._data_start + extents[-1].stop:,} "
                f"bytes, which cuts off {cut[0]}{more}"
            )

    def _read_verified(self, extent: Extent, start: int, stop: int) -> torch.Tensor:
        table = extent.table
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        checksums = self._read_bytes(
            self._data_start + extent.checksums + CHECKSUM_BYTES * first,
            CHECKSUM_BYTES * (last - first),
            str(table),
        )
        begin, end = first * BLOCK_BYTES, min(last * BLOCK_BYTES, table.size_bytes)
        data = self._read_bytes(self._data_start + extent.start + begin, end - begin, str(table))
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
                count = os.preadv(self._descriptor, [memoryview(data)[done:]], offset + done)
            except OSError as error:
                raise self._error(f"cannot be read at {what}: {error.strerror}") from None
            if not count:
                raise self._error(f"is truncated within {what}")
            done += count
        return data
