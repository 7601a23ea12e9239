"""Placements whose pictures can be worked out by hand, and ways to read a picture."""

import contextlib
import io
from functools import cache

from shardplan import Request, Topology, evaluate, show
from shardplan._cost import CostModel, GlobalShard, Split
from shardplan._planner import assemble
from shardplan._schema import ShardingType
from tests.support import CONFIGS

HOSTILE = [
    "<script>document.title='owned'</script>",
    "</script><img src=x onerror=alert(1)>",
    "[bold red]markup[/] :smile: [/oops]",
    "\x1b[2J\x1b]0;title\x07\x9b31m",
    "line\nbreak\r\u202eright",
    "用户特征表" * 12,
    "__proto__",
]
GPU = {"name": "gpu", "compute_device": "cuda", "world_size": 4, "local_world_size": 2}
CPU = {"name": "cpu", "compute_device": "cpu", "memory": "1GiB", "remote": True}


def drawn(subject, **options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        show(subject, **options)
    return output.getvalue()


def words(text):
    """The text with its wrapping and alignment taken out."""
    return " ".join(text.split())


def line_of(text, *parts):
    (line,) = (line for line in text.splitlines() if all(part in line for part in parts))
    return line


def table(name, rows=1000, dim=28, **fields):
    """At 28 INT8 columns a row is 32 bytes on every device."""
    return {"name": name, "num_embeddings": rows, "embedding_dim": dim, **fields}


def request(tables, groups=({**GPU, "memory": "64MiB"}, CPU), path="sparse", **fields):
    module = {"path": path, "kind": "embedding_bag", "tables": tables}
    topology = {"device_groups": list(groups)}
    return Request.parse({"model": {"modules": [module]}, "topology": topology, **fields})


def placed(request, placements):
    """`placements` maps a name to its type and each shard's `(group, rank, rows or columns)`."""
    groups = {}
    for _, spec in request.model.tables():
        sharding_type, *shards = placements[spec.name]
        start = 0
        for group, rank, *size in shards:
            offsets, sizes = [0, 0], [spec.num_embeddings, spec.embedding_dim]
            if size:
                dim = int(sharding_type == "column_wise")
                offsets[dim], sizes[dim] = start, size[0]
                start += size[0]
            shard = {"table": spec.name, "rank": rank, "offsets": offsets, "sizes": sizes}
            groups.setdefault((sharding_type, group), []).append(shard)
    return evaluate(
        request,
        [{"sharding_type": k, "device_group": g, "shards": s} for (k, g), s in groups.items()],
    )


TABLES = [
    table("users", 1 << 20),
    table("items", 1 << 22, pooling_factors=50, access_cdf=[[1 << 18, 0.9]]),
    table("wide", 1 << 16, 120),
    table("tiny", 4),
]
PLACEMENTS = {
    "users": ("table_wise", ("gpu", 1)),
    "items": ("row_wise", ("gpu", 0, 1 << 18), ("gpu", 2, 3 << 18), ("cpu", 0, 3 << 20)),
    "wide": ("column_wise", ("gpu", 0, 28), ("gpu", 3, 92)),
    "tiny": ("data_parallel", *(("gpu", rank) for rank in range(4))),
}


@cache
def mixed():
    """Every sharding type, over two hosts of GPUs and a remote one."""
    return placed(request(TABLES), PLACEMENTS)


@cache
def lopsided():
    """Two ranks on the same cores. The second's lookups are nearly all of the latency."""
    tables = [table("hot", pooling_factors=5000), table("cold", pooling_factors=500)]
    return placed(
        request(tables, [{**CPU, "world_size": 2, "remote": False}]),
        {"hot": ("table_wise", ("cpu", 1)), "cold": ("table_wise", ("cpu", 0))},
    )


@cache
def hostile():
    group = "<b>\x1b[31m[red]图形处理器图形处理器"
    groups = [{**GPU, "name": group, "memory": "64MiB"}]
    tables = [table(name) for name in HOSTILE]
    shards = "row_wise", (group, 0, 500), (group, 1, 500)
    rules = {name: {"sharding_types": ["row_wise"]} for name in HOSTILE}
    made = request(tables, groups, path="<i>\x1b[5m", constraints=rules)
    return placed(made, dict.fromkeys(HOSTILE, shards))


@cache
def colossal(shift=0):
    """2,002 tables, dealt out over 64 GPUs in 8 hosts and 16 remote CPU hosts."""
    gpus = {**GPU, "world_size": 64, "local_world_size": 8, "memory": "1TiB"}
    cpus = {**CPU, "world_size": 16, "local_world_size": 1, "memory": "1TiB"}
    roomy = Request.load(
        CONFIGS / "models/nvidia_colossal.yaml", CONFIGS / "topologies/one_gpu.yaml"
    )
    made = Request(model=roomy.model, topology=Topology(device_groups=[gpus, cpus]))
    splits = {
        index: Split(
            ShardingType.TABLE_WISE,
            (GlobalShard((index + shift) % 80, 0, spec.num_embeddings, 0, spec.embedding_dim),),
        )
        for index, (_, spec) in enumerate(made.model.tables())
    }
    # `evaluate` would spend seconds on a bound, which no picture here needs.
    return assemble(CostModel(made), splits, 0.0)
