"""One request that uses every field, as data and as YAML, and ways to change it."""

import copy
import hashlib
import json

import pytest

from shardplan import InvalidRequestError, Request, evaluate

YAML = """\
model:
  modules:
    - path: sparse
      kind: embedding_bag
      is_weighted: false
      tables:
        - name: cat_0
          num_embeddings: 40000000
          embedding_dim: 128
          data_type: INT8
          pooling: SUM
          pooling_factors: 3
        - {name: cat_1, num_embeddings: 1000, embedding_dim: 64}
topology:
  device_groups:
    - name: gpu
      compute_device: cuda
      world_size: 2
      memory: 16GiB
      hardware: a100
    - {name: host, compute_device: cpu, memory: 256GiB}
batch_size: 256
constraints:
  "cat_*": {sharding_types: [table_wise, row_wise]}
  cat_0: {device_group: host}
"""


def table(name, **fields):
    return {"name": name, "num_embeddings": 1000, "embedding_dim": 16} | fields


def group(name, compute_device="cpu", **fields):
    return {"name": name, "compute_device": compute_device, "memory": "16GiB"} | fields


def request(tables=None, groups=None, **fields):
    """Plain data. `tables` is a list, or a dict of them by module path."""
    tables = tables or [table("a"), table("b")]
    by_path = tables if isinstance(tables, dict) else {"sparse": tables}
    modules = [{"path": p, "kind": "embedding_bag", "tables": t} for p, t in by_path.items()]
    groups = groups or [group("gpu", "cuda", world_size=4), group("host", world_size=2)]
    return {"model": {"modules": modules}, "topology": {"device_groups": groups}} | fields


def full_request():
    first = table(
        "a",
        data_type="INT4",
        feature_names=["x", "y"],
        pooling="MEAN",
        pooling_factors=[1, 2.5],
        max_pooling_factors=8,
        access_cdf=[[10, 0.5]],
    )
    figures = {"preset": "t4", "launch_us": 1e-5, "host_link": {"gb_per_s": 8}}
    gpu = group("gpu", "cuda", world_size=2, reserve=["512B", 0], devices=[3, 1], hardware=figures)
    pool = group("pool", remote=True, local_world_size=1, preferred_sharding_types=["row_wise"])
    constraint = {"device_group": ["gpu"], "sharding_types": ["table_wise"], "ranks": [0, 1]}
    data = request(
        [first, table("b")],
        [gpu, pool],
        batch_size=8,
        constraints={"a": constraint | {"colocate": "one", "preferred_sharding_types": []}},
        preferred_sharding_types=["table_wise"],
        target="shardplan",
        replan_tolerance=0.1,
    )
    data["model"]["modules"][0] |= {
        "is_weighted": False,
        "output_dtype": "FP16",
        "output": "gathered",
        "output_device": {"device_group": "gpu", "rank": 1},
    }
    data["previous"] = {"id": "earlier", "groups": whole_tables(Request.parse(data))}
    return data


def whole_tables(parsed):
    """Every table on rank 0 of the first group."""
    shards = [
        {
            "module": module.path,
            "table": one.name,
            "rank": 0,
            "offsets": [0, 0],
            "sizes": [one.num_embeddings, one.embedding_dim],
        }
        for module in parsed.model.modules
        for one in module.tables
    ]
    name = parsed.topology.device_groups[0].name
    return [{"sharding_type": "table_wise", "device_group": name, "shards": shards}]


def plan_of(data):
    parsed = Request.parse(data)
    return evaluate(parsed, whole_tables(parsed))


def resealed(stored):
    """With the id that the format prescribes."""
    content = {key: value for key, value in stored.items() if key != "id"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return stored | {"id": hashlib.sha256(text.encode()).hexdigest()}


def places(node, steps=()):
    """The steps to every value in `node`."""
    yield steps
    if isinstance(node, dict | list):
        for step, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from places(child, (*steps, step))


def replaced(node, steps, value):
    if not steps:
        return value
    changed = copy.copy(node)
    changed[steps[0]] = replaced(node[steps[0]], steps[1:], value)
    return changed


def refusal(build, *arguments, **fields):
    with pytest.raises(InvalidRequestError) as caught:
        build(*arguments, **fields)
    return caught.value
