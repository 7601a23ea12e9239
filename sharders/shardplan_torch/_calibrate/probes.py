"""Probes: random models, placements and traffic that together exercise every hardware figure.

Direct probes give the times of a call, an output, a bag, an id and an element, and how they grow
with the tables' size. Routed ones give `route_ns`, `send_ns`, `start_us` and `launch_us`. Remote
ones give `message_us`, `worker_us`, `message_gb_per_s` and the merge. The threaded one gives
`thread_gain`.
"""

import math
import random
from collections.abc import Iterator
from itertools import cycle
from typing import Any, NamedTuple

from shardplan import Plan, Request
from shardplan._cost import CostModel, GlobalShard, Split
from shardplan._planner import assemble
from shardplan._schema import DataType, ShardingType, Table, row_bytes

# A probe is looked up directly; or routed to local ranks, as sharded outputs are; or to a worker.
DIRECT, ROUTED, REMOTE = "direct", "routed", "remote"
CYCLE = (DIRECT, DIRECT, ROUTED, DIRECT, REMOTE, DIRECT, DIRECT, ROUTED)

_SMALLEST_BYTES = 128 << 10
_WIDTHS = (16, 16, 32, 64, 128, 128, 256)
# Each type is compiled anew on a first run. INT2 costs what INT4 does, and FP32 follows from FP16.
_TYPES = (DataType.INT8,) * 4 + (DataType.INT4, DataType.FP16)
_SHARDING_TYPES = (ShardingType.TABLE_WISE,) * 2 + (ShardingType.ROW_WISE, ShardingType.COLUMN_WISE)
_REQUESTS = {DIRECT: 3, ROUTED: 3, REMOTE: 6}
# Larger batches add time and no information.
_MOST_IDS = 100_000
_MOST_OUTPUT_ELEMENTS = 4_000_000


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
    for way in cycle(CYCLE):
        position = (position + (math.sqrt(5) - 1) / 2) % 1
        size = _SMALLEST_BYTES * (largest_bytes / _SMALLEST_BYTES) ** position
        pooled = rng.random() < 0.7
        tables = _tables(rng, size, pooled)
        # Two workers would be timed while they compete for this machine's cores.
        ranks = 1 if way == REMOTE else rng.choice([1, 2, 4])
        requests = [
            _request(tables, pooled, *_traffic(rng, tables, pooled, way), way, ranks)
            for _ in range(_REQUESTS[way])
        ]
        sharding_type = rng.choice(_SHARDING_TYPES)
        yield Probe({i: _split(t, i, sharding_type, ranks) for i, t in enumerate(tables)}, requests)


def threaded_probe(size: int, cores: int) -> Probe:
    """A probe with some milliseconds of work for each core."""
    rows = max(2, size // 16 // row_bytes(DataType.INT8, 64, "cpu"))
    return _whole(
        [Table(name=f"t{i}", num_embeddings=rows, embedding_dim=64) for i in range(16)],
        8,
        512 * cores,
    )


def cached_probe() -> Probe:
    return _whole([Table(name="t", num_embeddings=1000, embedding_dim=128)], 64, 1024)


def _whole(tables: list[Table], length: float, batch_size: int) -> Probe:
    splits = {i: _split(t, i, ShardingType.TABLE_WISE, 1) for i, t in enumerate(tables)}
    return Probe(splits, [_request(tables, True, length, batch_size, DIRECT, 1)])


def _tables(rng: random.Random, size: float, pooled: bool) -> list[Table]:
    """Tables of one to four shapes, since a pass that changes its loop often is slower."""
    count, widths = round(_spread(rng, 2, 128)), rng.choices(_WIDTHS, k=4)
    shapes = [(widths[n * pooled], rng.choice(_TYPES)) for n in range(rng.choice([1, 1, 2, 4]))]
    tables = []
    for index, (width, data_type) in enumerate(rng.choices(shapes, k=count)):
        rows = max(2, int(size / count / row_bytes(data_type, width, "cpu")))
        tables.append(
            Table(name=f"t{index}", num_embeddings=rows, embedding_dim=width, data_type=data_type)
        )
    return tables


def _traffic(rng: random.Random, tables: list[Table], pooled: bool, way: str) -> tuple[float, int]:
    """The ids in a bag, and the batch size. Small batches show the fixed costs, and only the
    largest show a worker's messages."""
    length = rng.choice([1, _spread(rng, 1, 8), _spread(rng, 8, 100)])
    ids = len(tables) * length
    elements = (1 if pooled else length) * sum(table.embedding_dim for table in tables)
    largest = max(1, min(2048, _MOST_IDS / ids, _MOST_OUTPUT_ELEMENTS / elements))
    powers = [rng.random(), math.sqrt(rng.random()), *[1] * (way == REMOTE)]
    return length, round(largest ** rng.choice(powers))


def _request(
    tables: list[Table], pooled: bool, length: float, batch_size: int, way: str, ranks: int
) -> Request:
    traffic = {"pooling_factors": length, "max_pooling_factors": length}
    module: dict[str, Any] = {
        "kind": "embedding_bag" if pooled else "embedding",
        "output": "sharded" if way == ROUTED else "gathered",
        "tables": [table.model_copy(update=traffic) for table in tables],
    }
    group = {"name": "cpu", "compute_device": "cpu", "world_size": ranks, "memory": 1 << 40}
    group |= {"cores": 1, "remote": way == REMOTE}
    topology = {"device_groups": [group]}
    return Request.parse(
        {"model": {"modules": [module]}, "topology": topology, "batch_size": batch_size}
    )


def _split(table: Table, index: int, sharding_type: ShardingType, ranks: int) -> Split:
    rows, columns, first, second = table.num_embeddings, table.embedding_dim, 0, ranks - 1
    if sharding_type is ShardingType.ROW_WISE:
        top = rows // 2
        shards = [(first, 0, top, 0, columns), (second, top, rows - top, 0, columns)]
    elif sharding_type is ShardingType.COLUMN_WISE:
        half = columns // 2
        shards = [(first, 0, rows, 0, half), (second, 0, rows, half, half)]
    else:
        shards = [(index % ranks, 0, rows, 0, columns)]
    if ranks == 1 and sharding_type is ShardingType.ROW_WISE:
        return _split(table, index, ShardingType.TABLE_WISE, ranks)  # they would share one stack
    return Split(sharding_type, tuple(GlobalShard(*shard) for shard in shards))


def _spread(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
