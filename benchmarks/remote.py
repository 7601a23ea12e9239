"""Remote ranks over gloo on loopback: `python -m benchmarks.remote [latency] [memory]`.

Latency. One rank holds all tables (INT8, 20,000 rows, 0 to 4 ids a bag), once in this process and
once in a worker. What the worker adds is the difference of the two median calls. The peer is a bare
gloo round trip between two processes that do nothing else: one message of the ids' and offsets'
bytes, one of the answer's, into buffers that exist and whose receives are posted first. Short runs
of the three are interleaved. Every process has one torch thread, and glibc's default allocator.

Memory. Four workers, each the installed command in a process of its own, serve one model to a
launcher that has only a meta model. A peak is the kernel's high-water mark of resident memory over
loading and 200 batches. It is taken for two sizes of model, to show that the overhead is fixed.
"""

import argparse
import gc
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks.parts import parse_with_parts
from benchmarks.runtime import verdict
from shardplan_torch import save_weights, shard
from shardplan_torch._remote.link import LAUNCHER, WORKER, Link
from tests.support.builders import Table, collection, plan_for, random_batch, row_wise, table_wise
from tests.support.cluster import FORKS, WORKER_ENVIRONMENT, Cluster, farm, topology

# isort: split
import torchrec

LATENCY_TARGET = 2.0
FIXED_OVERHEAD_MIB = 16
KILL_ROUNDS = 20  # on average, in one soak
MIB = 2**20
SHAPES = [("bags", 26, 128), ("bags", 8, 64), ("bags", 2, 32), ("sequences", 26, 32)]
LONG = timedelta(minutes=10)


def echo(path, request_bytes, answer_bytes):
    link = Link(torch.distributed.FileStore(path), WORKER, "127.0.0.1")
    request, answer = (
        torch.ones(size, dtype=torch.uint8) for size in (request_bytes, answer_bytes)
    )
    with suppress(RuntimeError):
        arrival = link.receive(request, 0)
        while True:
            arrival.wait(LONG)
            sending = link.send(answer, 1)
            arrival = link.receive(request, 0)
            sending.wait(LONG)


@contextmanager
def bare_round_trip(folder, request_bytes, answer_bytes):
    path = str(folder / f"bare-{time.monotonic_ns()}")
    peer = FORKS.Process(target=echo, args=(path, request_bytes, answer_bytes), daemon=True)
    peer.start()
    link = Link(torch.distributed.FileStore(path), LAUNCHER, "127.0.0.1")
    request, answer = (
        torch.ones(size, dtype=torch.uint8) for size in (request_bytes, answer_bytes)
    )

    def round_trip(_):
        arrival = link.receive(answer, 1)
        link.send(request, 0).wait(LONG)
        arrival.wait(LONG)

    try:
        yield round_trip
    finally:
        link.close()
        peer.join()


def median_us(contenders, batches, seconds):
    times = [[] for _ in contenders]
    stop = time.monotonic() + seconds
    while time.monotonic() < stop:
        for call, its in zip(contenders, times, strict=True):
            call(batches[-1])
            for batch in batches:
                start = time.perf_counter()
                call(batch)
                its.append(time.perf_counter() - start)
    return [statistics.median(its) * 1e6 for its in times]


def wire_bytes(kind, count, dim, batches):
    """The mean of the arrays that the kernel takes, and of what it gives."""
    ids = round(statistics.mean(len(batch.values()) for batch in batches))
    bags = count * batches[0].stride()
    return (8 * (ids + bags + 1), 4 * dim * bags) if kind == "bags" else (8 * ids, 4 * dim * ids)


def latency(folder, options):
    print("| Module | Batch | Out / back, KiB | Local µs | Remote µs | Added | Bare | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for kind, count, dim in SHAPES:
        tables = [Table(f"t{i}", 20_000, dim) for i in range(count)]
        build = partial(collection, tables, kind == "bags")
        source = build()
        here, there = (
            plan_for(source, {table.name: table_wise(place) for table in tables}, topology())
            for place in (0, *farm(0))
        )
        with Cluster(tempfile.mkdtemp(dir=folder), build, there) as cluster:
            models = shard(source, here), cluster.start_all().shard()
            for size in (64, 1024):
                batches = [random_batch(tables, size, seed) for seed in range(6)]
                out, back = wire_bytes(kind, count, dim, batches)
                with bare_round_trip(folder, out, back) as round_trip:
                    local, remote, bare = median_us([*models, round_trip], batches, options.seconds)
                ratios.append((remote - local) / bare)
                print(
                    f"| {kind}, {count} x {dim} | {size} | {out >> 10:,} / {back >> 10:,} "
                    f"| {local:,.0f} | {remote:,.0f} | {remote - local:,.0f} | {bare:,.0f} "
                    f"| {ratios[-1]:.2f} |",
                    flush=True,
                )
    met = sum(ratio <= LATENCY_TARGET for ratio in ratios)
    print(f"\nAt most {LATENCY_TARGET:g} bare round trips added: ", end="")
    print(f"{verdict(met == len(ratios))} ({met} of {len(ratios)} cases hold).\n")


def resident_mib(pids):
    gc.collect()
    return [psutil.Process(pid).memory_info().rss / MIB for pid in pids]


def peak_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def serve_with_four_workers(folder, rows):
    """Each worker's share and peak, and what the launcher grew by."""
    tables = [Table(f"t{i}", rows, 128, "FP32") for i in range(8)]
    configs = [table.config(pooled=True) for table in tables]
    save_weights(torchrec.EmbeddingBagCollection(configs), folder / "weights")
    meta = partial(torchrec.EmbeddingBagCollection, configs, device=torch.device("meta"))
    placements = {table.name: table_wise(*farm(i % 4)) for i, table in enumerate(tables[:4])}
    placements |= {table.name: row_wise(*farm(0, 1, 2, 3)) for table in tables[4:]}
    plan = plan_for(meta(), placements, topology(4), data_type="FP32")
    batch = random_batch(tables, 256)
    with Cluster(folder, meta, plan) as cluster, ExitStack() as started:
        pids = []
        for rank in range(4):
            command = [sys.executable, "-m", "shardplan_api", *cluster.arguments(rank=rank)]
            process = started.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            started.callback(process.terminate)
            pids.append(process.pid)
        (before,) = resident_mib([os.getpid()])
        model = cluster.shard()
        for _ in range(200):
            model(batch)
        shares = [rank.weight_bytes / MIB for rank in plan.ranks if rank.device_group == "farm"]
        return shares, [peak_mib(pid) for pid in pids], resident_mib([os.getpid()])[0] - before


def memory(folder, options):
    print("| Model MiB | A worker's share | Its peak, worst of 4 | Overhead | Launcher's growth |")
    print("|--:|--:|--:|--:|--:|")
    overheads = []
    for model_mib in (options.model_mib // 16, options.model_mib):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            shares, peaks, growth = serve_with_four_workers(Path(own), model_mib * MIB // 4096)
        overheads.append(max(peak - share for peak, share in zip(peaks, shares, strict=True)))
        print(
            f"| {sum(shares):,.0f} | {max(shares):,.0f} | {max(peaks):,.0f} "
            f"| {overheads[-1]:,.0f} | {growth:,.0f} |",
            flush=True,
        )
    fixed = overheads[1] <= overheads[0] + FIXED_OVERHEAD_MIB
    print(f"\nThe same overhead, within {FIXED_OVERHEAD_MIB} MiB: {verdict(fixed)}.\n")


def main():
    parts = {part.__name__: part for part in (latency, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3, help="for each case of latency")
    parser.add_argument("--model-mib", type=int, default=2048, help="the larger model")
    options = parse_with_parts(parser, parts)
    os.environ.update(WORKER_ENVIRONMENT)
    torch.set_num_threads(1)
    logging.getLogger("shardplan.remote").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or parts:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
