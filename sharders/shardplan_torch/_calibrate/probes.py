"""Probes: random models, placements and traffic that together exercise every hardware figure."""

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardplan import Plan, Request
from shardplan._cost import CostModel, GlobalShard, Split
from shardplan._planner import assemble
from shardplan._schema import DataType, ShardingType, Table, column_step, row_bytes

_SMALLEST_BYTES = 128 << 10
_WIDTHS = (16, 32, 64, 64, 128, 128, 256)
_TYPES = (DataType.INT8,) * 4 + (DataType.INT4, DataType.INT2, DataType.FP16, DataType.FP32)
_SHARDING_TYPES = (ShardingType.TABLE_WISE, ShardingType.ROW_WISE, ShardingType.COLUMN_WISE)
_REQUESTS_PER_PROBE = 3
# Larger batches add time and no information.
_MOST_IDS = 40_000
_MOST_OUTPUT_ELEMENTS = 2_000_000


class Probe(NamedTuple):
    """One placement, and requests that differ only in their traffic."""

    splits: dict[int, Split]
    requests: list[Request]

    def plan(self) -> Plan:
        return assemble(CostModel(self.requests[0]), self.splits, 0.0)


def probes(largest_bytes: int, seed: int) -> Iterator[Probe]:
    """Endless probes. Sizes step by the golden ratio, so any run of them is evenly spread."""
    rng = random.Random(seed)
    position = 0.0
    while True:
        position = (position + (math.sqrt(5) - 1) / 2) % 1
        ranks = rng.choice([1, 2])
        size = _SMALLEST_BYTES * (largest_bytes / _SMALLEST_BYTES) ** position
        pooled = rng.random() < 0.7
        tables = _tables(rng, size, pooled)
        requests = [_request(rng, tables, pooled, ranks) for _ in range(_REQUESTS_PER_PROBE)]
        sharding_type = rng.choice(_SHARDING_TYPES) if ranks > 1 else ShardingType.TABLE_WISE
        yield Probe({i: _split(t, i, sharding_type, ranks) for i, t in enumerate(tables)}, requests)


def _tables(rng: random.Random, size: float, pooled: bool) -> list[Table]:
    count = round(_spread(rng, 2, 48))
    width, data_type = rng.choice(_WIDTHS), rng.choice(_TYPES)
    width = max(width, 2 * column_step(data_type))
    rows = max(2, int(size / count / row_bytes(data_type, width, "cpu")))
    return [
        Table(name=f"t{i}", num_embeddings=rows, embedding_dim=width, data_type=data_type)
        for i in range(count)
    ]


def _request(rng: random.Random, tables: list[Table], pooled: bool, ranks: int) -> Request:
    length = rng.choice([1, _spread(rng, 1, 8), _spread(rng, 8, 100)])
    ids = len(tables) * length
    elements = (len(tables) if pooled else ids) * tables[0].embedding_dim
    largest = max(1, min(2048, _MOST_IDS / ids, _MOST_OUTPUT_ELEMENTS / elements))
    traffic = {"pooling_factors": length, "max_pooling_factors": length}
    module: dict[str, Any] = {
        "kind": "embedding_bag" if pooled else "embedding",
        "tables": [table.model_copy(update=traffic) for table in tables],
    }
    group = {"name": "cpu", "compute_device": "cpu", "world_size": ranks, "memory": 1 << 40}
    return Request.parse(
        {
            "model": {"modules": [module]},
            "topology": {"device_groups": [group]},
            # Most are large, as most that are served are. The small ones show the fixed costs.
            "batch_size": round(largest ** math.sqrt(rng.random())),
        }
    )


def _split(table: Table, index: int, sharding_type: ShardingType, ranks: int) -> Split:
    rows, columns = table.num_embeddings, table.embedding_dim
    if sharding_type is ShardingType.ROW_WISE:
        top = rows // 2
        shards = [GlobalShard(0, 0, top, 0, columns), GlobalShard(1, top, rows - top, 0, columns)]
    elif sharding_type is ShardingType.COLUMN_WISE:
        half = columns // 2
        shards = [GlobalShard(0, 0, rows, 0, half), GlobalShard(1, 0, rows, half, half)]
    else:
        shards = [GlobalShard(index % ranks, 0, rows, 0, columns)]
    return Split(sharding_type, tuple(shards))


def _spread(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
