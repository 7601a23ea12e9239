"""Writes a checkpoint in chunks, and puts it in place in one step."""

import os
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from shardplan import RankDownError, WeightsError
from shardplan._documents.write import replacing
from shardplan._schema import Model, Table
from shardplan_torch._weights import file_format
from shardplan_torch._weights.source import Advance, WeightSource, chunks, progress_bar


def write_checkpoint(folder: str | os.PathLike[str], model: Model, source: WeightSource) -> None:
    """Writes these tables, each read once from its first row to its last."""
    target = file_format.file_in(folder)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            _write(file, model, source)
    except RankDownError:
        raise
    except OSError as error:
        raise WeightsError(f"cannot write the checkpoint {target}: {error.strerror}") from None


def _write(file: BinaryIO, model: Model, source: WeightSource) -> None:
    tables = {(module.path, table.name): table for module, table in model.tables()}
    stored = file_format.stored_tables(model)
    extents = file_format.lay_out(stored)
    # The header and checksums come first but are known last. Their size is known now.
    placeholder = file_format.encode_header(extents, file_format.digest_of(stored, b""))
    file.seek(len(placeholder) + extents[0].start)
    checksums = bytearray()
    with progress_bar("Saving weights", sum(table.size_bytes for table in stored)) as advance:
        for table in stored:
            data = _table_bytes(source, table.module, tables[table.module, table.name])
            checksums += _write_blocks(file, data, advance)
    file.seek(0)
    file.write(file_format.encode_header(extents, file_format.digest_of(stored, bytes(checksums))))
    file.write(checksums)


def _table_bytes(source: WeightSource, module_path: str, table: Table) -> Iterator[memoryview]:
    for start, stop in chunks(table, 0, table.num_embeddings):
        yield source.read(module_path, table, start, stop).cpu().contiguous().numpy().data.cast("B")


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
