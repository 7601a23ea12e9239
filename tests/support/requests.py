"""Requests, written out or drawn from a seed, and their checked answers."""

import random

import pytest
import yaml

from shardplan import NoPlanError, Request, make_plan
from tests.support import CONFIGS
from tests.support.checker import check_plan

TYPES = ["table_wise", "row_wise", "column_wise", "data_parallel"]
GB = 10**9


def table(name, rows=1000, dim=16, **more):
    return {"name": name, "num_embeddings": rows, "embedding_dim": dim, **more}


def sized(name, size, **more):
    """A table of `size` bytes on either kind of device: its rows are 128 bytes."""
    return table(name, int(size) // 128, 124, **more)


def group(name, world_size=1, memory="1GiB", **more):
    device = "cuda" if name.startswith("gpu") else "cpu"
    memory = f"{memory}B" if isinstance(memory, int) else memory
    return {
        "name": name,
        "compute_device": device,
        "world_size": world_size,
        "memory": memory,
        **more,
    }


def workers(name, world_size=1, memory="1GiB", **more):
    """CPU ranks that work in parallel, as workers do, and cost next to nothing to reach."""
    free = dict.fromkeys(["start_us", "message_us", "worker_us"], 0) | {"message_gb_per_s": 1e3}
    hardware = free | {"network_link": {"latency_us": 0, "gb_per_s": 1e3}}
    return group(name, world_size, memory, remote=True, hardware=hardware, **more)


def request(tables, groups, module=None, **more):
    modules = [{"path": "sparse", "kind": "embedding_bag", "tables": tables, **(module or {})}]
    return Request.parse(
        {"model": {"modules": modules}, "topology": {"device_groups": groups}, **more}
    )


def changed(base, **fields):
    return Request.parse({**base.model_dump(mode="json"), **fields})


def only(*types):
    return {"*": {"sharding_types": list(types)}}


def shard(name, rank, offsets, sizes, module="sparse"):
    return {"module": module, "table": name, "rank": rank, "offsets": offsets, "sizes": sizes}


def placed(sharding_type, device_group, *shards):
    return {"sharding_type": sharding_type, "device_group": device_group, "shards": list(shards)}


def where(plan, name):
    """A table's sharding type, and (group, rank, offsets, sizes) of its shards by offset."""
    (placement,) = (p for (_, table), p in plan.placements().items() if table == name)
    return placement.sharding_type, [(g, s.rank, s.offsets, s.sizes) for g, s in placement.shards]


def _random_modules(rng, tables, cut):
    """Bags for the tables before `cut`, and sequences for the others."""
    return [
        {
            "path": path,
            "kind": module_kind,
            "tables": part,
            "output_dtype": rng.choice(["FP32", "FP16"]),
        }
        | {"output": rng.choice(["gathered", "gathered", "sharded"])}
        for path, module_kind, part in (
            ("a", "embedding_bag", tables[:cut]),
            ("b", "embedding", tables[cut:]),
        )
        if part
    ]


def random_request(seed, most_tables=12, tightness=(0.9, 4.0)):
    """Any mix of modules, types, groups, constraints, hot rows and memory, from tight to roomy."""
    rng = random.Random(seed)
    names = rng.sample(["gpu", "gpu2", "host", "pool"], rng.randint(1, 3))
    sizes = {name: rng.choice([1, 2, 3, 5, 8]) for name in names}
    tables = [_random_table(rng, f"t{index}") for index in range(rng.randint(1, most_tables))]
    cut = rng.randint(0, len(tables))
    modules = _random_modules(rng, tables, cut)
    bits = {"INT2": 2, "INT4": 4, "INT8": 8, "FP16": 16, "FP32": 32}
    total = sum(
        t["num_embeddings"] * (t["embedding_dim"] * bits[t["data_type"]] // 8 + 12) for t in tables
    )
    batch_size = rng.choice([1, 8, 64])
    buffers = sum(
        batch_size * 2 * (t["pooling_factors"] + 1) * (4 * t["embedding_dim"] + 8) for t in tables
    )
    each = total * rng.uniform(*tightness) / sum(sizes.values())
    groups = [
        group(
            name,
            size,
            [f"{int(each * rng.choice([0.5, 1, 1, 2]) + 3 * buffers)}B" for _ in range(size)],
        )
        | {"local_world_size": rng.choice([None, 1, 2]) if size > 1 else None}
        | {"remote": name == "pool" and len(names) > 1}
        for name, size in sizes.items()
    ]
    constraints = {t["name"]: _random_constraint(rng, sizes) for t in tables if rng.random() < 0.3}
    return Request.parse(
        {
            "model": {"modules": modules},
            "topology": {"device_groups": groups},
            "batch_size": batch_size,
            "constraints": constraints,
        }
    )


def _random_table(rng, name):
    rows = int(10 ** rng.uniform(0, 8))
    spec = table(name, rows, rng.choice([16, 32, 48, 128]), pooling=rng.choice(["SUM", "MEAN"]))
    spec["data_type"] = rng.choice(["INT8", "INT8", "INT4", "INT2", "FP16", "FP32"])
    spec["pooling_factors"] = rng.choice([0, 1, 1, 5, 40, 400])
    spec["feature_names"] = [f"{name}_{index}" for index in range(rng.randint(1, 2))]
    if rows > 100 and rng.random() < 0.3:
        points = sorted(rng.sample(range(1, min(rows, 10**6)), 3))
        shares = sorted(rng.choice([rng.random(), 1.0]) for _ in points)
        spec["access_cdf"] = list(zip(points, shares, strict=True))
    return spec


def _random_constraint(rng, sizes):
    name = rng.choice(list(sizes))
    fields = {
        "device_group": name,
        "sharding_types": rng.sample(TYPES, rng.randint(1, 2)),
        "ranks": rng.sample(range(sizes[name]), rng.randint(1, sizes[name])),
        "colocate": rng.choice(["x", "y"]),
    }
    return {field: fields[field] for field in rng.sample(list(fields), rng.randint(1, 2))}


def small_request(seed, tables=(1, 3), ranks=(2, 3)):
    """Few enough tables, ranks and cuts for brute force, with memory that often binds."""
    rng = random.Random(seed)
    count = rng.randint(*ranks)
    first = rng.choice([count, rng.randint(1, count)])
    names = rng.sample(["gpu", "host", rng.choice(["gpu2", "pool"])], 2)
    sizes = {name: size for name, size in zip(names, (first, count - first), strict=True) if size}
    # With so few rows every cut is tried, and a shard's rounding matters.
    tiny = rng.random() < 0.4
    specs = [_small_table(rng, f"t{index}", tiny) for index in range(rng.randint(*tables))]
    cut = rng.choice([0, len(specs), len(specs), rng.randint(0, len(specs))])
    modules = _random_modules(rng, specs, cut)
    groups = [
        group(name, size, "1TiB", local_world_size=rng.choice([None, None, 1]))
        # Cheap calls make cuts pay on batches this small.
        | {
            "hardware": {
                "launch_us": rng.choice([0.1, 1, 10]),
                "id_ns": rng.choice([1, 20, 500]),
                "start_us": rng.choice([0, 0.5, 20]),
                "copy_us": 0.1,
                "route_ns": 0.5,
            }
        }
        for name, size in sizes.items()
    ]
    data = {
        "model": {"modules": modules},
        "topology": {"device_groups": groups},
        "batch_size": rng.choice([1, 2, 3] if tiny else [1, 16, 255]),
    }
    _tighten(rng, data)
    constraints = {t["name"]: _random_constraint(rng, sizes) for t in specs if rng.random() < 0.35}
    return Request.parse({**data, "constraints": constraints})


def _small_table(rng, name, tiny):
    data_type = rng.choice(["INT8", "INT8", "INT4", "FP16"])
    step = {"INT8": 4, "INT4": 8, "FP16": 2}[data_type]
    rows = rng.randint(1, 4) if tiny else int(10 ** rng.uniform(3, 7))
    spec = table(name, rows, step * rng.randint(1, 3), data_type=data_type)
    spec["pooling_factors"] = rng.choice([0, 1, 10, 100, 1000])
    if rows > 2 and rng.random() < 0.4:
        spec["access_cdf"] = [[max(rows // rng.choice([2, 4]), 1), rng.choice([0.1, 0.9, 1.0])]]
    return spec


def _tighten(rng, data):
    """Give each rank what it holds under any plan, and a random part of what the tables need."""
    groups = data["topology"]["device_groups"]
    spare = {"device_groups": [*groups, group("spare", 1, "1TiB")]}
    parked = {"*": {"device_group": "spare", "sharding_types": ["table_wise"]}}
    *ranks, held = make_plan(Request.parse(data | {"topology": spare, "constraints": parked})).ranks
    each = (held.weight_bytes + held.buffer_bytes) * rng.choice([1.05, 1.3, 2, 3, 9]) / len(ranks)
    for spec in groups:
        own = [rank.buffer_bytes for rank in ranks if rank.device_group == spec["name"]]
        spec["memory"] = [f"{size + int(each * rng.uniform(0.6, 1.6))}B" for size in own]


def busy_request(seed, tightness=None):
    """Too many tables and ranks for the exact step, with loads that make cuts pay. It fits."""
    rng = random.Random(seed)
    specs = [
        table(f"t{index}", int(10 ** rng.uniform(2, 7.5)), rng.choice([16, 32, 64, 128]))
        | {"pooling_factors": round(10 ** rng.uniform(0, 2.7), 1)}
        for index in range(rng.randint(9, 14))
    ]
    for spec in rng.sample(specs, 3):
        spec["access_cdf"] = [[spec["num_embeddings"] // 50, rng.choice([0.5, 0.9, 1.0])]]
    cut = rng.choice([len(specs), len(specs) - 2])
    total = sum(t["num_embeddings"] * (t["embedding_dim"] + 16) for t in specs)
    buffers = sum(64 * t["pooling_factors"] * (4 * t["embedding_dim"] + 8) for t in specs[cut:])
    gpus = rng.choice([6, 8])
    each = int((tightness or rng.choice([0.3, 0.7, 3])) * total / gpus + 4 * buffers) + 2**22
    groups = [
        group("gpu", gpus, each, local_world_size=rng.choice([None, None, gpus // 2])),
        group("host", rng.choice([2, 3]), max(2 * total, each)),
    ]
    modules = [{"path": "a", "kind": "embedding_bag", "tables": specs[:cut]}]
    modules += [{"path": "b", "kind": "embedding", "tables": specs[cut:]}] * (cut < len(specs))
    modules[0]["output"] = rng.choice(["gathered", "gathered", "sharded"])
    return Request.parse(
        {"model": {"modules": modules}, "topology": {"device_groups": groups}, "batch_size": 64}
    )


def public(name, groups, **more):
    """A model of configs/models."""
    text = (CONFIGS / "models" / f"{name}.yaml").read_text()
    model = yaml.load(text, yaml.CSafeLoader)
    return Request.parse({**model, "topology": {"device_groups": groups}, **more})


def planned(tables, groups, module=None, **more):
    """The plan of such a request, once the checker has passed it."""
    plan = make_plan(request(tables, groups, module, **more))
    check_plan(plan)
    return plan


def refused(asked):
    """The refusal, once each of its remedies has been applied and planned."""
    with pytest.raises(NoPlanError) as caught:
        make_plan(asked)
    check_refusal(asked, caught.value)
    return caught.value


def check_refusal(asked, error):
    assert error.tables
    assert set(error.tables) <= {spec.name for _, spec in asked.model.tables()}
    assert set(error.constraints) <= set(asked.constraints)
    assert error.remedies
    for remedy in error.remedies:
        assert remedy.description in str(error)
        check_plan(make_plan(remedy.apply(asked)))


def offers(error):
    return [remedy.description for remedy in error.remedies]


def whole(name="t", rank=0, sizes=(1000, 16), **more):
    """This and the next two are shards of `table("t")`."""
    return shard(name, rank, [0, 0], sizes) | more


def rows(start, stop, rank=0):
    return shard("t", rank, [start, 0], [stop - start, 16])


def columns(start, stop, rank=0):
    return shard("t", rank, [0, start], [1000, stop - start])
