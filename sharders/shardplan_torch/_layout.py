"""How a plan's shards lie in each rank's buffer, and which kernel call reads them.

The layout follows from the plan alone, so a launcher and its workers agree on it unasked.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from shardplan import Plan
from shardplan._schema import (
    DataType,
    Module,
    OutputType,
    RankId,
    Shard,
    ShardingType,
    Table,
    TablePlacement,
    kernel_call,
    row_bytes,
    shard_bytes,
)

OUTPUT_DTYPES = {
    OutputType.FP32: torch.float32,
    OutputType.FP16: torch.float16,
    OutputType.BF16: torch.bfloat16,
}
# CUDA kernels take 32-bit ids, so tables are stacked no higher than this.
INT32_ROWS = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Stored:
    """A shard in its rank's buffer. It is `RankLayout.shards[index]`."""

    index: int
    table: Table
    shard: Shard
    first_row: int  # in its block
    byte_offset: int
    row_bytes: int


@dataclass(frozen=True, eq=False)
class Block:
    """What FBGEMM takes for one table: shards of one type and width, one below the other.

    A pooled block is one shard, or a table's row shards on one rank. A sequence block stacks
    many tables, because FBGEMM spends over a microsecond on each table of a sequence call.
    """

    data_type: DataType
    columns: int
    by_rows: bool  # its shards hold only some rows of their tables
    shards: tuple[Stored, ...]

    @property
    def rows(self) -> int:
        return self.shards[-1].first_row + self.shards[-1].shard.sizes[0]


@dataclass(frozen=True, eq=False)
class KernelLayout:
    """One FBGEMM call. It is `RankLayout.kernels[index]`. Blocks cut by rows come last."""

    index: int
    place: RankId
    module: Module
    copies: tuple[RankId, ...]  # the ranks that share the batch, for data-parallel tables
    blocks: tuple[Block, ...]
    averages: bool  # the kernel divides by the bag's length; otherwise that is left to the merge
    dtype: torch.dtype

    @cached_property
    def slots(self) -> tuple[Block, ...]:
        """The block behind each of the call's features: a job has bags for each in turn."""
        if not self.module.pooled:
            return self.blocks
        return tuple(block for block in self.blocks for _ in block.shards[0].table.feature_names)

    @cached_property
    def columns(self) -> int:
        """The width of the call's answer."""
        if not self.module.pooled:
            return self.blocks[0].columns
        return sum(block.columns for block in self.slots)

    def answer_shape(self, id_count: int, offset_count: int) -> tuple[int, int]:
        rows = (offset_count - 1) // len(self.slots) if self.module.pooled else id_count
        return rows, self.columns


class _Held(NamedTuple):
    table: Table
    shard: Shard
    copies: tuple[RankId, ...]

    @property
    def by_rows(self) -> bool:
        return self.shard.sizes[0] < self.table.num_embeddings


class RankLayout:
    """One rank's buffer, for all modules. `size_bytes` is the plan's `weight_bytes`."""

    def __init__(self, place: RankId, compute_device: str) -> None:
        self.place = place
        self.compute_device = compute_device
        self.size_bytes = 0
        self.shards: list[Stored] = []
        self.kernels: list[KernelLayout] = []

    def _add_module(
        self, module: Module, held: list[_Held], averages: bool, dtype: torch.dtype
    ) -> None:
        calls: dict[tuple[int, tuple[RankId, ...]], list[_Held]] = {}
        for item in held:
            call = kernel_call(module.pooled, item.shard.sizes[1], item.copies)
            calls.setdefault(call, []).append(item)
        for (_, copies), items in calls.items():
            stacks = sorted(_stacks(items, module.pooled), key=lambda stack: stack[0].by_rows)
            blocks: list[Block] = []
            for stack in stacks:
                blocks.append(self._add_block(stack, blocks[-1] if blocks else None))
            index = len(self.kernels)
            self.kernels.append(
                KernelLayout(index, self.place, module, copies, tuple(blocks), averages, dtype)
            )

    def _add_block(self, stack: list[_Held], previous: Block | None) -> Block:
        data_type, columns = stack[0].table.data_type, stack[0].shard.sizes[1]
        stride = row_bytes(data_type, columns, self.compute_device)
        first, start, row = len(self.shards), self.size_bytes, 0
        if previous and (previous.data_type, previous.columns) == (data_type, columns):
            # With no gap, blocks that are alike can also be read as one table.
            start = previous.shards[0].byte_offset + previous.rows * stride
        for table, shard, _ in stack:
            index = len(self.shards)
            self.shards.append(Stored(index, table, shard, row, start + row * stride, stride))
            row += shard.sizes[0]
            self.size_bytes += shard_bytes(data_type, *shard.sizes, self.compute_device)
        return Block(data_type, columns, stack[0].by_rows, tuple(self.shards[first:]))


def lay_out(plan: Plan) -> dict[RankId, RankLayout]:
    """The layout of every rank of the topology, empty ones included."""
    ranks = {
        RankId(group.name, rank): RankLayout(RankId(group.name, rank), group.compute_device)
        for group in plan.request.topology.device_groups
        for rank in range(group.world_size)
    }
    placements = plan.placements()
    for module in plan.request.model.modules:
        held: dict[RankId, list[_Held]] = {}
        for table in module.tables:
            for place, item in _held(table, placements[module.path, table.name]):
                held.setdefault(place, []).append(item)
        averages, dtype = _arithmetic(module, [item for items in held.values() for item in items])
        for place, items in held.items():
            ranks[place]._add_module(module, items, averages, dtype)
    return ranks


def _held(table: Table, placement: TablePlacement) -> Iterator[tuple[RankId, _Held]]:
    places = tuple(RankId(group, shard.rank) for group, shard in placement.shards)
    copied = placement.sharding_type == ShardingType.DATA_PARALLEL and len(places) > 1
    for place, (_, shard) in zip(places, placement.shards, strict=True):
        if 0 not in shard.sizes:
            yield place, _Held(table, shard, places if copied else ())


def _arithmetic(module: Module, held: list[_Held]) -> tuple[bool, torch.dtype]:
    """Whether the kernels average, and the type that they answer in.

    A mean of partial sums is not a sum of partial means, and one call has one pooling mode.
    A kernel with rows of one column is not shown the ids out of range, so it cannot count them.
    Sums that the merge still adds or divides stay FP32, so that the output is rounded once.
    """
    poolings = {table.pooling for table in module.tables}
    uncounted = "MEAN" in poolings and any(item.shard.sizes[1] == 1 for item in held)
    if module.pooled and (len(poolings) > 1 or uncounted or any(item.by_rows for item in held)):
        return False, torch.float32
    return module.pooled and poolings == {"MEAN"}, OUTPUT_DTYPES[module.output_dtype]


def _stacks(held: Iterable[_Held], pooled: bool) -> list[list[_Held]]:
    stacks: list[list[_Held]] = []
    growing: dict[object, tuple[list[_Held], int]] = {}
    for item in held:
        table, shard, _ = item
        key = (table.name, shard.offsets[1]) if pooled else (table.data_type, item.by_rows)
        stack, rows = growing.get(key, ([], 0))
        if not stack or (not pooled and rows + shard.sizes[0] > INT32_ROWS):
            stack, rows = [], 0
            stacks.append(stack)
        stack.append(item)
        growing[key] = stack, rows + shard.sizes[0]
    return stacks
