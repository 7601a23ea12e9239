"""How a plan's shards lie in each rank's buffer, and which kernel call reads them.

The layout follows from the plan alone, so a launcher and its workers each work it out.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import starmap
from typing import NamedTuple

import torch

from shardplan import BatchError, Plan, Topology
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
INT32_MAX = 2**31 - 1


@dataclass(frozen=True, eq=False)
class StoredShard:
    """A shard in its rank's buffer. It is `RankLayout.shards[index]`."""

    index: int
    table: Table
    shard: Shard
    first_row: int  # in its stack
    byte_offset: int
    row_bytes: int

    @property
    def rows(self) -> int:
        return self.shard.sizes[0]

    @property
    def contents(self) -> tuple[object, ...]:
        """A key that is equal for shards that hold the same bytes of a checkpoint."""
        shard, table = self.shard, self.table
        return shard.module, table.name, table.data_type, shard.offsets, shard.sizes


@dataclass(frozen=True, eq=False)
class Stack:
    """What FBGEMM takes for one table: shards of one type and width, one below the other.

    It is one shard, or a table's row shards on one rank. On a cuda rank a sequence stack holds
    many tables, because FBGEMM spends over a microsecond on each table of a sequence call.
    """

    data_type: DataType
    columns: int
    by_rows: bool  # its shards hold only some rows of their tables
    shards: tuple[StoredShard, ...]

    @property
    def rows(self) -> int:
        return self.shards[-1].first_row + self.shards[-1].rows


@dataclass(frozen=True, eq=False)
class KernelLayout:
    """One kernel call. It is `RankLayout.kernels[index]`. Stacks cut by rows come last."""

    index: int
    place: RankId
    module: Module
    copies: tuple[RankId, ...]  # the ranks that share the batch, for data-parallel tables
    stacks: tuple[Stack, ...]
    averages: bool  # the kernel divides by the bag's length; otherwise that is left to the merge
    dtype: torch.dtype
    in_process: bool  # all shards of its tables are on the launcher's cpu groups

    @cached_property
    def slots(self) -> tuple[Stack, ...]:
        """The stack behind each of the call's features: a job has bags for each in turn."""
        if not self.module.pooled:
            return self.stacks
        return tuple(stack for stack in self.stacks for _ in stack.shards[0].table.feature_names)

    @cached_property
    def columns(self) -> int:
        """The width of the call's answer."""
        if not self.module.pooled:
            return self.stacks[0].columns
        return sum(stack.columns for stack in self.slots)

    def answer_shape(self, id_count: int, offset_count: int) -> tuple[int, int]:
        rows = (offset_count - 1) // len(self.slots) if self.module.pooled else id_count
        if max(rows * self.columns, id_count) > INT32_MAX:
            # FBGEMM counts both in 32 bits: on a CPU it would write outside its output.
            raise BatchError(
                f"this batch gives module {self.module.path!r} {id_count:,} ids and an answer of "
                f"{rows:,} x {self.columns} on {self.place}, which holds table "
                f"{self.slots[0].shards[0].table.name!r}. One call there takes fewer than 2^31 ids "
                "and elements: split the batch"
            )
        return rows, self.columns


@dataclass(eq=False)
class RankLayout:
    """One rank's buffer, for all modules. `size_bytes` is the plan's `weight_bytes`."""

    place: RankId
    compute_device: str
    on_disk: bool = False  # it has no buffer, and its shards stay in the checkpoint's file
    size_bytes: int = 0
    shards: list[StoredShard] = field(default_factory=list)
    kernels: list[KernelLayout] = field(default_factory=list)

    @cached_property
    def fingerprint(self) -> int:
        """A hash that is equal for ranks that give the same answer to every job, whatever else
        their plans say."""
        calls = [
            (k.module.kind, k.module.is_weighted, k.averages, str(k.dtype), len(k.slots))
            for k in self.kernels
        ]
        slots = [[x.contents for x in stack.shards] for k in self.kernels for stack in k.slots]
        described = self.place, self.compute_device, calls, slots
        return int(hashlib.sha256(json.dumps(described).encode()).hexdigest()[:15], 16)


_TableShard = tuple[Table, Shard]


class _KernelKey(NamedTuple):
    """What the shards of one kernel call have in common."""

    place: RankId
    width: int
    copies: tuple[RankId, ...]
    in_process: bool
    int2_on_cuda: bool  # see `_ranks/fbgemm.py`


def lay_out(plan: Plan) -> dict[RankId, RankLayout]:
    """The layout of every rank of the topology, empty ones included."""
    ranks = {
        place: RankLayout(place, group.compute_device, group.on_disk)
        for group in plan.request.topology.device_groups
        for place in (RankId(group.name, rank) for rank in range(group.world_size))
    }
    placements = plan.placements()
    for module in plan.request.model.modules:
        calls = _shards_by_call(module, plan.request.topology, placements)
        averages, dtype = _arithmetic(module, [shard for call in calls.values() for shard in call])
        for (place, _, copies, in_process, _), shards in calls.items():
            rank = ranks[place]
            mixed = rank.compute_device == "cuda" and not module.pooled
            stacks = tuple(_store(rank, stacked) for stacked in _stacked(shards, mixed))
            index = len(rank.kernels)
            rank.kernels.append(
                KernelLayout(index, place, module, copies, stacks, averages, dtype, in_process)
            )
    return ranks


def remote_ranks(plan: Plan) -> list[RankId]:
    """The ranks that hold shards and need a worker."""
    group = plan.request.topology.group
    used = (RankId(rank.device_group, rank.rank) for rank in plan.ranks if rank.weight_bytes)
    return [place for place in used if group(place.device_group).remote]


def _shards_by_call(
    module: Module, topology: Topology, placements: Mapping[tuple[str, str], TablePlacement]
) -> dict[_KernelKey, list[_TableShard]]:
    """A module's shards that are not empty, by the kernel call that reads them."""
    calls = defaultdict(list)
    for table in module.tables:
        placement = placements[module.path, table.name]
        places = tuple(RankId(group, shard.rank) for group, shard in placement.shards)
        copied = placement.sharding_type == ShardingType.DATA_PARALLEL and len(places) > 1
        held = [(topology.group(name), s) for name, s in placement.shards if 0 not in s.sizes]
        in_process = all(group.compute_device == "cpu" and not group.remote for group, _ in held)
        for group, shard in held:
            shared = kernel_call(module.pooled, shard.sizes[1], places if copied else ())
            int2 = group.compute_device == "cuda" and table.data_type == DataType.INT2
            place = RankId(group.name, shard.rank)
            calls[_KernelKey(place, *shared, in_process, int2)].append((table, shard))
    return calls


def _by_rows(table: Table, shard: Shard) -> bool:
    return shard.sizes[0] < table.num_embeddings


def _arithmetic(module: Module, shards: list[_TableShard]) -> tuple[bool, torch.dtype]:
    """Whether the kernels average, and the type that they answer in.

    A mean of partial sums is not a sum of partial means, and one call has one pooling mode.
    A kernel with rows of one column is not shown the ids out of range, so it cannot count them.
    Sums that the merge still adds or divides stay FP32, so that the output is rounded once.
    """
    poolings = {table.pooling for table in module.tables}
    uncounted = "MEAN" in poolings and any(shard.sizes[1] == 1 for _, shard in shards)
    if module.pooled and (len(poolings) > 1 or uncounted or any(starmap(_by_rows, shards))):
        return False, torch.float32
    return module.pooled and poolings == {"MEAN"}, OUTPUT_DTYPES[module.output_dtype]


def _stacked(shards: list[_TableShard], mixed: bool) -> list[list[_TableShard]]:
    """One call's shards, grouped into stacks. Those that are cut by rows come last."""
    stacks: list[list[_TableShard]] = []
    growing: dict[object, tuple[list[_TableShard], int]] = {}
    for table, shard in shards:
        key = (table.data_type, _by_rows(table, shard)) if mixed else (table.name, shard.offsets[1])
        stack, rows = growing.get(key, ([], 0))
        if not stack or rows + shard.sizes[0] > INT32_MAX:
            stack, rows = [], 0
            stacks.append(stack)
        stack.append((table, shard))
        growing[key] = stack, rows + shard.sizes[0]
    return sorted(stacks, key=lambda stack: _by_rows(*stack[0]))


def _store(rank: RankLayout, shards: list[_TableShard]) -> Stack:
    """Adds one stack to the end of a rank's buffer."""
    table, shard = shards[0]
    data_type, columns, by_rows = table.data_type, shard.sizes[1], _by_rows(table, shard)
    stride = row_bytes(data_type, columns, rank.compute_device)
    first, start, row = len(rank.shards), rank.size_bytes, 0
    for index, (table, shard) in enumerate(shards, first):
        rank.shards.append(StoredShard(index, table, shard, row, start + row * stride, stride))
        row += shard.sizes[0]
        rank.size_bytes += shard_bytes(data_type, *shard.sizes, rank.compute_device)
    return Stack(data_type, columns, by_rows, tuple(rank.shards[first:]))
