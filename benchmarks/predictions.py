"""Predictions against the clock: `python -m benchmarks.predictions [--help]`, about 8 minutes.

**Accuracy.** The machine is calibrated as by `shardplan calibrate`, whose probes have tables of
one size and bag length, one thread and at most one worker. The cases share none of that. Half are
public models, cut in proportion to at most 512 MiB, under the planner's plans. Half are random
models with mixed sizes, widths, types and bag lengths, placed at random with uneven cuts of all
four sharding types. They run at batch 1 to 1,024, on 1 or 4 local ranks with 1 or 2 cores; or with
workers on loopback, whose network is priced as free: one worker alone, or one beside a local rank.

Further cases have hundreds of tables with long bags, or real managed collision or feature
processors in front of their lookups.

A case is measured as `shardplan bench` does it, on the wall clock, in several visits whose median
counts. Visits alternate with the probes, so that both see the same machine; nothing of them enters
the fit. "Between visits" is the same error for one visit against the others: the machine's noise.

**Plans.** The public models on four local ranks and two cores at batch 512, interleaved. Two of
TorchRec's plans are tuned with the batch size and pooling factors, one table-wise only and one with
all types, and the better counts. All run on shardplan's runtime, so only the plans differ.
"""

import argparse
import itertools
import math
import random
import warnings
from contextlib import ExitStack, nullcontext

import numpy as np
import torch
import torchrec
import yaml
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from benchmarks.runtime import median_us, verdict
from benchmarks.scenarios import MODELS
from benchmarks.stock_planner import ALL_TYPES, TABLE_WISE, quiet, stock_plan
from shardplan import Request, evaluate, make_plan
from shardplan._cost import CostModel, GlobalShard, Split
from shardplan._planner import assemble
from shardplan._schema import DataType, ShardingType, column_step, row_bytes, shard_bytes
from shardplan_torch import describe, from_torchrec, shard
from shardplan_torch._bench.bench import callers_for
from shardplan_torch._bench.served import Served, draw_calls, served
from shardplan_torch._calibrate import Calibration

LARGEST = 512 << 20
PUBLIC = ["mlperf_dlrm_dcnv2", "criteo_kaggle", "taobao_din", "hugectr_7table", "nvidia_tiny"]
BATCHES = [1, 8, 64, 256, 1024]
FREE = {"network_link": {"latency_us": 0, "gb_per_s": 1e6}}
#: name: (local ranks, their cores, workers)
LOCAL = {
    "1 rank": (1, 1, 0),
    "4 ranks": (4, 1, 0),
    "1 rank, 2 cores": (1, 2, 0),
    "4 ranks, 2 cores": (4, 2, 0),
}
REMOTE = {"a worker": (0, 0, 1), "a rank and a worker": (1, 1, 1)}
#: tables, rows, columns, ids in a bag, batch size
MANY_TABLES = [(177, 10_000, 64, 50, 512), (177, 2000, 16, 100, 512), (300, 40_000, 32, 20, 64)]
STEPS = ["mch", "mpzch", "processor"]
MEDIAN, WORST = 0.1, 1.5
SECONDS, IDS, NOISE = 0.1, 400_000, 1.05


def request_for(model, shape, batch_size, figures):
    ranks, cores, workers = shape
    group = {"compute_device": "cpu", "memory": "64GiB", "hardware": figures | FREE}
    groups = [group | {"name": "cpu", "world_size": ranks, "cores": cores}] if ranks else []
    groups += [group | {"name": "far", "world_size": workers, "remote": True}] if workers else []
    return Request(model=model, topology={"device_groups": groups}, batch_size=batch_size)


def random_model(rng, size):
    pooled, count = rng.random() < 0.75, rng.randint(4, 24)
    parts = [rng.lognormvariate(0, 1.5) for _ in range(count)]
    sequence_width = rng.choice([32, 64, 128])
    tables = []
    for index, part in enumerate(parts):
        data_type = DataType(rng.choice(["INT8", "INT8", "INT8", "INT4", "FP16"]))
        width = rng.choice([16, 32, 48, 64, 96, 128, 192]) if pooled else sequence_width
        rows = max(20, int(size * part / sum(parts) / row_bytes(data_type, width, "cpu")))
        table = {"name": f"t{index}", "num_embeddings": rows, "embedding_dim": width}
        table |= {"data_type": data_type, "pooling_factors": rng.choice([1, 1, 2, 5, 12, 40])}
        tables.append(table | ({"access_cdf": [[rows // 20, 0.8]]} if rng.random() < 0.2 else {}))
    return {"modules": [{"kind": "embedding_bag" if pooled else "embedding", "tables": tables}]}


def random_split(rng, table, ranks, one_group):
    chances = [6, 2, 2 * one_group, one_group * (table.num_embeddings < 5000)]
    sharding_type = rng.choices(list(ShardingType), chances if ranks > 1 else [1, 0, 0, 0])[0]
    rows, columns = table.num_embeddings, table.embedding_dim
    chosen = rng.sample(range(ranks), rng.randint(min(2, ranks), ranks))
    if sharding_type is ShardingType.ROW_WISE:
        edges = [0, *sorted(rng.sample(range(1, rows), len(chosen) - 1)), rows]
        spans = zip(chosen, itertools.pairwise(edges), strict=True)
        return Split(
            sharding_type, tuple(GlobalShard(r, a, b - a, 0, columns) for r, (a, b) in spans)
        )
    if sharding_type is ShardingType.COLUMN_WISE:
        step = column_step(table.data_type)
        cut = rng.randrange(step, columns, step)
        halves = (
            GlobalShard(chosen[0], 0, rows, 0, cut),
            GlobalShard(chosen[1], 0, rows, cut, columns - cut),
        )
        return Split(sharding_type, halves)
    chosen = chosen if sharding_type is ShardingType.DATA_PARALLEL else chosen[:1]
    return Split(sharding_type, tuple(GlobalShard(rank, 0, rows, 0, columns) for rank in chosen))


def scaled_down(name):
    """Tables of up to 10,000 rows keep their size."""
    model = yaml.safe_load((MODELS / f"{name}.yaml").read_text())["model"]
    tables = [table for module in model["modules"] for table in module["tables"]]
    size = sum(
        shard_bytes(DataType.INT8, t["num_embeddings"], t["embedding_dim"], "cpu") for t in tables
    )
    for table in tables:
        rows = table["num_embeddings"]
        table["num_embeddings"] = min(rows, max(10_000, rows * LARGEST // size))
    return model


class Case:
    """A model, a topology and a placement that the fit never sees, with what was measured."""

    def __init__(self, rng, name, shape, size):
        self.name, self.shape, self.size, self.visits = name, shape, size, []
        if name in PUBLIC:
            self.model = scaled_down(name)
            self.groups = make_plan(self.request({})).groups
            return
        self.model = random_model(
            rng, math.exp(rng.uniform(math.log(256 << 10), math.log(LARGEST)))
        )
        if self.model["modules"][0]["kind"] == "embedding":
            self.size = min(size, 256)
        cost = CostModel(self.request({}))
        splits = [
            random_split(rng, table, cost.ranks.count, not shape[2]) for _, table in cost.tables
        ]
        self.groups = assemble(cost, dict(enumerate(splits)), 0.0).groups

    def request(self, figures):
        return request_for(self.model, self.shape, self.size, figures)

    def plan(self, figures):
        return evaluate(self.request(figures), self.groups, bound=False)

    def served(self, plan):
        return served(plan)

    def visit(self, rng):
        plan = self.plan({})
        with self.served(plan) as model:
            calls = draw_calls(plan.request, IDS, rng)
            times = model.latencies_us(calls, SECONDS)
            together = model.calls_per_s(calls, SECONDS, callers_for(plan))
        self.visits.append((np.median(times), self.size * max(together, 1e6 / np.mean(times))))


class ManyTables(Case):
    """So many tables that none stays in the cache, with bags that read their rows many times."""

    def __init__(self, count, rows, width, length, size):
        self.name, self.shape, self.size, self.visits = f"{count} tables", (1, 1, 0), size, []
        table = {"num_embeddings": rows, "embedding_dim": width, "pooling_factors": length}
        tables = [table | {"name": f"t{index}"} for index in range(count)]
        self.model = {"modules": [{"kind": "embedding_bag", "tables": tables}]}
        self.groups = make_plan(self.request({})).groups


class WithSteps(Case):
    """A real TorchRec module with a step in front, which knows the ids 0, 1, 2 and so on."""

    ROWS, LENGTH = 200_000, 4

    def __init__(self, step, count, size):
        self.name, self.shape, self.size, self.visits = step, (1, 1, 0), size, []
        self.count = count
        self.model = describe(self.build(), data_type="INT8").model_dump(exclude_unset=True)
        for table in self.model["modules"][0]["tables"]:
            table |= {"pooling_factors": self.LENGTH, "max_pooling_factors": self.LENGTH}
        self.groups = make_plan(self.request({})).groups

    def served(self, plan):
        return nullcontext(Served(plan, shard(self.build(), plan, threads=1)))

    def build(self):
        names = [f"t{index}" for index in range(self.count)]
        configs = [
            torchrec.EmbeddingBagConfig(self.ROWS, 32, name, feature_names=[name]) for name in names
        ]
        bags = torchrec.EmbeddingBagCollection(configs, is_weighted=self.name == "processor")
        if self.name == "processor":
            positions = PositionWeightedModuleCollection(dict.fromkeys(names, 32))
            return FeatureProcessedEmbeddingBagCollection(bags, positions)
        maps = mc_modules.ManagedCollisionCollection({x: self.id_map() for x in names}, configs)
        return ManagedCollisionEmbeddingBagCollection(bags, maps).eval()

    def id_map(self):
        ids, cpu = torch.arange(self.ROWS), torch.device("cpu")
        if self.name == "mch":
            policy = mc_modules.LFU_EvictionPolicy()
            module = mc_modules.MCHManagedCollisionModule(self.ROWS, cpu, policy, 1)
            module._mch_sorted_raw_ids.copy_(ids)
            return module
        module = HashZchManagedCollisionModule(self.ROWS, cpu, total_num_buckets=4).eval()
        rows = module({"t": torchrec.JaggedTensor(ids, lengths=torch.ones_like(ids))})["t"]
        module._hash_zch_identities.data[rows.values(), 0] = ids
        return module


def report_accuracy(options):
    rng, draws = random.Random(options.seed), np.random.default_rng(options.seed)
    shapes = itertools.cycle([*LOCAL.values(), *REMOTE.values()])
    names = [*PUBLIC, *["random"] * len(PUBLIC)]
    cases = [Case(rng, name, next(shapes), size) for name in names for size in BATCHES]
    cases += [ManyTables(*case) for case in MANY_TABLES]
    cases += [WithSteps(step, *case) for step in STEPS for case in ((3, 1), (8, 32), (5, 512))]
    calibration = Calibration(2 * LARGEST)
    for number, case in enumerate(cases * options.visits):
        if number % 2 == 0 or not calibration.can_fit:
            calibration.step()
        case.visit(draws)
    figures, _ = calibration.fit()
    print(f"Calibrated: `{figures}`\n")
    plans = [case.plan(figures) for case in cases]
    predicted = np.array([(plan.latency_us, plan.samples_per_s) for plan in plans])
    visits = np.array([case.visits for case in cases])
    ratios = predicted / np.median(visits, axis=1)
    noise = visits[:, 0] / np.median(visits[:, 1:], axis=1)
    for case, plan, ratio in zip(cases, plans, ratios, strict=True) if options.each else ():
        print(
            case.name,
            case.shape,
            case.size,
            round(plan.latency_us),
            ratio.round(2),
            plan.limited_by,
        )
    remote = np.array([any(group.device_group == "far" for group in case.groups) for case in cases])
    stepped = np.array([case.name in STEPS for case in cases])
    print(f"| | Cases | Median error | Worst | Between visits | {MEDIAN:.0%} | {WORST} times |")
    print("|---|--:|--:|--:|--:|---|---|")
    for name, chosen, figure in [
        ("Whole call", remote | ~remote, 0),
        ("Of those, local", ~remote & ~stepped, 0),
        ("Of those, with steps", stepped, 0),
        ("Of those, with workers", remote, 0),
        ("`samples_per_s`", remote | ~remote, 1),
    ]:
        own = ratios[chosen, figure]
        median, worst = np.median(np.abs(own - 1)), max(own.max(), 1 / own.min())
        print(
            f"| {name} | {chosen.sum()} | {median:.0%} | {worst:.2f} "
            f"| {np.median(np.abs(noise[chosen, figure] - 1)):.0%} "
            f"| {verdict(median <= MEDIAN)} | {verdict(worst <= WORST)} |"
        )
    return figures


def report_plans(options, figures):
    print(f"\n| Model | Ours, µs | ÷ one rank | ÷ TorchRec's tuned plan | At most {NOISE} |")
    print("|---|--:|--:|--:|---|")
    for name in options.models:
        request = request_for(scaled_down(name), LOCAL["4 ranks, 2 cores"], 512, figures)
        stock = (stock_plan(request, setting).plan for setting in (TABLE_WISE, ALL_TYPES))
        plans = [
            make_plan(request),
            make_plan(
                request.model_copy(
                    update={"constraints": {"*": {"ranks": [0], "sharding_types": ["table_wise"]}}}
                )
            ),
            *(evaluate(request, from_torchrec(plan, request), bound=False) for plan in stock),
        ]
        with ExitStack() as stack:
            models = [stack.enter_context(served(plan)) for plan in plans]
            calls = draw_calls(request, 5 * IDS, np.random.default_rng(0))
            ours, one, *tuned = median_us(models, calls, 4)
        met = verdict(ours / min(one, *tuned) <= NOISE)
        print(
            f"| {name} | {ours:,.0f} | {ours / one:.2f} | {ours / min(tuned):.2f} | {met} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description="Predictions against the clock.")
    parser.add_argument("--visits", type=int, default=5, help="to each case; 0 skips the accuracy")
    parser.add_argument("--seed", type=int, default=0, help="of the cases")
    parser.add_argument("--models", nargs="*", default=PUBLIC, help="whose plans are compared")
    parser.add_argument("--each", action="store_true", help="print each case's ratios")
    options = parser.parse_args()
    quiet()
    warnings.filterwarnings("ignore", module="torchrec")
    figures = report_accuracy(options) if options.visits else {}
    if options.models:
        report_plans(options, figures)


if __name__ == "__main__":
    main()
