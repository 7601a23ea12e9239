"""The public models, and the topologies that the planner is measured on."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from shardplan import Request
from shardplan._cost import CostModel
from shardplan._schema import shard_bytes

MODELS = Path(__file__).parent.parent / "configs" / "models"
BATCH_SIZE = 512
#: name: (GPUs, the part of the model's bytes that they hold together, CPU ranks)
TOPOLOGIES = {
    "8 roomy": (8, 4.0, 0),
    "8 full": (8, 1 / 0.92, 0),
    "8 + 2": (8, 0.5, 2),
    "64 + 16": (64, 0.5, 16),
    "64 + 16 flat": (64, 0.5, 16),
}


def models() -> dict[str, dict[str, Any]]:
    """Each model's `model` part, fewest tables first."""
    found = {
        path.stem: yaml.load(path.read_text(), yaml.CSafeLoader)["model"]
        for path in sorted(MODELS.glob("*.yaml"))
    }
    return dict(sorted(found.items(), key=lambda item: table_count(item[1])))


def table_count(model: dict[str, Any]) -> int:
    return sum(len(module["tables"]) for module in model["modules"])


class Needs(NamedTuple):
    """The bytes that a model takes on GPUs."""

    #: All weights, as CUDA pads them, and the buffers of all tables.
    tables: int
    #: The buffers of one more shard, of any table.
    one_shard: int
    #: What the output device holds under any plan.
    output_rank: int


def needs(data: dict[str, Any]) -> Needs:
    """`data` is a request with no topology."""
    gpu = {"name": "gpu", "compute_device": "cuda", "memory": "1GiB"}
    cost = CostModel(Request.parse({**data, "topology": {"device_groups": [gpu]}}))
    weights = sum(
        shard_bytes(table.data_type, table.num_embeddings, table.embedding_dim, "cuda")
        for _, table in cost.tables
    )
    buffers = cost.buffer_bytes(np.arange(len(cost.tables)), cost.dim, cost.batch_size)
    return Needs(weights + int(buffers.sum()), int(buffers.max()), int(cost.fixed_bytes[0]))


def scenario(model: dict[str, Any], topology: str) -> Request:
    """Memory is in proportion to the model: its weights as CUDA pads them, and its buffers.

    The output device has what it holds under any plan on top of that. A host has eight GPUs
    and two CPU ranks; in a flat topology, all ranks share one host.
    """
    gpus, part, cpus = TOPOLOGIES[topology]
    flat = topology.endswith("flat")
    gpu = {"name": "gpu", "compute_device": "cuda", "world_size": gpus}
    gpu["local_world_size"] = None if flat else 8
    data = {"model": model, "batch_size": BATCH_SIZE}
    need = needs(data)
    each = int(need.tables * part / gpus) + need.one_shard
    groups = [{**gpu, "memory": [each + need.output_rank, *[each] * (gpus - 1)]}]
    if cpus:
        memory = 4 * need.tables // cpus + need.one_shard
        host = {"name": "cpu", "compute_device": "cpu", "world_size": cpus}
        groups.append({**host, "local_world_size": None if flat else 2, "memory": memory})
    return Request.parse({**data, "topology": {"device_groups": groups}})
