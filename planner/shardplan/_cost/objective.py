"""A table's placement as the planner works on it, and what a set of them adds up to."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from shardplan._cost.arrays import Floats, Ints
from shardplan._cost.cost_model import Call, CostModel, Prices, ShardArrays
from shardplan._schema import ShardingType


class GlobalShard(NamedTuple):
    """A shard as the planner works on it. Its rank is global: it counts through all groups."""

    rank: int
    row: int
    rows: int
    column: int
    columns: int


class Split(NamedTuple):
    kind: ShardingType
    shards: tuple[GlobalShard, ...]


class Totals(NamedTuple):
    """Per rank, but for the gather and `shard_bytes`, which follows the pieces."""

    time_us: Floats
    weight_bytes: Ints
    buffer_bytes: Ints
    gather_us: float
    shard_bytes: Ints

    @property
    def latency_us(self) -> float:
        return float(self.time_us.max()) + self.gather_us


def price_splits(
    cost: CostModel, splits: Iterable[tuple[int, Split]]
) -> tuple[Ints, Prices, list[Call]]:
    """The rank, the prices and the kernel call of every piece of each `(table, split)`."""
    flat: list[tuple[int, ...]] = []
    copied = []
    for table, (kind, pieces) in splits:
        copies = len(pieces) if kind is ShardingType.DATA_PARALLEL else 1
        if copies > 1:
            copied.append((len(flat), tuple(piece.rank for piece in pieces)))
        flat += [(table, p.rank, p.row, p.rows, p.columns, copies) for p in pieces]
    tables, rank, row, rows, columns, counts = np.array(flat, dtype=np.int64).reshape(-1, 6).T
    calls = cost.calls(tables, columns)
    for start, ranks in copied:
        calls[start : start + len(ranks)] = [(*calls[start][:2], ranks)] * len(ranks)
    blocks = ShardArrays(tables, rank, row, rows, columns, counts, rows < cost.rows[tables])
    return rank, cost.price(blocks), calls


def add_up(cost: CostModel, splits: Mapping[int, Split]) -> Totals:
    ranks, prices, calls = price_splits(cost, splits.items())
    count = cost.ranks.count
    time_us = np.bincount(ranks, prices.time_us, count).astype(np.float64)
    made = dict.fromkeys(zip(ranks.tolist(), calls, strict=True))
    for rank, _ in made:
        time_us[rank] += cost.launch_us[cost.ranks.site[rank]]
    for rank, module in dict.fromkeys((rank, call[0]) for rank, call in made):
        time_us[rank] += cost.trip_us[module, cost.ranks.site[rank]]
    weight_bytes, buffer_bytes = np.zeros(count, dtype=np.int64), cost.home_bytes.copy()
    np.add.at(weight_bytes, ranks, prices.weight_bytes)
    np.add.at(buffer_bytes, ranks, prices.buffer_bytes)
    gather_us = float(prices.gather_us.sum())
    return Totals(time_us, weight_bytes, buffer_bytes, gather_us, prices.weight_bytes)
