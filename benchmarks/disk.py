"""Disk groups: `python -m benchmarks.disk [--folder DIR] [--gib N] [PART ...]`. Linux only.

The model has four INT8 tables of 128 columns, whose rows are made up so that any answer can be
checked. A batch has 256 samples of 4 ids for each table. Its checkpoint is written to `--folder`,
which must be on a disk, and is deleted afterwards. A cold run begins with the file out of the page
cache. Cases take turns, and each figure is the median of its rounds. The parts:

- `memory`: the planner's plan for a tenth of the model's bytes in memory. Every answer is held
  against plain torch. Private memory is the process's anonymous pages and its page tables, and the
  fixed overhead is what those were after serving a tiny model of the same kind.
- `cold`: all tables on a disk group, against a plain memory map, which is the same lookup under
  `mmap=True`. "Warm" is the same batches again.
- `hot`: a model of a quarter of that size, with room in memory for a tenth of its rows and for the
  maps. Its checkpoint is saved with and without `samples`, which have 8 ids for each row. Each is
  planned from `describe` of other samples, and timed cold on yet others.
- `huge`, only if it is named: `memory` with a file that is larger than this machine's memory.
"""

import argparse
import gc
import os
import re
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.parts import parse_with_parts
from benchmarks.runtime import verdict
from benchmarks.traffic import KINDS, batches
from shardplan import Request, make_plan
from shardplan._schema import format_bytes
from shardplan_torch import describe, save_weights, shard
from shardplan_torch._bench.check import _decoded
from shardplan_torch._bench.made_up import _DISTINCT_ROWS, MadeUpWeights
from shardplan_torch._bench.served import bytes_read
from shardplan_torch._calibrate.disk import drop_pages
from shardplan_torch._store.save import save_checkpoint
from shardplan_torch._torchrec.stand_ins import stand_ins

NAMES, DIM, ROW_BYTES, BATCH, BAG = "abcd", 128, 132, 256, 4
IDS = len(NAMES) * BATCH * BAG
ROUNDS, COLD_BATCHES, CHECK_S = 3, 4, 15
SAMPLED_PER_ROW = 8
COLD_TARGET, HOT_TARGET = 10, 2.5
ALL_ON_DISK, ALL_IN_MEMORY = ({"*": {"device_group": name}} for name in ("disk", "host"))


def model_of(rows):
    shape = {"num_embeddings": rows, "embedding_dim": DIM, "pooling_factors": BAG}
    tables = [{"name": name, **shape} for name in NAMES]
    return {"modules": [{"kind": "embedding_bag", "tables": tables}]}


def plan_of(model, memory=1 << 40, constraints=()):
    groups = [
        {"name": "host", "compute_device": "cpu", "memory": memory, "cores": 1},
        {"name": "disk", "compute_device": "cpu", "memory": "1PiB", "storage": "disk"},
    ]
    topology = {"device_groups": groups}
    return make_plan(
        Request(model=model, topology=topology, batch_size=BATCH, constraints=dict(constraints))
    )


@contextmanager
def checkpoint(rows, where):
    with tempfile.TemporaryDirectory(dir=where) as folder:
        save_checkpoint(folder, plan_of(model_of(rows)).request.model, MadeUpWeights())
        yield Path(folder)


def serve(plan, folder, **options):
    return shard(stand_ins(plan.request.model.modules), plan, weights=folder, **options)


def cold(plan, folder, **options):
    gc.collect()  # which unmaps the last model
    model = serve(plan, folder, **options)
    drop_pages(folder)
    return model


def traffic(kind, rows, count, seed):
    return batches(kind, dict.fromkeys(NAMES, rows), BATCH, count, seed, BAG)


def batch_us(model, calls):
    start = time.perf_counter()
    for batch in calls:
        model(batch)
    return 1e6 * (time.perf_counter() - start) / len(calls)


def private_bytes():
    status = Path("/proc/self/status").read_text()
    return sum(int(kib) << 10 for kib in re.findall(r"(?:RssAnon|VmPTE):\s+(\d+)", status))


def checked_ids(model, plan, rows, seconds):
    """Looks up batches of both kinds for so long, and raises at a wrong answer."""
    tables = plan.request.model.modules[0].tables
    values = {t.name: _decoded(MadeUpWeights(), "", t, list(range(_DISTINCT_ROWS))) for t in tables}
    count, deadline = 0, time.monotonic() + seconds
    for pair in zip(*(traffic(kind, rows, 10**9, 0) for kind in KINDS.values()), strict=True):
        for batch in pair:
            answer, count = model(batch), count + IDS
            for name, ids in zip(NAMES, batch.values().view(-1, BATCH, BAG), strict=True):
                expected = values[name][ids % _DISTINCT_ROWS].sum(1).float()
                torch.testing.assert_close(answer[name], expected)
        if time.monotonic() > deadline:
            break
    return count


def report_memory(rows, folder):
    with checkpoint(10_000, folder.parent) as tiny:
        plan = plan_of(model_of(10_000), constraints=ALL_ON_DISK)
        checked_ids(serve(plan, tiny), plan, 10_000, 0.5)
    gc.collect()
    size, overhead = len(NAMES) * rows * ROW_BYTES, private_bytes()
    plan, start = plan_of(model_of(rows), size // 10), time.perf_counter()
    model = cold(plan, folder)
    seconds, before = time.perf_counter() - start, bytes_read()
    count = checked_ids(model, plan, rows, CHECK_S)
    held = private_bytes() - overhead
    host, disk = plan.ranks
    promised = host.weight_bytes + host.buffer_bytes + disk.buffer_bytes
    tables = int(re.search(r"VmPTE:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    print(
        f"A model of {format_bytes(size)}, loaded in {seconds:.1f} s: {count:,} ids gave the right "
        f"answers, and read {format_bytes(bytes_read() - before)}. Private memory grew by "
        f"{format_bytes(held)}, {held / promised:.3f} of the plan's {format_bytes(promised)}, over "
        f"a fixed {format_bytes(overhead)}. Page tables are {format_bytes(tables)} of it.\n"
    )


def report_cold(rows, folder):
    cases = [
        (plan_of(model_of(rows), constraints=ALL_IN_MEMORY), {"mmap": True}),
        (plan_of(model_of(rows), constraints=ALL_ON_DISK), {}),
    ]
    print("| Traffic | Cold: map, µs an id | Disk group | Times as fast | Warm: disk group ÷ map |")
    print("|---|--:|--:|--:|--:|")
    for name, kind in KINDS.items():
        colds, warms = ([], []), ([], [])
        for seed in range(ROUNDS):
            calls = list(traffic(kind, rows, COLD_BATCHES, seed))
            for times, (plan, options) in zip(colds, cases, strict=True):
                times.append(batch_us(cold(plan, folder, **options), calls) / IDS)
        models = [serve(plan, folder, **options) for plan, options in cases]
        for _ in range(100):
            for times, model in zip(warms, models, strict=True):
                times.append(batch_us(model, calls))
        del models, model
        (plain, ours), warm = map(median, colds), median(warms[1]) / median(warms[0])
        ratio = f"{plain / ours:.1f}, {verdict(plain / ours >= COLD_TARGET)}"
        print(f"| {name} | {plain:.1f} | {ours:.1f} | {ratio} | {warm:.2f} |", flush=True)
    print()


def report_hot(rows, folder):
    rows //= 4
    empty = stand_ins(plan_of(model_of(rows)).request.model.modules)
    print("| Traffic | As trained, µs an id | Hot rows first | Times as fast | Maps | Predicted |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, kind in KINDS.items():
        draw = partial(batches, kind, dict.fromkeys(NAMES, rows), 1 << 16, bag=BAG)
        samples = draw(count=SAMPLED_PER_ROW * rows // BAG >> 16 or 1, seed=100)
        with checkpoint(rows, folder.parent) as plain, checkpoint(1, folder.parent) as ordered:
            save_weights(empty, ordered, plain, samples, data_type="INT8")
            cases = []
            for weights in (plain, ordered):
                model = describe(empty, draw(count=4, seed=101), weights=weights, data_type="INT8")
                maps = model.modules[0].state_bytes
                cases.append((plan_of(model, len(NAMES) * rows * ROW_BYTES // 10 + maps), weights))
            rounds = [
                [batch_us(cold(*case), calls) / IDS for case in cases]
                for calls in (list(traffic(kind, rows, COLD_BATCHES, n)) for n in range(ROUNDS + 2))
            ]
        before, after = map(median, zip(*rounds, strict=True))
        ratio = f"{before / after:.1f}, {verdict(before / after >= HOT_TARGET)}"
        predicted = " and ".join(f"{plan.latency_us / IDS:.1f}" for plan, _ in cases)
        figures = f"{before:.1f} | {after:.1f} | {ratio} | {format_bytes(maps)} | {predicted}"
        print(f"| {name} | {figures} |", flush=True)
    print()


PARTS = {"memory": report_memory, "cold": report_cold, "hot": report_hot}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--folder", type=Path, default=Path(), help="a folder on the disk")
    parser.add_argument("--gib", type=float, default=4, help="the model's size")
    options = parse_with_parts(parser, [*PARTS, "huge"])
    torch.set_num_threads(1)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    named = options.parts or PARTS
    runs = [
        (options.gib * 2**30, [PARTS[name] for name in named if name in PARTS]),
        (1.1 * memory, [report_memory] if "huge" in named else []),
    ]
    for size, reports in runs:
        if reports:
            rows = int(size) // ROW_BYTES // len(NAMES)
            with checkpoint(rows, options.folder) as folder, torch.inference_mode():
                for report in reports:
                    report(rows, folder)


if __name__ == "__main__":
    main()
