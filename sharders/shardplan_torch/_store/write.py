"""Writes a weights file from first byte to last, a few MiB at a time."""

import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from shardplan._schema import Model, Table
from shardplan_torch._fused.id_map import Array
from shardplan_torch._sources.order.reordered import NewOrders, Reordered
from shardplan_torch._sources.source import Key, StateTensor, Ties, WeightSource, progress_bar
from shardplan_torch._store import file_format, verified
from shardplan_torch._store.catalog import CatalogFile
from shardplan_torch._store.file_format import DENSE, STATE, Stored, StoredOrder, StoredState
from shardplan_torch._store.leases import Claim, Lease
from shardplan_torch._store.log import Log
from shardplan_torch._store.storage import LocalFile
from shardplan_torch._store.weights_file import WeightsFile

_Contents = dict[Stored, Iterator[torch.Tensor]]


@contextmanager
def drafted(
    log: Log,
    model: Model,
    source: WeightSource,
    dense: Mapping[str, StateTensor],
    ties: Ties,
    records: Mapping[str, Mapping[Key, Array]],
    orders: NewOrders | None = None,
) -> Iterator[tuple[CatalogFile, WeightsFile]]:
    """A new weights file, which a lease keeps until the caller has committed it.

    `records` are what it has beside the source's tensors, by kind. Rows keep the source's order,
    unless `orders` are given.
    """
    storage, name = log.storage, f"weights/{secrets.token_hex(8)}.safetensors"
    scratch = storage.root if isinstance(storage.root, Path) else None
    rows = source if orders is None else Reordered(source, orders, scratch)
    contents = _tables(model, rows)
    others: dict[str, dict[Key, StateTensor]] = {
        STATE: {
            (m.path, k): x for m in model.modules for k, x in source.step_state(m.path).items()
        },
        DENSE: {(None, key): tensor for key, tensor in dense.items()},
    }
    for kind, arrays in records.items():
        added = {key: StateTensor.of(torch.from_numpy(x)) for key, x in arrays.items()}
        others[kind] = others.get(kind, {}) | added
    for kind in file_format.KINDS:
        for key, tensor in sorted(others.get(kind, {}).items(), key=lambda item: str(item[0])):
            contents[StoredState(*key, tensor.dtype, tensor.shape, kind)] = tensor.parts()
    header = file_format.encode_header(list(contents), ties, source.quantizer)
    checksums = bytearray()
    (lease := Lease(storage)).hold(Claim(files=(name,)))
    try:
        size_bytes = sum(stored.size_bytes for stored in contents)
        storage.write(name, _bytes_of(header, contents, checksums, size_bytes), True, size_bytes)
        file = CatalogFile(name, file_format.digest_of(header, checksums))
        opened = WeightsFile(storage, name, file.digest)
        if isinstance(opened.opened, LocalFile):
            verified.note(opened, verified.settled_status(opened.opened.descriptor))
        yield file, opened
    finally:
        lease.release()


def _tables(model: Model, source: WeightSource) -> _Contents:
    """The orders and the tables in the file's order, each with its parts, not yet read."""
    tables = {(module.path, table.name): table for module, table in model.tables()}
    contents: _Contents = {}
    for key in sorted(tables):
        if order := source.order(*key):
            entries, homes = order.moved
            parts = np.array([homes, 0], entries.dtype), entries
            contents[StoredOrder.of(*key, order)] = (
                torch.from_numpy(x.view(np.uint8)) for x in parts
            )
    for stored in file_format.stored_tables(model):
        contents[stored] = _rows(source, stored.module, tables[stored.module, stored.name])
    return contents


def _rows(source: WeightSource, module_path: str, table: Table) -> Iterator[torch.Tensor]:
    for _, rows in source.runs(module_path, table, 0, table.num_embeddings):
        yield rows


def _bytes_of(
    header: bytes, contents: _Contents, checksums: bytearray, size_bytes: int
) -> Iterator[bytes | memoryview]:
    """The whole file. It fills in `checksums` on the way."""
    yield header
    with progress_bar("Saving weights", size_bytes) as advance:
        for parts in contents.values():
            data = (part.cpu().contiguous().numpy().data.cast("B") for part in parts)
            for chunk in _summed(data, checksums):
                yield chunk
                advance(len(chunk))
    yield bytes(checksums)


def _summed(data: Iterable[memoryview], checksums: bytearray) -> Iterator[memoryview]:
    """Passes one tensor's chunks on, and adds its blocks' checksums. A block may span chunks."""
    own: list[int] = []
    room = 0
    for chunk in data:
        yield chunk
        while chunk:
            if not room:
                own.append(0)
                room = file_format.BLOCK_BYTES
            part, chunk = chunk[:room], chunk[room:]
            own[-1] = zlib.crc32(part, own[-1])
            room -= len(part)
    checksums += np.array(own, "<u4").tobytes()
