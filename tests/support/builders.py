"""Small models, placements and batches for the runtime's tests."""

import hashlib
import random
from itertools import accumulate
from typing import NamedTuple

import torch

from shardplan import Request, evaluate
from shardplan_torch import describe, shard

# isort: split
# TorchRec comes after shardplan_torch, which makes sure that FBGEMM loads its fast kernels.
import torchrec
from torchrec.quant import embedding_modules as quant

TOPOLOGY = {
    "device_groups": [
        {"name": "host", "compute_device": "cpu", "world_size": 4, "memory": "4GiB"},
        {"name": "far", "compute_device": "cpu", "world_size": 2, "memory": "4GiB"},
    ]
}
# Its outputs are on the GPU, so it needs emulate=True.
MIXED_TOPOLOGY = {
    "device_groups": [
        {"name": "gpu", "compute_device": "cuda", "world_size": 2, "memory": "4GiB"},
        *TOPOLOGY["device_groups"],
    ]
}
DATA_TYPES = ["INT8", "INT4", "INT2", "FP16", "FP32"]


class Table(NamedTuple):
    """A table, with defaults that most tests can leave alone."""

    name: str
    rows: int = 100
    dim: int = 16
    data_type: str = "INT8"
    features: tuple = ()
    pooling: str = "SUM"

    def config(self, pooled, data_type=None):
        fields = {
            "name": self.name,
            "num_embeddings": self.rows,
            "embedding_dim": self.dim,
            "feature_names": list(self.features or [self.name]),
            "data_type": torchrec.DataType[data_type or self.data_type],
        }
        if pooled:
            return torchrec.EmbeddingBagConfig(**fields, pooling=torchrec.PoolingType[self.pooling])
        return torchrec.EmbeddingConfig(**fields)


def float_collection(tables, pooled=True, *, weighted=False, need_indices=False, seed=0):
    configs = [table.config(pooled, "FP32") for table in tables]
    if pooled:
        module = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    else:
        module = torchrec.EmbeddingCollection(configs, need_indices=need_indices)
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        weight.data.uniform_(-1, 1, generator=generator)
    return module


def collection(tables, pooled=True, *, weighted=False, need_indices=False, seed=0, **options):
    """A quantized collection, with the weights of `float_collection` for the same seed.

    `options` are TorchRec's, such as `output_dtype`.
    """
    rows = {}
    types = {table.name: torchrec.DataType[table.data_type] for table in tables}
    quant.quantize_state_dict(float_collection(tables, pooled, seed=seed), rows, types)
    configs = [table.config(pooled) for table in tables]
    options |= {"device": torch.device("cpu"), "table_name_to_quantized_weights": rows}
    if pooled:
        return quant.EmbeddingBagCollection(configs, is_weighted=weighted, **options)
    return quant.EmbeddingCollection(configs, need_indices=need_indices, **options)


def make_batch(bags, weights=None, dtype=torch.int64):
    """`bags` gives each key's list of bags, as in `{"a": [[1, 2], []]}`."""
    every = [bag for samples in bags.values() for bag in samples]
    return torchrec.KeyedJaggedTensor(
        keys=list(bags),
        values=torch.tensor([id_ for bag in every for id_ in bag], dtype=dtype),
        lengths=torch.tensor([len(bag) for bag in every], dtype=torch.int32),
        weights=None if weights is None else torch.tensor(weights),
    )


def random_batch(
    tables, size, seed=0, *, longest=4, extra_keys=(), shuffle=False, dtype=torch.int64
):
    """Bags of 0 to `longest` valid ids, with weights."""
    rng = random.Random(seed)
    limits = dict.fromkeys(extra_keys, 10**6)
    for table in tables:
        for feature in table.features or [table.name]:
            limits[feature] = min(table.rows, limits.get(feature, table.rows))
    keys = rng.sample(list(limits), len(limits)) if shuffle else list(limits)
    bags = {
        key: [rng.choices(range(limits[key]), k=rng.randint(0, longest)) for _ in range(size)]
        for key in keys
    }
    weights = [rng.uniform(-2, 2) for samples in bags.values() for bag in samples for _ in bag]
    return make_batch(bags, weights, dtype)


def table_wise(place):
    """A place is `(device group, rank)`, or a rank of the group "host"."""
    return "table_wise", [place], None


def row_wise(*places, sizes=None):
    return "row_wise", places, sizes


def column_wise(*places, sizes=None):
    return "column_wise", places, sizes


def data_parallel(*places):
    return "data_parallel", places, None


def groups_of(spec, placements):
    """A plan's groups from `{table name or "path:name": placement}`. Cuts are even by default."""
    groups = {}
    for module, table in spec.tables():
        sharding_type, places, sizes = (
            placements.get(f"{module.path}:{table.name}") or placements[table.name]
        )
        shape = [table.num_embeddings, table.embedding_dim]
        axis = {"row_wise": 0, "column_wise": 1}.get(sharding_type)
        if sizes is None:
            whole, count = shape[axis or 0], len(places)
            sizes = [whole * (i + 1) // count - whole * i // count for i in range(count)]
        for place, size, start in zip(places, sizes, accumulate([0, *sizes]), strict=False):
            group, rank = ("host", place) if isinstance(place, int) else place
            entry = {"module": module.path, "table": table.name, "rank": rank}
            entry["offsets"] = [start * (axis == 0), start * (axis == 1)]
            entry["sizes"] = [size if axis == i else shape[i] for i in (0, 1)]
            groups.setdefault((sharding_type, group), []).append(entry)
    return [
        {"sharding_type": sharding_type, "device_group": group, "shards": shards}
        for (sharding_type, group), shards in groups.items()
    ]


def priced(request, groups):
    """`evaluate` without its search for a lower bound, which would be most of these tests' time."""
    return evaluate(request, groups, bound=False)


def plan_for(model, placements, topology=TOPOLOGY, **describe_options):
    spec = describe(model, **describe_options)
    request = Request(model=spec, topology=topology, batch_size=8)
    return priced(request, groups_of(spec, placements))


def sharded(source, placements, **options):
    """`source` under a plan with these placements. `options` go to `shard`."""
    return shard(source, plan_for(source, placements), **options)


def digest_of(folder):
    return hashlib.sha256(weights_file(folder).read_bytes()).hexdigest()


def weights_file(folder):
    """The one that was written last."""
    return max(folder.glob("weights/*.safetensors"), key=lambda path: path.stat().st_mtime_ns)


def random_tables(rng, pooled):
    """Mixed types and poolings, with shared features and several features on a table."""
    dim = rng.choice([16, 32, 48])
    poolings = rng.choice([["SUM"], ["MEAN"], ["SUM", "MEAN"]])
    features = [f"f{i}" for i in range(8)]
    return [
        Table(
            f"t{i}",
            rows=rng.choice([1, 3, 50, 200]),
            dim=rng.choice([16, 32, 48, 64]) if pooled else dim,
            data_type=rng.choice(DATA_TYPES),
            features=tuple(rng.sample(features, rng.choice([1, 1, 2, 3]))),
            pooling=rng.choice(poolings),
        )
        for i in range(rng.randint(1, 7))
    ]


def random_placements(rng, tables, topology=TOPOLOGY):
    """Any type, uneven cuts, any order of ranks, and several shards on one rank."""
    groups = [[(g["name"], r) for r in range(g["world_size"])] for g in topology["device_groups"]]
    sharding_types = rng.sample(
        [table_wise, row_wise, column_wise, data_parallel], rng.randint(1, 4)
    )

    def cut(units, step):
        edges = sorted(rng.sample(range(1, units), min(units - 1, rng.randint(0, 4))))
        return [
            (stop - start) * step for start, stop in zip([0, *edges], [*edges, units], strict=True)
        ]

    def place(table):
        sharding_type, group = rng.choice(sharding_types), rng.choice(groups)
        if sharding_type is table_wise:
            return table_wise(rng.choice(group))
        if sharding_type is data_parallel:
            return data_parallel(*rng.sample(group, rng.randint(1, len(group))))
        if sharding_type is column_wise:
            step = {"INT8": 4, "INT4": 8, "INT2": 16, "FP16": 2, "FP32": 1}[table.data_type]
            sizes = cut(table.dim // step, step)
            return column_wise(*rng.choices(group, k=len(sizes)), sizes=sizes)
        sizes = cut(table.rows, 1)
        anywhere = [place for group in groups for place in group]
        return row_wise(*rng.choices(anywhere, k=len(sizes)), sizes=sizes)

    return {table.name: place(table) for table in tables}
