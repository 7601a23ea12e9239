"""Whole models before and after `shard`: `python -m benchmarks.models [PART...]`, on one thread.

Contenders take turns, each call has another batch and follows a pass through some dense layers, and
a figure is the median call. `benchmarks/runtime.py` has TorchRec's collections by themselves.

Plain. A model of 33 embeddings of 100,000 x 16, as DeepFM has, whose answers are joined for three
small dense layers. "Lookups" is the same without those layers. Bags have 1 to 5 ids.

Variable. 16 features of a user and 10 of each of 300 candidates, in INT8 tables of 100,000 x 64.
The user's are given once, with `inverse_indices`, or repeated for each candidate.

Ordered. 26 INT8 tables of 500,000 x 64 in memory, saved with and without hot rows first, on hashed
Zipf ids.

Whole. TorchRec's DLRM with 26 INT8 tables of 20,000 x 64 and layers of 512 and 256, on stock's
sharded modules and on ours.

Threads. A server follows a folder, and has a worker. One thread calls it for 20 s, while nothing is
published. "Ours" is the processor time of every other Python thread, over that of the process.
"""

import argparse
import itertools
import logging
import os
import tempfile
import threading
import time
import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from benchmarks.parts import parse_with_parts
from benchmarks.runtime import anew, batches_of, build, on_stock, plan_of, served_us, verdict
from shardplan_torch import load_exported, save_compiled, save_weights, shard
from shardplan_torch._bench.dense_work import dense_work
from tests.support.builders import Table, collection, plan_for, random_batch, table_wise
from tests.support.cluster import WORKER_ENVIRONMENT, Cluster, farm, topology

# isort: split
import torchrec
from torchrec.models.dlrm import DLRM

FIELDS, ROWS = 33, 100_000


class Fields(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.tables = nn.ModuleList(kind(ROWS, 16) for _ in range(FIELDS))
        layers = nn.Linear(16 * FIELDS, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
        self.top = nn.Sequential(*layers, nn.Linear(128, 1))

    def forward(self, batch, with_top=True):
        rows = [table(*given) for table, given in zip(self.tables, batch, strict=True)]
        return self.top(torch.cat(rows, 1)) if with_top else rows


def ids_of(size):
    return (torch.randint(ROWS, [size]),)


def bags_of(size):
    lengths = torch.randint(1, 6, [size])
    return torch.randint(ROWS, [int(lengths.sum())]), lengths.cumsum(0) - lengths


def plain(folder, seconds):
    print("| Model of 33 | Batch | Float torch, µs | INT8 ÷ that | Lookups alone | Target |")
    print("|---|--:|--:|--:|--:|---|")
    for kind, draw, targets in [
        (nn.Embedding, ids_of, {1: 1.0, 200: 1.1}),
        (nn.EmbeddingBag, bags_of, {1: 0.8, 200: 0.8}),
    ]:
        floats = Fields(kind).eval()
        placements = {f"tables_{n}": table_wise(0) for n in range(FIELDS)}
        ours = shard(deepcopy(floats), plan_for(floats, placements, data_type="INT8"))
        alone = [lambda x, model=model: model(x, False) for model in (floats, ours)]
        for size, target in targets.items():
            batches = [[draw(size) for _ in range(FIELDS)] for _ in range(199)]
            torch.testing.assert_close(ours(batches[0]), floats(batches[0]), atol=0.02, rtol=0)
            theirs, own, *parts = served_us([floats, ours, *alone], batches, seconds, list)
            print(
                f"| `nn.{kind.__name__}` | {size} | {theirs:,.0f} | {own / theirs:.2f} "
                f"| {parts[1] / parts[0]:.2f} | {target}: {verdict(own / theirs <= target)} |"
            )


def variable(folder, seconds):
    source, users, samples = build("bags", 26, 64, ROWS), 16, 300
    model, keys = (
        shard(source, plan_of(source, "table_wise", 1))["sparse"],
        [f"f{n}" for n in range(26)],
    )
    inverse = torch.arange(samples).repeat(26, 1) * (torch.arange(26) >= users)[:, None]
    strides = [[1]] * users + [[samples]] * (26 - users)

    def both(longest):
        bags = [torch.randint(ROWS, [int(torch.randint(1, longest + 1, []))]) for _ in range(users)]
        items = list(torch.randint(ROWS, [(26 - users) * samples, 1]))
        repeated = [bag for bag in bags for _ in range(samples)]
        return [
            (torch.cat(x), torch.tensor([*map(len, x)])) for x in (bags + items, repeated + items)
        ]

    def batches(fields):
        (ids, lengths), (all_ids, all_lengths) = fields
        options = {"stride_per_key_per_rank": strides, "inverse_indices": (keys, inverse)}
        once = torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths, **options)
        return once, torchrec.KeyedJaggedTensor(keys, all_ids, lengths=all_lengths)

    print("| A user's bag has | Repeated, µs | Once ÷ that | At most 0.7 |\n|---|--:|--:|---|")
    for longest in (1, 5, 40):
        drawn = [both(longest) for _ in range(23)]
        assert torch.equal(*(model(batch).values() for batch in batches(drawn[0])))
        once, often = served_us(
            [lambda x: model(x[0]), lambda x: model(x[1])], drawn, seconds, batches
        )
        print(
            f"| 1 to {longest} ids | {often:,.0f} "
            f"| {once / often:.2f} | {verdict(once / often <= 0.7)} |"
        )


def ordered(folder, seconds):
    source, rng = build("bags", 26, 64, 500_000), np.random.default_rng(0)
    plan, keys = plan_of(source, "table_wise", 4), [f"f{n}" for n in range(26)]

    def draw(size):
        ids = (
            rng.zipf(1.1, 26 * size * 3).astype(np.uint64)
            * np.uint64(2654435761)
            % np.uint64(500_000)
        )
        lengths = torch.full([26 * size], 3)
        return torchrec.KeyedJaggedTensor(
            keys, torch.from_numpy(ids.astype(np.int64)), lengths=lengths
        )

    save_weights(source, folder / "plain")
    save_weights(source, folder / "ordered", samples=[draw(8192) for _ in range(8)])
    models = [
        shard(deepcopy(source), plan, weights=folder / x)["sparse"] for x in ("ordered", "plain")
    ]
    assert len(models[0].engine.rows.orders) == 26
    print("| Batch | Ordered ÷ not ordered | At most 1.1 |\n|--:|--:|---|")
    for size in (1, 64, 1024):
        with_order, without = served_us(models, [draw(size) for _ in range(41)], seconds)
        print(f"| {size:,} | {with_order / without:.2f} | {verdict(with_order / without <= 1.1)} |")


def whole(folder, seconds):
    bags = build("bags", 26, 64, 20_000)["sparse"]
    model = DLRM(bags, 13, [512, 256, 64], [512, 256, 1]).eval()
    batches = [(torch.randn(1, 13), batch) for batch in batches_of(26, 20_000, 1)]
    plan, path = plan_of(model, "table_wise", 4), "sparse_arch.embedding_bag_collection"
    stock, ours = deepcopy(model), shard(deepcopy(model), plan)
    stock.set_submodule(
        path, on_stock(bags, plan_of(nn.ModuleDict({"sparse": bags}), "table_wise", 4))
    )
    example, shapes = (
        (torch.randn(8, 13), anew(batches_of(26, 20_000, 8)[0])),
        torch.export.ShapesCollection(),
    )
    for tensor in (example[0], example[1].values(), example[1].lengths()):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    save_compiled(torch.export.export(ours, example, dynamic_shapes=shapes), folder / "model.pt2")
    save_weights(ours, folder / "weights")
    ways = {
        "Stock TorchRec": stock,
        "`shard`": ours,
        "`save_compiled` and `load_exported`": load_exported(
            folder / "model.pt2", plan, folder / "weights"
        ),
    }
    for way in list(ways.values())[1:]:
        torch.testing.assert_close(way(*batches[0]), model(*batches[0]))
    calls = [lambda given, way=way: way(*given) for way in ways.values()]
    times = served_us(calls, batches, seconds, lambda given: (given[0], anew(given[1])))
    print("| DLRM at batch 1 | µs | Stock ÷ that |\n|---|--:|--:|")
    for name, took in zip(ways, times, strict=True):
        print(f"| {name} | {took:,.0f} | {times[0] / took:.1f} |")
    print(f"\nAt least 4: {verdict(times[0] / min(times) >= 4)}.")


def threads(folder, seconds):
    tables = [Table(f"t{n}", ROWS, 64) for n in range(26)]
    placements = {x.name: table_wise(farm(0)[0] if n < 4 else 0) for n, x in enumerate(tables)}
    plan = plan_for(source := collection(tables), placements, topology(1))
    batches, process = (
        itertools.cycle([random_batch(tables, 8, n) for n in range(50)]),
        psutil.Process(),
    )

    def used():
        return {x.id: x.user_time + x.system_time for x in process.threads()}

    with Cluster(folder, lambda: source, plan) as cluster:
        model = cluster.connect([cluster.listen(0)])
        before, deadline = used(), time.monotonic() + 20
        while time.monotonic() < deadline:
            model(anew(next(batches)))
            dense_work()
        spent = {key: took - before.get(key, 0) for key, took in used().items()}
        names = {x.native_id: x.name for x in threading.enumerate()}
    total, by_name = sum(spent.values()), {}
    for key, took in spent.items():
        name = names.get(key, "gRPC's own")
        by_name[name] = by_name.get(name, 0) + took
    print("| Thread | Share |\n|---|--:|")
    for name, took in by_name.items():
        print(f"| {name} | {took / total:.1%} |")
    ours = sum(took for name, took in by_name.items() if name.startswith("shardplan")) / total
    print(f"\nOurs take {ours:.1%}. At most 2%: {verdict(ours <= 0.02)}.")


def main():
    parts = {part.__name__: part for part in (plain, variable, ordered, whole, threads)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3, help="for each figure")
    options = parse_with_parts(parser, parts)
    os.environ.update(WORKER_ENVIRONMENT)
    logging.getLogger("shardplan").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            parts[name](Path(folder), options.seconds)
        print(flush=True)


if __name__ == "__main__":
    main()
