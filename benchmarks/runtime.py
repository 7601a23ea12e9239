"""Lookups beside stock TorchRec's sharded modules: `python -m benchmarks.runtime [--help]`.

Each case runs over four CPU ranks in this process, on one thread, from the same weights. Before
anything is timed, our answers must equal the unsharded module's bit for bit, and stock's closely.

- "table_wise" deals the tables to the ranks in turn, and "row_wise" cuts each evenly over them all.
  Stock runs the same plan, and is not charged for leaving its columns in the plan's order.
- "planned" is what `make_plan` gives for ranks that are 95% full, with 8 tables that are to be cut
  by rows. Stock cannot run such cuts, so it is given its quickest plan, the table-wise one.
- Stock's sharded modules crash on float tables. There the peer is the unsharded module, which is
  quicker than they would be, and the case is left out of the mean speed-up.

Bags have 1 to 5 uniformly random ids, or as the case says. Each call gets a new batch object, as a
server's does, and follows a pass through some dense layers, which is not timed. `--hot` leaves
those out. The contenders take turns, and a figure is the median call. The "limit" is a compiled
loop that only reads each cache line of the same rows, at addresses that it is given, and fills an
output of the same size.

All share glibc's default allocator. With `--allocator keep` it keeps freed memory, as jemalloc
does.
"""

import argparse
import ctypes
import itertools
import statistics
import time
from typing import NamedTuple

import numba
import numpy as np
import torch

from shardplan import Request, evaluate, make_plan
from shardplan._schema import DataType, row_bytes
from shardplan_torch import describe, shard, to_torchrec
from shardplan_torch._bench.dense_work import dense_work
from shardplan_torch._fused.vectors import LOOKAHEAD, prefetch
from shardplan_torch._ranks.memory import on_huge_pages

# isort: split
# TorchRec comes after shardplan_torch, which makes sure that FBGEMM loads its fast kernels.
import torchrec
from torchrec.distributed import quant_embedding, quant_embeddingbag
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.shard import _shard_modules
from torchrec.quant import embedding_modules as quant

TARGETS = {1: 10.0, 64: 5.0, 1024: 4.0}
LOWEST, MOST_OVER_UNSHARDED = 2, 1.05
CPU = torch.device("cpu")
RANKS = 4
PLANS = ["table_wise", "row_wise", "planned"]


class Case(NamedTuple):
    """A module's kind and tables, and the most ids in a bag."""

    kind: str
    tables: int
    dim: int
    rows: int
    data_type: str = "INT8"
    longest: int = 5

    @property
    def runs_on_stock(self):
        return self.data_type.startswith("INT")

    def __str__(self):
        ids = f", 1 to {self.longest} ids" if self.longest != 5 else ""
        return f"{self.kind}, {self.tables} x {self.dim} {self.data_type}, {self.rows:,} rows{ids}"


CASES = [
    Case("bags", 26, 128, 20_000),
    Case("bags", 200, 32, 20_000),
    Case("bags", 100, 16, 100_000),
    Case("bags", 26, 128, 400_000, longest=15),
    Case("bags", 26, 128, 20_000, "INT4"),
    Case("bags", 26, 64, 20_000, "FP16"),
    Case("sequences", 26, 128, 20_000),
    Case("sequences", 200, 32, 20_000),
    Case("sequences", 100, 16, 100_000, "FP16"),
]


def build(kind, tables, dim, rows, data_type="INT8"):
    pooled = kind == "bags"
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    stored = torchrec.DataType[data_type]
    configs = [config(rows, dim, f"t{i}", stored, feature_names=[f"f{i}"]) for i in range(tables)]
    options = {"device": CPU, "quant_state_dict_split_scale_bias": True}
    if pooled:
        module = quant.EmbeddingBagCollection(configs, is_weighted=False, **options)
    else:
        module = quant.EmbeddingCollection(configs, **options)
    # Drawing every byte would take longer than the benchmark.
    first = None
    for packed, scale_bias in module._emb_modules[0].split_embedding_weights():
        if scale_bias is None:
            dtype = torch.float16 if data_type == "FP16" else torch.float32
            first = torch.rand(rows, dim).to(dtype).view(torch.uint8) if first is None else first
        else:
            first = torch.randint_like(packed, 256) if first is None else first
            scale_bias.copy_((torch.rand(rows, 2) / 100).half().view(torch.uint8))
        packed.copy_(first := first.roll(1, 0))
    return torch.nn.ModuleDict({"sparse": module})


def planned(model, ranks, **group):
    """The planner's own plan, for ranks that are nearly full."""
    spec = describe(model)
    cut = {table.name: {"sharding_types": ["row_wise"]} for _, table in spec.tables()[:8]}
    group = {"name": "host", "compute_device": "cpu", "world_size": ranks} | group

    def plan(memory):
        topology = {"device_groups": [group | {"memory": memory}]}
        return make_plan(Request(model=spec, topology=topology, constraints=cut, batch_size=64))

    roomy = plan("1TiB").ranks
    return plan(int(sum(r.weight_bytes + r.buffer_bytes for r in roomy) / ranks / 0.95))


def plan_of(model, sharding, ranks, **group):
    if sharding == "planned":
        return planned(model, ranks, **group)
    spec = describe(model)
    shards = []
    for index, (module, table) in enumerate(spec.tables()):
        shape = [table.num_embeddings, table.embedding_dim]
        for rank in [index % ranks] if sharding == "table_wise" else range(ranks):
            offsets, sizes = [0, 0], list(shape)
            if sharding != "table_wise":
                axis = int(sharding == "column_wise")
                step = -(-shape[axis] // ranks)
                offsets[axis], sizes[axis] = rank * step, min(step, shape[axis] - rank * step)
            where = {"module": module.path, "table": table.name, "rank": rank}
            shards.append({**where, "offsets": offsets, "sizes": sizes})
    group = {"name": "host", "compute_device": "cpu", "world_size": ranks, "memory": "1TiB"} | group
    request = Request(model=spec, topology={"device_groups": [group]})
    return evaluate(
        request, [{"sharding_type": sharding, "device_group": "host", "shards": shards}]
    )


def on_stock(source, plan):
    set_propogate_device(True)
    sharding_plan, environments = to_torchrec(plan)
    sharders = [
        quant_embeddingbag.QuantEmbeddingBagCollectionSharder(),
        quant_embedding.QuantEmbeddingCollectionSharder(),
    ]
    model = torch.nn.ModuleDict({"sparse": source})
    state = model.state_dict()
    model = _shard_modules(model, environments["cpu"], CPU, sharding_plan, sharders)
    model.load_state_dict(state, strict=False)
    return model["sparse"]


@numba.njit(nogil=True)
def _touch(buffer, starts, row_bytes, out):
    total = 0
    for index, start in enumerate(starts):
        ahead = np.int64(buffer.ctypes.data) + starts[min(index + LOOKAHEAD, len(starts) - 1)]
        for line in range(0, row_bytes + 63, 64):
            at = min(line, row_bytes - 1)
            prefetch(ahead + at)
            total += buffer[np.uint64(start + at)]
    out[:] = total


def limit(case, batches):
    size = row_bytes(DataType(case.data_type), case.dim, "cpu")
    buffer = np.frombuffer(on_huge_pages(case.tables * case.rows * size), np.uint8)
    buffer.fill(1)
    work = {}
    for batch in batches:
        tables = np.arange(case.tables).repeat(batch.length_per_key())
        rows = len(batch.lengths() if case.kind == "bags" else tables)
        work[id(batch.values())] = (
            (tables * case.rows + batch.values().numpy()) * size,
            rows * case.dim,
        )

    def run(batch):
        starts, elements = work[id(batch.values())]
        _touch(buffer, starts, size, np.empty(elements, np.float32))

    return run


def batches_of(tables, rows, size, longest=5):
    """Enough of them that a small batch's rows are not all still in the cache."""
    batches = []
    for _ in range(max(8, 256 // size)):
        lengths = torch.randint(1, longest + 1, (tables * size,))
        values = torch.randint(rows, (int(lengths.sum()),))
        keys = [f"f{i}" for i in range(tables)]
        batches.append(torchrec.KeyedJaggedTensor(keys, values, lengths=lengths).sync())
    return batches


def check_equal(ours, other, batch, tolerance):
    found, expected = ours(batch), other(batch)
    for key in batch.keys():  # noqa: SIM118 (a KeyedJaggedTensor is not iterable)
        pair = [r[key].values() if isinstance(r, dict) else r[key] for r in (found, expected)]
        torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance)


def median_us(contenders, batches, seconds):
    times = [[] for _ in contenders]
    feed = itertools.cycle(batches)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, times)) < 5:
        for contender, mine in zip(contenders, times, strict=True):
            contender(next(feed))
            until = time.perf_counter() + 0.02
            while True:
                batch, start = next(feed), time.perf_counter()
                contender(batch)
                mine.append(time.perf_counter() - start)
                if time.perf_counter() > until:
                    break
    return [statistics.median(mine) * 1e6 for mine in times]


def anew(batch):
    """Without what TorchRec has cached in it."""
    return torchrec.KeyedJaggedTensor(batch.keys(), batch.values(), lengths=batch.lengths())


def served_us(contenders, batches, seconds, fresh=anew, between=dense_work):
    """As `median_us`, but as a model sees them. Each has a few calls in a row, so that it finds the
    allocator as it left it."""
    times, feed = [[] for _ in contenders], itertools.cycle(batches)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, times)) < 6:
        for contender, mine in zip(contenders, times, strict=True):
            for is_timed in (False, True, True, True):
                batch = fresh(next(feed))
                between()
                start = time.perf_counter()
                answer = contender(batch)
                mine += [time.perf_counter() - start] * is_timed
                del answer
    return [statistics.median(mine) * 1e6 for mine in times]


def measure(case, options):
    """Yields a plan, a batch size, and the times of ours, stock, unsharded and the limit."""
    source = build(*case[:5])["sparse"]

    def model():
        return torch.nn.ModuleDict({"sparse": source})

    for sharding in options.plans:
        plan = plan_of(model(), sharding, RANKS)
        ours = shard(model(), plan, threads=1)["sparse"]
        theirs = plan_of(model(), "table_wise", RANKS) if sharding == "planned" else plan
        stock = on_stock(source, theirs) if case.runs_on_stock else source
        for size in options.batches:
            batches = batches_of(case.tables, case.rows, size, case.longest)
            contenders = [ours, stock, source, limit(case, batches)]
            with torch.inference_mode():
                check_equal(ours, source, batches[0], 0)
                check_equal(ours, stock, batches[0], 1e-4)
                between = (lambda: None) if options.hot else dense_work
                yield (
                    sharding,
                    size,
                    *served_us(contenders, batches, options.seconds, anew, between),
                )


def keep_freed_memory():
    mallopt = ctypes.CDLL(None).mallopt
    trim_threshold, mmap_max = -1, -4
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)


def verdict(met):
    return "met" if met else "MISSED"


def report_speed(options):
    print("| Case | Plan | " + " | ".join(f"Batch {size:,}" for size in options.batches) + " |")
    print("|---|---|" + "--:|" * len(options.batches))
    ratios = {size: [] for size in options.batches}
    for case in options.cases:
        for sharding, rows in itertools.groupby(measure(case, options), lambda row: row[0]):
            cells = []
            for _, size, ours, stock, unsharded, least in rows:
                ratios[size].append(
                    (stock / ours, ours / unsharded, ours / least, case.runs_on_stock)
                )
                cells.append(f"{stock / ours:.1f} ({ours:,.0f} µs, {ours / least:.1f})")
            print(f"| {case} | {sharding} | {' | '.join(cells)} |", flush=True)
    print(
        "\n| Batch | Stock ÷ ours | Lowest | Target | Ours ÷ unsharded, most | Target | ÷ limit |"
    )
    print("|--:|--:|--:|---|--:|---|--:|")
    for size, found in ratios.items():
        speedups, unsharded, distances, on_stock = zip(*found, strict=True)
        mean, target = (
            statistics.geometric_mean([*itertools.compress(speedups, on_stock)] or speedups),
            TARGETS.get(size, LOWEST),
        )
        fast = verdict(mean >= target and min(speedups) >= LOWEST)
        print(
            f"| {size:,} | {mean:.1f} | {min(speedups):.1f} "
            f"| {target:g}, none under {LOWEST}: {fast} "
            f"| {max(unsharded):.2f} "
            f"| {MOST_OVER_UNSHARDED}: {verdict(max(unsharded) <= MOST_OVER_UNSHARDED)} "
            f"| {statistics.geometric_mean(distances):.1f} |"
        )


def case_of(text):
    return Case(*(int(field) if field.isdigit() else field for field in text.split(",")))


def main():
    parser = argparse.ArgumentParser(description="Lookups beside stock TorchRec.")
    fields = "KIND,TABLES,DIM,ROWS[,TYPE[,LONGEST]]"
    parser.add_argument("--cases", nargs="+", type=case_of, default=CASES, metavar=fields)
    parser.add_argument("--plans", nargs="+", choices=[*PLANS, "column_wise"], default=PLANS)
    parser.add_argument("--batches", nargs="+", type=int, default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=0.8, help="for each figure")
    parser.add_argument("--allocator", choices=["keep", "default"], default="default")
    parser.add_argument("--hot", action="store_true", help="no work between calls")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if options.allocator == "keep":
        keep_freed_memory()
    report_speed(options)


if __name__ == "__main__":
    main()
