"""Writes a checkpoint in chunks, and puts it in place in one step."""

import os
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from shardplan import RankDownError, WeightsError
from shardplan._documents.write import replacing
from shardplan._schema import Model, Table
from shardplan_torch._sources.order.reordered import NewOrders, Reordered
from shardplan_torch._sources.source import Advance, WeightSource, chunks, progress_bar
from shardplan_torch._store import file_format
from shardplan_torch._store.carry_over import carry_over
from shardplan_torch._store.checkpoint import Checkpoint
from shardplan_torch._store.file_format import Stored, StoredOrder, StoredState, Version
from shardplan_torch._store.folder import changes_in, hold, locked, published, set_aside, unused
from shardplan_torch._store.stamp import stamp_written
from shardplan_torch._store.weights_file import WeightsFile


class _OvertakenError(Exception):
    """Another writer has put a newer file in place."""


def write_checkpoint(
    folder: str | os.PathLike[str],
    model: Model,
    source: WeightSource,
    continues: tuple[str, Version] | None = None,
    orders: NewOrders | None = None,
) -> None:
    """Writes these tables and their modules' state, each read once in order, and closes `source`.

    The file starts a new lineage, unless it `continues` one at some version. It is then dropped if
    the folder has moved on meanwhile. Rows keep the source's order, unless `orders` are given.
    """
    target = file_format.file_in(folder)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(_OvertakenError), closing(source):
            _replace(target, model, source, continues, orders)
    except RankDownError:
        raise
    except OSError as error:
        raise WeightsError(f"cannot write the checkpoint {target}: {error.strerror}") from None
    tidy(target)


def tidy(target: Path) -> None:
    """Removes what no process needs from around a weights file. The next writer tries again."""
    with suppress(OSError, WeightsError):
        with locked(target.parent), closing(WeightsFile(target)) as file:
            folded = unused(target.parent, file.lineage, file.version.number)
        for path in folded:
            path.unlink(missing_ok=True)


def _replace(
    target: Path,
    model: Model,
    source: WeightSource,
    continues: tuple[str, Version] | None,
    orders: NewOrders | None,
) -> None:
    rows = source if orders is None else Reordered(source, orders, target.parent)
    contents = _contents(model, rows)
    stored = list(contents)
    extents, folder = file_format.lay_out(stored), target.parent
    # The header and checksums come first but are known last. Their size is known now.
    digest = file_format.digest_of(stored, b"")
    lineage, version = continues or (digest, Version(0, digest))
    header_bytes = len(file_format.encode_header(extents, digest, lineage, version, False))
    with ExitStack() as lock, ExitStack() as drafted:
        with suppress(OSError):  # so that no other writer finds the draft before it is held
            lock.enter_context(locked(target.parent))
        file = drafted.enter_context(replacing(target))
        hold(file.fileno())
        lock.close()
        file.seek(header_bytes + extents[0].start)
        checksums = _write_contents(file, contents)
        digest = file_format.digest_of(stored, checksums)
        file.flush()
        os.fsync(file.fileno())  # now, since publishers wait while the folder is locked
        with suppress(OSError):  # where there are no locks, nothing can be published either
            lock.enter_context(locked(folder))
        lineage, version = continues or (_new_lineage(folder, digest), Version(0, digest))
        if not continues and isinstance(source, Checkpoint) and source.folder == folder.resolve():
            carry_over(source, model, lineage, version)
        with suppress(WeightsError), closing(WeightsFile(target)) as old:
            if continues and (old.lineage != lineage or old.version.number >= version.number):
                raise _OvertakenError
            set_aside(folder, old.lineage, old.version.number)
        changed = max(published(folder, lineage), default=0) > version.number
        file.seek(0)
        file.write(file_format.encode_header(extents, digest, lineage, version, changed))
        file.write(checksums)
        file.flush()
        stamp_written(file.fileno())


def _new_lineage(folder: Path, digest: str) -> str:
    """The digest, unless these very weights have been published to here before."""
    return secrets.token_hex(32) if changes_in(folder, digest).exists() else digest


def _contents(model: Model, source: WeightSource) -> dict[Stored, Iterator[torch.Tensor]]:
    """What the file is to have, in its order, each with its parts, which are not read yet."""
    tables = {(module.path, table.name): table for module, table in model.tables()}
    contents: dict[Stored, Iterator[torch.Tensor]] = {}
    for key in sorted(tables):
        if order := source.order(*key):
            entries, homes = order.moved
            parts = np.array([homes, 0], entries.dtype), entries
            contents[StoredOrder.of(*key, order)] = (
                torch.from_numpy(x.view(np.uint8)) for x in parts
            )
    for stored in file_format.stored_tables(model):
        contents[stored] = _rows(source, stored.module, tables[stored.module, stored.name])
    for path in sorted(module.path for module in model.modules):
        for name, tensor in sorted(source.step_state(path).items()):
            contents[StoredState(path, name, tensor.dtype, tensor.shape)] = tensor.parts()
    return contents


def _rows(source: WeightSource, module_path: str, table: Table) -> Iterator[torch.Tensor]:
    for start, stop in chunks(table, 0, table.num_embeddings):
        yield source.read(module_path, table, start, stop)


def _write_contents(file: BinaryIO, contents: dict[Stored, Iterator[torch.Tensor]]) -> bytes:
    checksums = bytearray()
    with progress_bar("Saving weights", sum(stored.size_bytes for stored in contents)) as advance:
        for parts in contents.values():
            data = (part.cpu().contiguous().numpy().data.cast("B") for part in parts)
            checksums += _write_blocks(file, data, advance)
    return bytes(checksums)


def _write_blocks(file: BinaryIO, data: Iterable[memoryview], advance: Advance) -> bytes:
    """Writes one table and returns its blocks' checksums. A block may span chunks."""
    checksums: list[int] = []
    room = 0
    for chunk in data:
        file.write(chunk)
        advance(len(chunk))
        while chunk:
            if not room:
                checksums.append(0)
                room = file_format.BLOCK_BYTES
            part, chunk = chunk[:room], chunk[room:]
            checksums[-1] = zlib.crc32(part, checksums[-1])
            room -= len(part)
    return b"".join(crc.to_bytes(file_format.CHECKSUM_BYTES, "little") for crc in checksums)
