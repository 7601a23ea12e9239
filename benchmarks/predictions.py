"""Predicted times against the clock: `python -m benchmarks.predictions [--help]`.

**Rank times.** The machine is calibrated as by `shardplan calibrate`, whose probes have one or two
ranks and tables that are all alike. The held-out cases share none of that: two to four ranks, and
tables of mixed sizes, widths, types and bag lengths, some with hot rows, placed at random with
uneven cuts of all four sharding types. A third of the models fit in the cache, a third are up to 64
MiB, and a third 256 MiB to 1 GiB. A rank's time is its kernel calls on one core, on ids from the
runtime's own routing, while no other rank runs: the lower quartile of several visits, each the
median of seven new batches. Held-out visits alternate with the probes, so that both see the same
machine; nothing of them enters the fit. The correlation is Spearman's, over the ranks of all cases.

**Plans.** Public models, their tables cut in proportion to about 1 GiB in all, are planned for four
CPU ranks at batch 512 with the calibrated figures. TorchRec's default has the settings of
`shard_quant_model`. Two tuned plans are told the batch size and pooling factors, one table-wise
only and one with all types, and each column takes the better. All run on shardplan's runtime, so
only the plans differ. "With routing and merging" adds the call's time outside the kernels to the
slowest rank's: the latency of ranks that work in parallel, which the planner minimises. The whole
call is in one process, where the ranks take turns and their times add.

All times are the thread's CPU time, so that other processes' turns are not counted.
"""

import argparse
import itertools
import math
import random
import time

import numpy as np
import yaml

from benchmarks.runtime import verdict
from benchmarks.scenarios import MODELS
from benchmarks.stock_planner import ALL_TYPES, DEFAULT, TABLE_WISE, quiet, stock_plan
from shardplan import Request, evaluate, make_plan
from shardplan._cost import CostModel, GlobalShard, Split
from shardplan._planner import assemble
from shardplan._schema import DataType, ShardingType, column_step, row_bytes, shard_bytes
from shardplan_torch import from_torchrec
from shardplan_torch._calibrate import Calibration, undisturbed
from shardplan_torch._calibrate.harness import TimingHarness, made_up_weights, one_thread

ERROR_TARGET, CORRELATION_TARGET = 0.15, 0.9
LARGEST = 1 << 30
BANDS = {
    "in the cache": (256 << 10, 2 << 20),
    "in between": (4 << 20, 64 << 20),
    "far beyond": (256 << 20, LARGEST),
}
PUBLIC = ["mlperf_dlrm_dcnv2", "criteo_kaggle", "taobao_din", "hugectr_7table", "nvidia_tiny"]
RANKS, BATCH_SIZE = 4, 512


def request_for(model, ranks, batch_size, figures):
    group = {"name": "cpu", "compute_device": "cpu", "world_size": ranks, "memory": "64GiB"}
    topology = {"device_groups": [group | {"hardware": figures}]}
    return Request(model=model, topology=topology, batch_size=batch_size)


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


def random_split(rng, table, ranks):
    sharding_type = rng.choices(list(ShardingType), [6, 2, 2, table.num_embeddings < 5000])[0]
    rows, columns = table.num_embeddings, table.embedding_dim
    chosen = rng.sample(range(ranks), rng.randint(2, ranks))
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


class HeldOut:
    """A random model and placement that the fit never sees, with its measured rank times."""

    def __init__(self, rng, band, weights):
        self.band, self.ranks = band, rng.randint(2, 4)
        self.model = random_model(rng, math.exp(rng.uniform(*map(math.log, BANDS[band]))))
        pooled = self.model["modules"][0]["kind"] == "embedding_bag"
        self.batch_size = rng.choice([8, 64, 256, 512] if pooled else [8, 32, 128])
        self.request = request_for(self.model, self.ranks, self.batch_size, {})
        tables = [table for _, table in self.request.model.tables()]
        self.splits = {i: random_split(rng, table, self.ranks) for i, table in enumerate(tables)}
        self.harness = TimingHarness(self.plan({}), weights)
        self.visits = []

    def plan(self, figures):
        request = request_for(self.model, self.ranks, self.batch_size, figures)
        return assemble(CostModel(request), self.splits, 0.0)

    def visit(self):
        self.visits += self.harness.rank_us([self.request])

    def times(self, figures):
        """Each busy rank's predicted and measured time."""
        loads = self.plan(figures).ranks
        return [
            (loads[place.rank].latency_us, undisturbed([v[place] for v in self.visits]))
            for place in self.visits[0]
        ]


def report_accuracy(options, weights):
    rng = random.Random(options.seed)
    cases = [HeldOut(rng, band, weights) for _ in range(12) for band in BANDS]
    calibration, deadline = Calibration(LARGEST), time.monotonic() + options.seconds
    for case in itertools.cycle(cases):
        if time.monotonic() > deadline and case.visits:
            break
        calibration.step()
        calibration.step()
        case.visit()
    figures, _ = calibration.fit()
    print(f"Calibrated: `{figures}`\n")
    print(
        "| Tables | Ranks | Median error | 90th percentile | Median predicted ÷ measured | ", end=""
    )
    print("Rank correlation | Verdict |\n|---|--:|--:|--:|--:|--:|---|")
    for band in (*BANDS, "all"):
        pairs = [pair for c in cases if band in (c.band, "all") for pair in c.times(figures)]
        predicted, measured = np.array(pairs).T
        median, tail = np.quantile(np.abs(predicted / measured - 1), [0.5, 0.9])
        correlation = np.corrcoef(predicted.argsort().argsort(), measured.argsort().argsort())[0, 1]
        met = median <= ERROR_TARGET and correlation >= CORRELATION_TARGET
        row = (
            f"{median:.1%} | {tail:.0%} | {np.median(predicted / measured):.2f} | {correlation:.3f}"
        )
        print(f"| {band} | {len(pairs)} | {row} | {verdict(met)} |", flush=True)
    print(f"\nTargets: an error of {ERROR_TARGET:.0%}, a correlation of {CORRELATION_TARGET}.\n")
    return figures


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


def measure_plans(request, weights, visits):
    """The three times of our plan, of TorchRec's default, and of its best tuned one."""
    stock = [stock_plan(request, setting).plan for setting in (DEFAULT, TABLE_WISE, ALL_TYPES)]
    plans = [make_plan(request), *(evaluate(request, from_torchrec(p, request)) for p in stock)]
    harnesses = [TimingHarness(plan, weights) for plan in plans]
    times = [
        [[*harness.rank_us([request])[0].values(), *harness.call(request)] for harness in harnesses]
        for _ in range(visits)
    ]
    found = []
    for its_visits in zip(*times, strict=True):
        *ranks, whole, outside = undisturbed(its_visits)
        found.append((max(ranks), max(ranks) + outside, whole))
    ours, default, *tuned = found
    return np.array([ours, default, np.min(tuned, axis=0)])


def report_plans(options, weights, figures):
    headings = ("Slowest rank", "With routing and merging", "Whole call")
    print("| Model |" + "".join(f" {h}, µs | Default ÷ ours | Tuned ÷ ours |" for h in headings))
    print("|---|" + "--:|" * 3 * len(headings))
    ratios = []
    for name in options.models:
        request = request_for(scaled_down(name), RANKS, BATCH_SIZE, figures)
        times = measure_plans(request, weights, options.visits)
        ratios.append(times[1:] / times[0])
        cells = [f"{ours:,.0f} | {a / ours:.2f} | {b / ours:.2f}" for ours, a, b in times.T]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    cells = [f" | {a:.2f} | {b:.2f}" for a, b in np.exp(np.log(ratios).mean(axis=0)).T]
    print(f"| geometric mean | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description="Predicted times against the clock.")
    parser.add_argument("--seconds", type=float, default=80, help="for rank times; 0 skips them")
    parser.add_argument("--seed", type=int, default=0, help="of the held-out cases")
    parser.add_argument("--models", nargs="*", default=PUBLIC, help="from configs/models")
    parser.add_argument("--visits", type=int, default=3, help="to each plan")
    options = parser.parse_args()
    quiet()
    # Column-wise shards and copies take more than their table.
    weights = made_up_weights(LARGEST * 3 // 2)
    with one_thread():
        figures = report_accuracy(options, weights) if options.seconds else {}
        if options.models:
            report_plans(options, weights, figures)


if __name__ == "__main__":
    main()
