"""What an export notes of each sharded module, so that it can be rebuilt and checked."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from pydantic import BaseModel

from shardplan._schema import Module, Table
from shardplan_torch._weights.source import pieces

if TYPE_CHECKING:
    from shardplan_torch._modules.collections import ShardedCollection

FORMAT_VERSION = 1


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    handle: int
    plan_id: str
    spec: Module
    table_order: list[str]
    need_indices: bool
    zero_bad_ids: bool
    on_cuda: bool
    forms: str
    spreads: list[str]  # empty where the outputs are gathered
    checksums: dict[str, int]


def record_of(module: "ShardedCollection") -> Record:
    lookup, traced = module.lookup, module.traced
    devices = [lookup.device, *(rank.device for rank in lookup.ranks.values())]
    # Tracing makes every tensor in its thread a fake one, and these must be read.
    with ThreadPoolExecutor(1) as untraced:
        sums = untraced.submit(checksums, module).result()
    return Record(
        handle=traced.number,
        plan_id=module.plan_id,
        spec=module.spec,
        table_order=list(dict.fromkeys(output.table.name for output in lookup.outputs.all)),
        need_indices=traced.need_indices,
        zero_bad_ids=lookup.reader.zero_bad_ids,
        on_cuda=any(device.type == "cuda" for device in devices),
        forms=traced.forms,
        spreads=spreads_of(module),
        checksums=sums,
    )


def spreads_of(module: "ShardedCollection") -> list[str]:
    return [repr(tuple(parts.spread)) for parts in module.traced.parts]


def checksums(module: "ShardedCollection") -> dict[str, int]:
    """The CRC-32 of the quantized rows of each table that is wholly in this process."""
    lookup = module.lookup
    remote = {
        stored.table.name
        for kernel in lookup.kernels
        if lookup.ranks[kernel.place].remote
        for block in kernel.blocks
        for stored in block.shards
    }
    return {t.name: _checksum(module, t) for t in module.spec.tables if t.name not in remote}


def _checksum(module: "ShardedCollection", table: Table) -> int:
    crc = 0
    for start, stop in pieces(table, 0, table.num_embeddings):
        crc = zlib.crc32(module.read_rows(table.name, start, stop).numpy().data, crc)
    return crc
